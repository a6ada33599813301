"""The networks of a run: checked from their headers, and loaded so as to leave room for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch

from ..checkpoints.folders import CheckpointFolder
from ..checkpoints.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart, check_fit, layer_bytes
from ..checkpoints.residency import streamed_layers, weight_budget
from ..geometry import ClipShape
from ..keeping.identity import part_identity, path_identity
from ..keeping.store import Store
from ..memory import audio_bytes, video_decode_bytes, video_encode_bytes
from ..models.dit import DiT
from ..progress import unheard, unwatched
from ..shot import Shot
from ..stages.context import Context
from ..stages.encode import encode_media, encode_text
from .dataset import Row, blaming
from .policy import Policy, Prompt, replay_bytes


@dataclass(frozen=True)
class Networks:
    dit: DiTPart
    text_encoder: TextEncoderPart
    vaes: tuple[VideoVaePart, AudioVaePart]

    @classmethod
    def open(cls, checkpoint: CheckpointFolder, has_references: bool) -> "Networks":
        dit, vaes = checkpoint.dit(has_references), (checkpoint.video_vae(), checkpoint.audio_vae())
        check_fit(dit, text_encoder := checkpoint.text_encoder())
        return cls(dit, text_encoder, vaes)

    def identities(self) -> dict[str, object]:
        return {
            "diffusion_model": part_identity(self.dit),
            "text_encoder": part_identity(self.text_encoder),
            "VAEs": [path_identity(path) for vae in self.vaes for path in sorted(vae.weights.files.paths)],
        }

    def load_dit(self, context: Context, rows: Sequence[Row], size: dict[str, Any]) -> DiT:
        """As much as fits beside the work on the largest of these rows. The rest streams from the file."""
        budget = context.weight_budget
        if budget is None:
            shots = ((row, row.shot(size)) for row in rows)
            longest, shape = max(((self._length(*pair), pair[1].shape) for pair in shots), key=itemgetter(0))
            room = max(
                replay_bytes(self.dit.config, longest, context.dtype.itemsize),
                self._vae_bytes(context, shape),
            )
            budget = weight_budget(self.dit, longest, context.device, context.dtype) - room
        streamed = streamed_layers(self.dit, context.dtype, budget)
        if blocks := {
            name.split(".")[1] for name in streamed if name.startswith("blocks.") and ".mlp." in name
        }:
            context.note(
                f"Training leaves {max(budget, 0) / 1e9:.1f} GB for the model, so {len(blocks)} of its "
                f"{self.dit.config.depth} blocks are read from the file at each pass. Only the speed changes."
            )
        return self.dit.load(context.device, context.dtype, context.watch("Loading the model"), streamed)

    def encode(self, context: Context, policy: Policy, row: Row, size: dict[str, Any], store: Store) -> Prompt:
        # Prompts come round again and again, in the middle of training's own progress.
        quiet = replace(context, watch=lambda stage: unwatched, note=unheard, store=store)
        with blaming(row.place):
            shot = row.shot(size)
            text = encode_text(quiet, self.text_encoder, row.prompt, shot)
            return policy.prompt(text, encode_media(quiet, *self.vaes, shot), shot.shape)

    def _length(self, row: Row, shot: Shot) -> int:
        """Of its packed sequence."""
        with blaming(row.place):
            text = self.text_encoder.presenter.present(row.prompt, shot.shown())
        return len(text.tags) + shot.shape.rows + sum(item.rows for item in shot.media)

    def _vae_bytes(self, context: Context, shape: ClipShape) -> int:
        """Their weights, and the most that either needs to encode or decode such a clip."""
        (video, audio), canvas = self.vaes, shape.canvas
        weights = sum(sum(layer_bytes(vae.build(context.device), vae.weights).values()) for vae in self.vaes)
        return weights + max(
            video_encode_bytes(video.config.encoder, shape.frames),
            video_decode_bytes(video.config.decoder, canvas.height, canvas.width, torch.float32.itemsize),
            audio_bytes(audio.config, shape.audio_latent[-1]),
        )
