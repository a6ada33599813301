"""A finished render in latent form: all that decoding needs."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .errors import H3Error
from .geometry import Canvas
from .latents import Latents


@dataclass(frozen=True, eq=False)
class Segment:
    latents: Latents
    overlap: int = 0  # its first frames that repeat the end of the segment before, and are not shown

    @property
    def new_frames(self) -> int:
        return self.latents.clip_shape().frames - self.overlap


@dataclass(frozen=True, eq=False)
class Film:
    segments: tuple[Segment, ...]  # in playing order; the last is the one just sampled
    soundtrack: Tensor | None = None  # the user's own sound, [2, samples] at 32 kHz, in place of the model's
    settings: dict[str, Any] = field(default_factory=dict)  # what made it, as JSON values

    def __post_init__(self) -> None:
        for number, segment in enumerate(self.segments, start=1):
            shape = segment.latents.clip_shape()
            if shape.canvas != self.canvas:
                raise H3Error(f"Segment {number} is {shape.canvas}, but the film's last is {self.canvas}.")
            if not 0 <= segment.overlap < shape.frames:
                raise H3Error(
                    f"Segment {number} has {shape.frames} frames and cannot overlap by {segment.overlap}."
                )
        if self.soundtrack is not None and (self.soundtrack.ndim != 2 or len(self.soundtrack) != 2):
            raise H3Error(f"The soundtrack has shape {list(self.soundtrack.shape)}; it must be [2, samples].")

    @property
    def latents(self) -> Latents:
        return self.segments[-1].latents

    @property
    def canvas(self) -> Canvas:
        return self.latents.clip_shape().canvas

    @property
    def frames(self) -> int:
        return sum(segment.new_frames for segment in self.segments)
