"""Reads any video as frames at 24 fps on a canvas, and only when the frames are needed."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import islice, pairwise

import av
from PIL.Image import Image

from ..base.reporting import H3Error, Note, no_notes
from ..diffusion.geometry import FPS, Canvas
from .container import Stored
from .inventory import Inventory
from .pictures import Fit, Picture, fit_to_canvas
from .sound import Track
from .time_range import MAX_START_SECONDS, WHOLE, TimeRange

_CLOCK_ROUNDING = Fraction(1, 500)  # some files count time in whole milliseconds
_JITTER = Fraction(1, 5)  # of a frame, by which a steady video's times may be off


@dataclass(frozen=True, eq=False)
class Frame:
    start: Fraction
    end: Fraction  # matters only for the last: any other lasts until the next starts
    load: Callable[[], Picture]
    shaped: Callable[[], av.VideoFrame] | None = None  # gives `decoded`
    is_recoloured: bool = False  # `load` converts it from HDR or a wide gamut
    is_as_stored: bool = False  # it is neither deinterlaced nor reshaped, so its packet can stand for it

    @cached_property
    def decoded(self) -> av.VideoFrame | None:
        """The frame in the shape that `load` gives it, but in its file's own colours and depth."""
        return None if self.shaped is None else self.shaped()


@dataclass(frozen=True, eq=False)
class Video:
    """A video as the user gave it, not yet read."""

    name: str
    rate: Fraction  # as stated, for notes; the frames' own times decide
    frames: Callable[[Fraction, Note], Generator[Frame, None, None]]  # from this moment, or before it
    track: Track | None = None
    time_range: TimeRange = WHOLE
    notes: tuple[str, ...] = ()
    stored: Stored | None = None
    is_recoloured: bool = False  # its frames load as SDR in BT.709, so its file's colour tags do not fit them
    inventory: Inventory | None = None  # of its file

    def trimmed(self, start: float, seconds: float | None = None) -> "Video":
        time_range = self.time_range.narrowed(self.name, start, seconds)
        return replace(self, time_range=time_range, track=self.track and self.track.trimmed(start, seconds))

    def muted(self) -> "Video":
        return replace(self, track=None)

    def picked_frames(
        self, since: Fraction = Fraction(0), note: Note = no_notes
    ) -> Generator[tuple[Fraction, Frame], None, None]:
        """Yields the frames mostly in the picked part, with their times in it, from `since` or before."""
        zero, seconds = self.time_range.start, self.time_range.seconds
        if seconds is not None:
            since = min(since, max(seconds - 1 / self.rate, Fraction(0)))
        with closing(self.frames(zero + since, note)) as frames:
            for frame in frames:
                middle = (frame.start + frame.end) / 2 - zero
                if seconds is not None and middle > seconds:
                    return
                if middle > 0:
                    yield max(frame.start - zero, Fraction(0)), frame

    def position(self, time: Fraction, pace: Fraction) -> Fraction:
        """Converts a frame's time in a trimmed video to a position at `pace` frames a second.

        Jitter in the time is removed.
        """
        zero = self.time_range.start * self.rate
        count = zero + time * self.rate
        if abs(count - round(count)) <= _JITTER:
            count = Fraction(round(count))
        first = math.floor(zero + Fraction(1, 2))
        return max(count - first, Fraction(0)) * pace / self.rate if time else Fraction(0)


def video_from_pictures(
    load: Callable[[int], Picture], count: int, rate: Fraction, name: str, track: Track | None = None
) -> Video:
    """Builds a video from frames that are in memory already. `load` converts the frame at an index."""
    if rate <= 0:
        raise H3Error(f"{name} has a frame rate of {float(rate):g}. Give it one above 0.")

    def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
        for index in range(max(0, min(int(moment * rate), count - 1)), count):
            yield Frame(index / rate, (index + 1) / rate, partial(load, index))

    return Video(name, rate, frames, track)


def slot_at(seconds: Fraction, pace: Fraction | int = FPS) -> int:
    return math.floor(seconds * pace + Fraction(1, 2))


def video_seconds(video: Video) -> Fraction:
    """Measures the length of a video's picked part, in seconds.

    Asked for a moment past its end, a file goes to its last keyframe, so it is not read whole.
    """
    time_range = video.time_range
    end = Fraction(0)
    latest = (
        Fraction(MAX_START_SECONDS) if time_range.seconds is None else time_range.start + time_range.seconds
    )
    for moment in latest, time_range.start:
        with closing(video.frames(moment, no_notes)) as frames:
            for frame in frames:
                end = frame.end
                if end >= latest:
                    break
        if end:
            break
    if 0 < end <= time_range.start and time_range.seconds != 0:
        raise H3Error(f"{time_range.describe_overrun(video.name, end)} Choose an earlier start.")
    return max(Fraction(0), min(end, latest) - time_range.start)


def resample(frames: Iterable[Frame], start: Fraction) -> Iterator[Frame]:
    """Resamples a video's frames to 24 fps: each frame fills the slots from its own up to the next frame's."""
    filled, last = 0, None
    for frame in frames:
        while last is not None and filled < slot_at(frame.start - start):
            yield last
            filled += 1
        last = frame
    if last is not None and last.end > start:
        for _ in range(filled, max(slot_at(last.end - start), 1)):
            yield last


@dataclass(frozen=True, eq=False)
class Excerpt:
    """The part of a user's video that a clip is made from, with the size to scale it to. It holds no frames."""

    video: Video
    frames: int
    canvas: Canvas
    fit: Fit

    def read(self, step: int = 1) -> Iterator[Image]:
        """Yields every `step`-th frame of the used part of a video, each scaled to the model's size."""
        start = self.video.time_range.start
        last, count = None, 0
        with closing(self.video.frames(start, no_notes)) as frames:
            for frame in islice(resample(frames, start), 0, self.frames, step):
                if frame is not last:
                    last, image = frame, fit_to_canvas(frame.load(), self.canvas, self.fit).image
                count += 1
                yield image
        if count != math.ceil(self.frames / step):
            raise H3Error(f"{self.video.name} has changed since it was loaded. Load it again.")


def survey(
    video: Video, most_frames: int, tells_cut: bool = True, tells_rate: bool = True
) -> tuple[Picture, int]:
    """Returns a video's first picture, with notes on the whole, and its 24 fps frame count up to `most_frames`.

    This decodes the part that will be used, so that damage shows before any model loads.
    """
    start, seconds = video.time_range.start, video.time_range.seconds
    picked = None if seconds is None else max(slot_at(seconds), seconds > 0)
    changes: list[str] = []
    times = []

    def timed(frames: Iterable[Frame]) -> Iterator[Frame]:
        for frame in frames:
            times.append(frame.start)
            yield frame

    with closing(video.frames(start, changes.append)) as frames:
        slots = islice(resample(timed(frames), start), picked)
        first = next(slots, None)
        if first is None:
            video_seconds(video)  # which refuses a start past its end, with its length
            raise H3Error(f"{video.name} has no frames{f' from {float(start):g} s on' if start else ''}.")
        picture = first.load()
        count = 1 + sum(1 for _ in islice(slots, most_frames))
    gaps = [later - earlier for earlier, later in pairwise(times) if tells_rate]
    if gaps and max(gaps) - min(gaps) > _CLOCK_ROUNDING:
        changes.append(f"resampled from a variable frame rate to {FPS} fps")
    elif gaps and video.rate != FPS:
        changes.append(f"resampled from {float(video.rate):.5g} to {FPS} fps")
    if tells_cut and (start or count > most_frames):
        changes.append(video.time_range.describe_cut(min(count, most_frames) / FPS))
    notes = (*video.notes, *picture.notes, *(f"{video.name}: {how}." for how in changes))
    return Picture(video.name, picture.image, notes), min(count, most_frames)
