"""An edit: the film or video that it starts from, the rows that it makes again, and its windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from ..base.reporting import H3Error
from ..diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    SAMPLE_RATE,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    check_ratio,
    latent_at,
    sound_latent_at,
)
from ..media.footage import Footage
from ..media.pictures import Fit, Picture
from ..media.sound import read_sound
from ..media.video import Excerpt, Video, slot_at, survey, video_seconds
from .media import Conformed, Guide

if TYPE_CHECKING:  # the command line plans a shot before it imports torch
    from ..media.film import Film

NAME = "The source"


class Scene(NamedTuple):
    """The part of a film from one cut to the next."""

    segments: range
    zero: int  # the film's frame at which its latents begin, with those that are hidden
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class EditSource:
    seconds: Fraction
    size: tuple[int, int]
    rate: Fraction = Fraction(FPS)
    film: "Film | None" = None
    video: Video | None = None

    @property
    def frames(self) -> int:
        """The source's length in frames at 24 fps."""
        return max(1, slot_at(self.seconds))

    @property
    def scenes(self) -> list[Scene]:
        """The source film's scenes, from cut to cut. A video has none."""
        film = self.film
        if film is None:
            return []
        ends = [*film.starts, film.frames]
        return [
            Scene(part, ends[part.start] - film.segments[part.start].overlap, ends[part.start], ends[part.stop])
            for part in film.scenes
        ]

    def pictures(self, first: int, count: int, canvas: Canvas, loops: bool) -> Iterator[Image]:
        """Yields the source video's frames at 24 fps. Past its end, it restarts if it `loops`, or freezes."""
        assert self.video is not None
        while count:
            first = first % self.frames if loops else min(first, self.frames - 1)
            rest = self.video.trimmed(first / FPS)
            part = Excerpt(rest, min(count, self.frames - first), canvas, Fit.STRETCH)
            for image in part.read():
                yield image
            first, count = first + part.frames, count - part.frames
            if not loops:
                yield from [image] * count
                return

    def samples(self, start: Fraction, count: int, loops: bool) -> NDArray[np.float32]:
        """Reads the source video's sound as [2, count] at 32 kHz. Past its end, it restarts or is silent."""
        assert self.video is not None
        samples = np.zeros((2, count), np.float32)
        if self.video.track is None:
            return samples
        for lap in range(2 if loops else 1):
            begins = lap * self.seconds - start
            at = min(max(0, round(begins * SAMPLE_RATE)), count)
            stop = min(max(0, round((begins + self.seconds) * SAMPLE_RATE)), count)
            if at < stop:
                heard = read_sound(self.video.track.trimmed(max(0.0, -float(begins))), stop - at).samples
                samples[:, at : at + heard.shape[1]] = heard
        return samples


def left_out_notes(video: Video) -> list[str]:
    """Returns a note on the extra sound and subtitle tracks that an edit or extension of a video leaves out."""
    if video.stored is None:
        return []
    with video.stored.file.open() as container:
        sounds, subtitles = len(container.streams.audio) - 1, len(container.streams.subtitles)
    counts = {"other sound track": sounds, "subtitle track": subtitles}
    lost = [f"{count} {kind}{'s' if count > 1 else ''}" for kind, count in counts.items() if count > 0]
    return [f"{video.name}: the result leaves out its {' and '.join(lost)}."] if lost else []


def film_source(film: "Film") -> EditSource:
    film.check_is_whole("edit")
    if not film.latents.video.any():
        raise H3Error("The latent to edit is empty. Take it from a sampler, or from a saved latents file.")
    return EditSource(Fraction(film.frames, FPS), (film.canvas.width, film.canvas.height), film=film)


def video_source(video: Video) -> EditSource:
    first, _ = survey(video, 1)
    check_ratio(video.name, *first.image.size)
    return EditSource(video_seconds(video), first.image.size, video.rate, video=video)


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

    scope: EditScope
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
        if self.scope.loop:
            frame %= loop_frames(self.source)
        if not (-total <= guide.frame < total and 0 <= frame < self.frames):
            first, last = max(0, self.first), self.first + self.frames - 1
            last = last % total if self.scope.loop else min(last, total - 1)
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
        return Footage(source.video, source.seconds, source.size, origin, rows, self.sounds, self.scope.loop)


def loop_frames(source: EditSource) -> int:
    """Returns the frames in one lap of a loop. Latents repeat only in whole groups, so a film loses five."""
    return source.frames if source.film is None else source.frames // GROUP_FRAMES * GROUP_FRAMES


def sound_latents(span: Span, first: int) -> tuple[int, int]:
    """Returns the start and stop of the sound latents that a time span touches, counted from frame `first`."""
    start, stop = (round((time - first / FPS) * SOUND_LATENT_RATE, 6) for time in span)
    return math.floor(start), math.ceil(stop)
