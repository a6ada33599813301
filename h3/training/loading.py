"""The networks of a run: checked from their headers, and loaded so as to leave room for training."""

import sys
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
from ..parallel.sharding import block_bytes, block_matrices, shard_blocks, why_unshardable
from ..progress import unheard, unwatched
from ..request.shot import Shot
from ..stages.context import Context
from ..stages.encode import encode_clip, encode_text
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

    def load_dit(self, context: Context, rows: Sequence[Row], size: dict[str, Any], in_step: bool) -> DiT:
        """As much as fits beside the work on the largest of these rows. The rest streams from the file.

        Ranks that run `in_step` shard what one could not hold.
        """
        part, budget = self.dit, context.weight_budget
        if budget is None:
            shots = ((row, row.shot(size)) for row in rows)
            longest, shape = max(((self._length(*pair), pair[1].shape) for pair in shots), key=itemgetter(0))
            room = max(
                replay_bytes(part.config, longest, context.dtype.itemsize), self._vae_bytes(context, shape)
            )
            budget = context.own_share(weight_budget(part, longest, context.device, context.dtype)) - room
        budget = min(context.ranks.gather(budget))
        streamed = streamed_layers(part, context.dtype, budget)
        sharded = self._to_shard(context, budget, in_step) if _blocks_among(streamed) else range(0)
        if sharded:
            streamed = streamed_layers(part, context.dtype, sys.maxsize)
            streamed.update(name for block in range(part.config.depth) for name in block_matrices(block))
            context.note(f"{len(sharded)} blocks of the model are sharded over {context.ranks.count} devices.")
        if count := _blocks_among(streamed) - len(sharded):
            context.note(
                f"Training leaves {max(budget, 0) / 1e9:.1f} GB for the model, so {count} of its "
                f"{part.config.depth} blocks are read from the file at each pass. Only the speed changes."
            )
        dit = part.load(context.device, context.dtype, context.watch("Loading the model"), streamed)
        if sharded:
            shard_blocks(dit, part, sharded, context.ranks)
        return dit

    def _to_shard(self, context: Context, budget: int, in_step: bool) -> range:
        part, ranks = self.dit, context.ranks
        if ranks.count == 1:
            return range(0)
        uneven = None if in_step else "the groups, their clips or the updates do not divide evenly among them"
        if reason := next(filter(None, ranks.gather(why_unshardable(part, ranks, context.device))), uneven):
            context.note(f"The model's weights are not sharded over the devices, because {reason}.")
            return range(0)
        size = block_bytes(part, context.dtype)
        # FSDP2 has a block as gathered and as unpacked, and the next one on its way.
        spare = 3 * size if context.weight_budget is None else 0
        return range(min(part.config.depth, min(ranks.gather(budget - spare)) * ranks.count // size))

    def encode(self, context: Context, policy: Policy, row: Row, size: dict[str, Any], store: Store) -> Prompt:
        # Prompts come round again and again, in the middle of training's own progress.
        quiet = replace(context, watch=lambda stage: unwatched, note=unheard, store=store)
        with blaming(row.place):
            shot = row.shot(size)
            text = encode_text(quiet, self.text_encoder, row.prompt, shot)
            return policy.prompt(text, encode_clip(quiet, *self.vaes, shot)[0], shot.shape)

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


def _blocks_among(layers: set[str]) -> int:
    return len({name.split(".")[1] for name in layers if name.startswith("blocks.") and ".mlp." in name})
