"""The networks of a training run: checked from their headers, with no weight read until it is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..base.errors import H3Error
from ..base.progress import no_notes, no_progress
from ..pipeline.context import Context
from ..pipeline.encode.prompts import encode_clip, encode_text
from ..pipeline.store import Store
from ..weights.folders import CheckpointFolder
from ..weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart, check_fit
from .checkpoint import OfPath
from .data.rows import Row, Size, blaming
from .policy import Policy, Prompt


@dataclass(frozen=True)
class Networks:
    dit: DiTPart
    text_encoder: TextEncoderPart
    vaes: tuple[VideoVaePart, AudioVaePart]

    @classmethod
    def open(cls, checkpoint: CheckpointFolder, has_references: bool) -> "Networks":
        dit = checkpoint.dit(has_references)
        vaes = checkpoint.video_vae(), checkpoint.audio_vae()
        if dit.fast_h3 is not None or dit.config.step_heads > 1:
            what = "a model with per-step heads" if dit.fast_h3 is None else dit.fast_h3.name
            raise H3Error(
                f"{dit.weights.path} is {what}, whose few-step distillation training would undo. "
                "Train on an FL2VA or Ref2VA model; its LoRA also loads on this one."
            )
        text_encoder = checkpoint.text_encoder()
        check_fit(dit, text_encoder)
        return cls(dit, text_encoder, vaes)

    def identities(self, of_path: OfPath, rows: Sequence[Row]) -> dict[str, object]:
        """Identifies the networks for a checkpoint, by files and QKV order only, so it outlasts an update."""
        embeddings = [of_path(path) for path in self.embeddings(rows)]
        return {
            **({"embeddings": embeddings} if embeddings else {}),
            "diffusion_model": (of_path(self.dit.weights.path), self.dit.weights.layout.value),
            "text_encoder": of_path(self.text_encoder.weights.path),
            "VAEs": [of_path(vae.weights.path) for vae in self.vaes],
        }

    @property
    def files(self) -> list[Path]:
        return [path for part in (self.dit, self.text_encoder, *self.vaes) for path in part.weights.files.paths]

    def embeddings(self, rows: Sequence[Row]) -> list[Path]:
        """Returns the embedding files that the rows' prompts use. An unknown name is refused."""
        paths = []
        for row in rows:
            with blaming(row.location):
                paths += self.text_encoder.processor.embeddings.named_in(row.prompt)
        return list(dict.fromkeys(paths))

    def encode(self, context: Context, policy: Policy, row: Row, size: Size, store: Store) -> Prompt:
        # Prompts come round again and again, in the middle of training's own progress.
        quiet = replace(context, watch=lambda stage: no_progress, note=no_notes, store=store)
        with blaming(row.location):
            shot = row.shot(size)
            text = encode_text(quiet, self.text_encoder, row.prompt, shot)
            return policy.prompt(text, encode_clip(quiet, *self.vaes, shot)[0], shot.shape)
