"""Composites generated frames and sound over the user's own video.

What the film does not replace comes from the video, not a latent.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, islice, pairwise, repeat, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from ..base.reporting import no_notes
from ..diffusion.geometry import FPS, SAMPLE_RATE, latent_at
from .colour import Signal
from .footage_tracks import Packets, stored_packets
from .pacing import OWN_PACE, between
from .pixels import Pixels, bits_of, blended, deep_pixels, pasted, resized, widened
from .sound import Recording, stream_sound, track_from_array
from .time_range import TimeRange
from .video import Frame, Video

# Edges fade outside the edit, where the film repeats the video, so all that was asked for is wholly new.
FADE_FRAMES = 2
FADE_SECONDS = 0.025
_FEATHER_CELLS = 8  # to a side of a row. The feather is two of them: 8 pixels of the canvas
_CLOCK_SLACK = Fraction(1, 1000)  # some files count time in whole milliseconds
_END_FRAMES = 8  # more than H.264 and HEVC reorder

# A film's frames from this one on.
FramesFrom = Callable[[int], Iterator[Pixels]]


class Composite(NamedTuple):
    """One frame of an edited or extended video: the video's own, the film's, or the film's over the video's."""

    start: Fraction
    own: Frame | None
    made: Pixels | None = None  # at the video's size
    alpha: Image.Image | None = None  # of `made`, at any size. None covers all
    corner: tuple[int, int] | None = None  # the left and top at which a smaller `own` lies over `made`

    def pixels(self, bits: int = 8, signal: Signal | None = None) -> Pixels:
        """Composites the layers into RGB pixels. Above 8 `bits` they are uint16, as `made` must then be.

        They are SDR in BT.709, or else uint16 in the video's own `signal`.
        """
        made = self.made
        if made is not None and signal is not None:
            made = signal.from_standard(widened(made))
        if made is not None and self.own is not None and self.corner is not None:
            inner = made.shape[1] - 2 * self.corner[0], len(made) - 2 * self.corner[1]
            return pasted(resized(_own_pixels(self.own, bits, signal), inner), made.copy(), self.corner)
        if made is not None and self.alpha is None:
            return made
        assert self.own is not None
        own = _own_pixels(self.own, bits, signal)
        if made is None or self.alpha is None:
            return own
        return blended(made, resized(own, (made.shape[1], made.shape[0])), self.alpha)


def at_steady_rate(layers: Iterable[Composite], rate: Fraction) -> Iterator[Composite]:
    """Yields the frame on display at each tick of a rate. Where a video's own rate varies, some repeat."""
    done = 0
    for frame, following in pairwise(chain(layers, [None])):
        assert frame is not None
        stop = done + 1 if following is None else max(done, round(following.start * rate))
        yield from repeat(frame, stop - done)
        done = stop


def _own_pixels(frame: Frame, bits: int, signal: Signal | None) -> Pixels:
    if signal is not None:
        if frame.decoded is None:
            return signal.from_standard(widened(np.array(frame.load().image)))
        return deep_pixels(frame.decoded)
    if bits > 8 and not frame.is_recoloured and frame.decoded is not None and bits_of(frame.decoded) > 8:
        return deep_pixels(frame.decoded)
    levels = np.array(frame.load().image)
    return widened(levels) if bits > 8 else levels


@dataclass(frozen=True, eq=False)
class Footage:
    """The user's own video, and the times and areas in which generated content replaces it.

    Times are in seconds from the video's start.
    """

    video: Video
    seconds: Fraction
    size: tuple[int, int]
    origin: Fraction  # the time of the film's first frame
    rows: NDArray[np.uint8] | None = None  # [latents, height, width]: above 0 where the film's picture shows
    sounds: tuple[tuple[float, float], ...] = ()  # the stretches in which the film's sound is heard
    loops: bool = False  # past the video's end, the film lies over its start
    extends: bool = False  # past the video's end, the film goes on alone
    trimmed_to: Fraction | None = None  # where the result ends early
    pace: Fraction = OWN_PACE  # the film's frames in a second of the video
    film_sample_rate: int = SAMPLE_RATE  # of the sound that `mix` is given, which is at the video's speed
    song: Recording | None = None  # a soundtrack that follows the video's own sound, and must fit the file too
    converted_to: tuple[int, int] | None = None  # the size of its file, if that has another size or frame rate

    @property
    def keeps_picture(self) -> bool:
        return self.rows is None and not self.extends and self.converted_to is None

    @property
    def has_sound(self) -> bool:
        return self.video.track is not None or bool(self.sounds)

    def sound_form(self) -> tuple[int, str]:
        """Returns the result's sample rate and channel layout: the video's own, unless a song needs more."""
        rate, layout = self.own_sound_form()
        if self.song is None:
            return rate, layout
        if layout == "mono" and not np.array_equal(*self.song.samples):
            layout = "stereo"
        return max(rate, self.song.rate), layout

    def own_sound_form(self) -> tuple[int, str]:
        """Returns the sample rate and channel layout of the video's sound, or of the film's if it is silent."""
        track = self.video.track
        if track is not None:
            with closing(track.blocks(Fraction(0), no_notes)) as blocks:
                for block in blocks:
                    return block.rate, block.layout
        return self.film_sample_rate, "stereo"

    def end(self, film_frames: int) -> Fraction:
        if self.trimmed_to:
            return self.trimmed_to
        if not self.extends:
            return self.seconds
        # After the film's last frame, there is none to interpolate towards.
        return self.origin + (film_frames - 1) / self.pace + min(1 / self.pace, 1 / self.video.rate)

    def following(self, film_frames: int) -> "Footage":
        """Returns an empty stretch of the user's video, so that a later film is written in the same format.

        That film comes after this result, and shows none of it.
        """
        start = self.video.time_range.start + self.origin + film_frames / self.pace
        nothing, track = TimeRange(start, Fraction(0)), self.video.track
        video = replace(self.video, time_range=nothing, track=track and replace(track, time_range=nothing))
        return replace(self, video=video, seconds=Fraction(0), origin=Fraction(0), sounds=((0, math.inf),))

    def count(self, film_frames: int) -> int:
        """Returns how many frames the finished video has, as an estimate if the frame rate varies."""
        return max(1, round(self.end(film_frames) * self.video.rate))

    def exact_count(self, film_frames: int) -> int:
        """Counts the finished video's frames exactly, by reading the user's video."""
        return sum(1 for _ in self._frames(film_frames))

    def has_steady_ends(self) -> bool:
        """Says whether the video's first and last frames each last as long as its frame rate implies."""
        usual, end = 1 / self.video.rate, self.video.time_range.start + self.seconds
        if not self.seconds:
            return True
        with closing(self.own_frames()) as own:  # a trim may have cut into the first
            first = [start for start, _ in islice(own, _END_FRAMES)]
        near_end = max(self.video.time_range.start, end - _END_FRAMES * usual)
        with closing(self.video.frames(near_end, no_notes)) as frames:
            last = [(frame.start, frame.end) for frame in takewhile(lambda frame: frame.start < end, frames)]
        spans = [*pairwise(first), *pairwise([start for start, _ in last[-_END_FRAMES:]]), *last[-1:]]
        return all(abs(stop - start - usual) <= _CLOCK_SLACK for start, stop in spans)

    def layers(
        self, frames_from: FramesFrom, film_frames: int, first: int = 0
    ) -> Generator[Composite, None, None]:
        """Yields the original and the generated layer of each frame of an edited video, from `first` on.

        Only the film's frames that show are decoded.
        """
        made = _Playhead(frames_from, film_frames, self.size)
        with closing(self._frames(film_frames)) as frames:
            for start, own in islice(frames, first, None):
                if own is None:
                    yield Composite(start, None, made.at((start - self.origin) * self.pace))
                    continue
                at = self.video.position(start, self.pace) - self.origin * self.pace
                if self.loops and at < 0:
                    at += round(self.seconds * self.video.rate) * self.pace / self.video.rate
                weights = self._weights(at) if 0 <= at <= film_frames else None
                if weights is None:
                    yield Composite(start, own)
                else:
                    alpha = None if weights.min() == 1 else _feathered(weights)
                    yield Composite(start, own, made.at(at), alpha)

    def _frames(self, film_frames: int) -> Generator[tuple[Fraction, Frame | None], None, None]:
        """Yields each output frame's start time, with the user's video's frame if there is one at that time."""
        with closing(self.own_frames()) as frames:
            for start, own in frames:
                if self.trimmed_to and start >= self.trimmed_to - _CLOCK_SLACK:
                    return
                yield start, own
        if self.extends:
            for index in range(round((self.end(film_frames) - self.seconds) * self.video.rate)):
                yield self.seconds + index / self.video.rate, None

    def own_frames(self) -> Generator[tuple[Fraction, Frame], None, None]:
        """Yields the video's own frames with their times: if trimmed, those mostly inside the picked part."""
        return self.video.picked_frames()

    def own_packets(self) -> Packets:
        """Yields the stored packets of the video's own frames, each at its frame's `start`."""
        assert self.video.stored is not None
        return stored_packets(self.video.stored)

    def mix(
        self, film_sound: NDArray[np.float32], part: range, rate: int = SAMPLE_RATE, layout: str = "stereo"
    ) -> Generator[NDArray[np.float32], None, None]:
        """Lays generated sound over the user's own track, and yields `part` of it as [channels, samples]."""
        made = track_from_array(film_sound, self.film_sample_rate, "The new sound")
        laps = [Fraction(0), self.seconds] if self.loops else [Fraction(0)]
        start, done = Fraction(part.start, rate), part.start
        streams = [stream_sound(made, start + lap - self.origin, len(part), rate, layout) for lap in laps]
        with closing(stream_sound(self.video.track, start, len(part), rate, layout)) as pieces:
            for piece, *others in zip(pieces, *streams, strict=True):
                times = (done + np.arange(piece.shape[1])) / rate
                for lap, other in zip(laps, others, strict=True):
                    piece += self._gains(times + float(lap)) * (other - piece)
                done += piece.shape[1]
                yield piece

    def _weights(self, frame: Fraction) -> NDArray[np.float32] | None:
        """Returns the opacity of the generated picture over the user's video, or None if it does not show.

        It has a value for each patch of the frame.
        """
        if self.rows is None:
            return None
        weights = np.zeros(self.rows.shape[1:], np.float32)
        for other in range(max(0, math.floor(frame) - FADE_FRAMES), math.ceil(frame) + FADE_FRAMES + 1):
            if latent_at(other) < len(self.rows):
                # Each of the film's frames stands for the time up to the next.
                distance = max(0.0, float(other - frame), math.floor(frame) - other)
                weight = np.float32(1 - distance / (FADE_FRAMES + 1))
                weights = np.maximum(weights, weight * (self.rows[latent_at(other)] > 0))
        return weights if weights.any() else None

    def _gains(self, times: NDArray[np.float64]) -> NDArray[np.float32]:
        outside = np.full(len(times), math.inf)
        for start, stop in self.sounds:
            outside = np.minimum(outside, np.maximum(start - times, times - stop))
        share = (1 - outside / FADE_SECONDS).clip(0, 1)
        return np.square(np.sin(share * np.pi / 2), dtype=np.float32)


class _Playhead:
    """A reader of a film's frames by position. It reads on if it can, as a restart decodes a window again."""

    _MOST_SKIPPED = FPS

    def __init__(self, frames_from: FramesFrom, count: int, size: tuple[int, int]) -> None:
        self._frames_from, self._count, self._size = frames_from, count, size
        self._frames: Iterator[Pixels] = iter(())
        self._number = -math.inf
        self._latest: deque[Pixels] = deque(maxlen=2)

    def at(self, position: Fraction) -> Pixels:
        """Returns the film's picture at the video's size. Between two frames, it is interpolated."""
        position = min(position, Fraction(self._count - 1))
        number = math.floor(position)
        pixels = self._frame(number)
        if position != number:
            pixels = between(pixels, self._frame(number + 1), position - number)
        return resized(pixels, self._size)

    def _frame(self, number: int) -> Pixels:
        if not -len(self._latest) < number - self._number <= self._MOST_SKIPPED:
            self._frames, self._number = self._frames_from(number), number - 1
            self._latest.clear()
        while self._number < number:
            self._latest.append(next(self._frames))
            self._number += 1
        return self._latest[int(number - self._number) - 1]


def _feathered(weights: NDArray[np.float32]) -> Image.Image:
    cells = np.rint(weights * 255).astype(np.uint8).repeat(_FEATHER_CELLS, 0).repeat(_FEATHER_CELLS, 1)
    return Image.fromarray(cells).filter(ImageFilter.MaxFilter(3)).filter(ImageFilter.BoxBlur(1))
