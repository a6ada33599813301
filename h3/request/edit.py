"""The source of an edit: the film or the video that it starts from."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from ..diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    SAMPLE_RATE,
    Canvas,
    check_ratio,
)
from ..media.pacing import OWN_PACE, pace_of, paced_video, stretched
from ..media.pictures import Fit
from ..media.sound import read_sound
from ..media.video import Excerpt, Video, slot_at, survey, video_seconds

if TYPE_CHECKING:  # the command line plans a shot before it imports torch
    from ..media.film import Film

NAME = "The source"
PICTURE, SOUND = KEEP_CHOICES = "picture", "sound"


class Scene(NamedTuple):
    """The part of a film from one cut to the next."""

    segments: range
    zero: int  # the film's frame at which its latents begin, with those that are hidden
    start: int
    stop: int
    spare: int  # the frames of its latents past `stop`


@dataclass(frozen=True, eq=False)
class EditSource:
    """What an edit works on: either a film in latent form, or a video."""

    seconds: Fraction
    size: tuple[int, int]
    rate: Fraction = Fraction(FPS)
    film: "Film | None" = None
    video: Video | None = None
    pace: Fraction = OWN_PACE  # the model's frames in a second of it

    @property
    def frames(self) -> int:
        """The source's length in the model's frames, of which one is at or after its own last frame."""
        last = (round(self.seconds * self.rate) - 1) * self.pace / self.rate
        return max(1, slot_at(self.seconds, self.pace), math.ceil(last) + 1)

    @property
    def lap_frames(self) -> int:
        """The number of frames in one repeat of a looping video.

        Latents repeat only in whole groups, so a film loses five.
        """
        if self.film is None:
            return max(1, slot_at(self.seconds, self.pace))
        return self.frames // GROUP_FRAMES * GROUP_FRAMES

    @property
    def lap_seconds(self) -> float:
        return float(self.seconds) if self.film is None else self.lap_frames / FPS

    @property
    def scenes(self) -> list[Scene]:
        """The source film's scenes, from cut to cut. A video has none."""
        film = self.film
        if film is None:
            return []
        ends = [*film.starts, film.frames]
        scenes = []
        for part in film.scenes:
            start, first, last = ends[part.start], film.segments[part[0]], film.segments[part[-1]]
            scenes.append(Scene(part, start - first.overlap, start, ends[part.stop], last.spare))
        return scenes

    def frame_times(self, start: Fraction, length: Fraction) -> Generator[Fraction, None, None]:
        """Yields the time of each of the source's own frames in a stretch, counted from its start."""
        if self.video is None:
            for frame in range(slot_at(start), slot_at(start + length)):
                yield Fraction(frame, FPS) - start
            return
        with closing(self.video.trimmed(float(start), float(length)).picked_frames()) as frames:
            for time, _ in frames:
                yield time

    def pictures(self, first: int, count: int, canvas: Canvas, loops: bool) -> Iterator[Image]:
        """Yields the source video's frames as the model sees them.

        Past its end, it restarts if it `loops`, or freezes.
        """
        assert self.video is not None
        laps = (Fraction(0), self.seconds) if loops else (Fraction(0),)
        seen = paced_video(self.video, self.pace, laps)
        return Excerpt(seen.trimmed(first / FPS), count, canvas, Fit.STRETCH).read()

    def samples(self, start: Fraction, count: int, loops: bool) -> NDArray[np.float32]:
        """Reads the source video's sound as the model hears it, from `start` in the model's own seconds."""
        factor = self.pace / FPS
        return stretched(self._samples(start / factor, math.ceil(count / factor), loops), factor)[:, :count]

    def _samples(self, start: Fraction, count: int, loops: bool) -> NDArray[np.float32]:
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


def other_track_notes(video: Video) -> list[str]:
    """Returns a note for a video whose main sound is to change, if it has other sound tracks, which do not."""
    if video.inventory is None or not video.inventory.other_sounds:
        return []
    return [f"{video.name}: only its main sound track gets the new sound. The others stay as they are."]


def film_source(film: "Film") -> EditSource:
    film.check_is_whole("edit")
    film.check_is_sampled("edit")
    return EditSource(Fraction(film.frames, FPS), (film.canvas.width, film.canvas.height), film=film)


def video_source(video: Video) -> EditSource:
    first, _ = survey(video, 1)
    check_ratio(video.name, *first.image.size)
    return EditSource(video_seconds(video), first.image.size, video.rate, video=video, pace=pace_of(video.rate))
