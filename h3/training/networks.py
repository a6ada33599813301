"""The networks of a run: checked from their headers, with no weight read until it is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..base.identity import path_identity
from ..base.progress import no_notes, no_progress
from ..pipeline.context import Context
from ..pipeline.encode_stage import encode_clip, encode_text
from ..pipeline.store import Store
from ..weights.folders import CheckpointFolder
from ..weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart, check_fit
from .policy import Policy, Prompt
from .rows import Row, Size, blaming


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
        """What a checkpoint knows the networks by: only files and QKV order, so it outlasts an update."""
        return {
            "diffusion_model": (path_identity(self.dit.weights.path), self.dit.weights.layout.value),
            "text_encoder": path_identity(self.text_encoder.weights.path),
            "VAEs": [path_identity(vae.weights.path) for vae in self.vaes],
        }

    def embeddings(self, rows: Sequence[Row]) -> list[Path]:
        """The embedding files that the rows' prompts use. An unknown name is refused."""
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
