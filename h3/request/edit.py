"""An edit: which rows of a source are made again, and the windows in which they are sampled."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import H3Error
from ..diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    ClipShape,
    latent_at,
    sound_latent_at,
)
from ..media.footage import Footage
from ..media.pictures import Fit, Picture
from ..media.video import Video
from .conformed import Conformed
from .edit_source import EditSource, Scene
from .guides import Guide

PICTURE, SOUND = KEEP_CHOICES = "picture", "sound"

Span = tuple[float, float]  # seconds of the source. In a loop, they count on past its end


@dataclass(frozen=True, eq=False)
class EditScope:
    """An edit as the user asked for it."""

    source: EditSource
    start: float | None = None
    end: float | None = None
    mask: Picture | Video | None = None
    keep: str | None = None
    outside: bool = False
    loop: bool = False

    def to_json(self) -> dict[str, Any]:
        names = "start", "end", "keep", "outside", "loop"
        return {name: getattr(self, name) for name in names} | {"mask": self.mask is not None}


@dataclass(frozen=True, eq=False)
class EditPlan:
    """A planned edit. Its masks cover a stretch of the source, and its frames count from that stretch."""

    request: EditScope
    source: EditSource  # with any soundtrack in place of a video's own sound
    shape: ClipShape  # of each window
    first: int  # the source's frame, at 24 fps, at which the stretch starts
    windows: tuple[int, ...]  # the frame at which each starts
    rows: NDArray[np.uint8]  # [latents, height, width]: 255 makes a row, and 0 keeps it
    sounds: tuple[Span, ...]  # in which the sound is made
    scene: Scene | None = None  # of a film
    frees_sound: bool = False  # a silent video stays silent, but the model is not made to hear silence
    notes: tuple[str, ...] = ()

    @property
    def frames(self) -> int:
        return self.windows[-1] + self.shape.frames

    @property
    def sound_mask(self) -> NDArray[np.bool_]:
        """A mask that says, for each sound latent of the edit's stretch, whether the edit makes it."""
        made = np.zeros(sound_latent_at(self.windows[-1]) + self.shape.audio_latent[-1], bool)
        for span in self.sounds:
            start, stop = sound_latents(span, self.first)
            made[max(0, start) : stop] = True
        return made

    @cached_property
    def sampled(self) -> list[int]:
        """The numbers of the edit's windows that have anything to make, and so are sampled."""
        return [n for n in range(len(self.windows)) if any(part.any() for part in self.made_in(n))]

    @cached_property
    def encoded(self) -> list[int]:
        """The numbers of the edit's windows whose source must be encoded.

        They are those sampled, any that the result shows where it fades into the source, and the first, which
        starts the film.
        """
        sounds, numbers = self.sound_mask, [0]
        for number, (before, start) in enumerate(pairwise(self.windows), start=1):
            first = before + self.shape.frames - STILL_FRAMES
            stop = start + self.shape.frames + STILL_FRAMES
            rows = self.rows[latent_at(first) : latent_at(stop)]
            if rows.any() or sounds[sound_latent_at(first) : sound_latent_at(stop)].any():
                numbers.append(number)
        return numbers

    def made_in(self, number: int) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """Returns masks of the rows and sound latents that a window makes, less those of the window before."""
        start, latents, sounds = self.windows[number], self.shape.video_latent[2], self.shape.audio_latent[-1]
        video = self.rows[latent_at(start) :][:latents].copy()
        audio = self.sound_mask[sound_latent_at(start) :][:sounds]
        shared_video, shared_audio = self.shared(number)
        video[:shared_video], audio[:shared_audio] = 0, False
        return video, audio

    def shared(self, number: int) -> tuple[int, int]:
        """Returns how many video and sound latents a window has in common with the window before."""
        if not number:
            return 0, 0
        before, start = self.windows[number - 1 : number + 1]
        return (
            latent_at(before) + self.shape.video_latent[2] - latent_at(start),
            sound_latent_at(before) + self.shape.audio_latent[-1] - sound_latent_at(start),
        )

    def conform(self, guide: Guide, fit: Fit) -> Conformed:
        """Conforms a guide whose frame counts in the source, cut to the last window that it starts in."""
        total, name = self.source.frames, guide.media.name
        frame = guide.frame % total - self.first
        if self.request.loop:
            frame %= loop_frames(self.source)
        if not (-total <= guide.frame < total and 0 <= frame < self.frames):
            first, last = max(0, self.first), self.first + self.frames - 1
            last = last % total if self.request.loop else min(last, total - 1)
            raise H3Error(
                f"{name} is set at frame {guide.frame}, but this edit samples the source's frames {first} to "
                f"{last}, counted at {FPS} fps. Use one of those."
            )
        start = max(start for start in self.windows if start <= frame)
        item = replace(guide, frame=frame - start).conform(self.shape, fit)
        return replace(item, frame=guide.frame % total)

    @property
    def footage(self) -> Footage | None:
        source = self.source
        if source.video is None:
            return None
        rows, origin = self.rows if self.rows.any() else None, Fraction(self.first, FPS)
        return Footage(source.video, source.seconds, source.size, origin, rows, self.sounds, self.request.loop)


def loop_frames(source: EditSource) -> int:
    """Returns the frames in one lap of a loop. Latents repeat only in whole groups, so a film loses five."""
    return source.frames if source.film is None else source.frames // GROUP_FRAMES * GROUP_FRAMES


def sound_latents(span: Span, first: int) -> tuple[int, int]:
    """Returns the start and stop of the sound latents that a time span touches, counted from frame `first`."""
    start, stop = (round((time - first / FPS) * SOUND_LATENT_RATE, 6) for time in span)
    return math.floor(start), math.ceil(stop)
