"""A finished render in latent form: all that decoding needs."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from ..base.errors import H3Error
from ..diffusion.geometry import GROUP_FRAMES, Canvas
from ..diffusion.latents import Latents
from ..diffusion.masks import Masks
from .footage import Footage
from .soundtrack import Soundtrack

_EARLIER = "earlier"  # among the settings: those of each segment before the last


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
    soundtrack: Soundtrack | None = None  # in place of the model's sound
    settings: dict[str, Any] = field(default_factory=dict)  # what made it, as JSON values
    footage: Footage | None = None  # the video that it edits or extends. A latents file leaves this out
    loops: bool = False  # its last frames repeat its first segment's hidden ones, so it plays round

    def __post_init__(self) -> None:
        for number, segment in enumerate(self.segments, start=1):
            shape = segment.latents.clip_shape()
            if shape.canvas != self.canvas:
                raise H3Error(f"Segment {number} is {shape.canvas}, but the film's last is {self.canvas}.")
            if not 0 <= segment.overlap < shape.frames:
                raise H3Error(
                    f"Segment {number} has {shape.frames} frames and cannot overlap by {segment.overlap}."
                )
        if self.loops and (self.frames % GROUP_FRAMES or not self.segments[0].overlap):
            raise H3Error(f"The film has {self.frames} frames, and a loop has a multiple of {GROUP_FRAMES}.")
        if self.soundtrack is not None:
            shape_found = list(self.soundtrack.samples.shape)
            if len(shape_found) != 2 or shape_found[0] != 2:
                raise H3Error(f"The soundtrack has shape {shape_found}; it must be [2, samples].")
            if self.soundtrack.start not in self.starts:
                raise H3Error(f"The soundtrack starts at frame {self.soundtrack.start}, where no segment does.")

    def with_latents(self, latents: Latents, settings: dict[str, Any]) -> "Film":
        """The film with new latents and settings for its last segment. Earlier segments keep theirs."""
        earlier = {key: value for key, value in self.settings.items() if key == _EARLIER}
        segments = (*self.segments[:-1], replace(self.segments[-1], latents=latents))
        return replace(self, segments=segments, settings=settings | earlier)

    def check_is_whole(self, work: str) -> None:
        """Refuses a film that is only a part of what the user sees."""
        if self.footage is not None:
            raise H3Error(
                f"These latents are only the sampled part of a video. Save the video, and {work} that: "
                "on the canvas, connect H3 Decode's video."
            )

    def settings_as_earlier(self) -> dict[str, Any]:
        """What a film that goes on from this one knows of it."""
        last = dict(self.settings)
        before = last.pop(_EARLIER, [])
        return {_EARLIER: [*before, last] if isinstance(before, list) else [last]}

    @property
    def starts(self) -> list[int]:
        """The frame of the film at which each segment's new frames begin."""
        return [0, *accumulate(segment.new_frames for segment in self.segments[:-1])]

    @property
    def latents(self) -> Latents:
        return self.segments[-1].latents

    @property
    def masks(self) -> Masks:
        """For sampling its last segment: a soundtrack is kept."""
        return Masks() if self.soundtrack is None else Masks.holding_sound(self.latents)

    @property
    def canvas(self) -> Canvas:
        return self.latents.clip_shape().canvas

    @property
    def frames(self) -> int:
        return sum(segment.new_frames for segment in self.segments)
