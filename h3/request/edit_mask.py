"""Reads an edit's mask, one picture or one for each frame, as the rows that it touches."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.reporting import H3Error, no_notes
from ..diffusion.geometry import CANVAS_STEP, Canvas
from ..media.files import MediaInput
from ..media.video import slot_at, video_seconds
from .edit import EditSource
from .mask_frames import NAME, MaskFrames, Plane, open_mask
from .mask_styles import BLACK, WHITE, Style, style_of

_EDITOR_PREFIX = "clipspace-"  # of the files that ComfyUI's mask editor saves
_EDITOR_STROKE = 178  # the level of one stroke of its brush, whose opacity starts at 70%
_MOST_DISTORTION = 1.05
_CLOCK_SLACK = Fraction(1, 1000)  # some files count time in whole milliseconds
_MOST_SPARE_FRAMES = 2000  # of the source that are decoded beyond the mask's, only to count them for a refusal


@dataclass(frozen=True, eq=False)
class Mask:
    """An edit's mask as it was given, with the way in which it is to be read. It holds no pixels of a file."""

    frames: MaskFrames
    style: Style
    count: int
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class RowMask:
    rows: NDArray[np.uint8]  # [1, or the model's frames, height, width]: each row's highest level
    areas: NDArray[np.float64]  # the share of each frame that was painted
    reading: str  # how the mask was read, for a note
    first: int | None = None  # the source's frame that it starts at. One picture has none

    def at(self, frames: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns which frame of a moving mask applies to each of these source frames. Its ends extend out."""
        return (frames - (self.first or 0)).clip(0, len(self.rows) - 1)


class _Timing(NamedTuple):
    """The place of a mask's frames in the source, in seconds."""

    start: Fraction
    length: Fraction
    times: list[Fraction]  # of each frame, from `start`
    words: str


def read_mask(given: MediaInput, file: Path | None = None) -> Mask:
    """Opens an edit's mask and looks through it, so that one that is damaged or unclear is refused at once.

    `file` is where a mask in memory came from.
    """
    frames = open_mask(given)
    with closing(frames.read()) as pictures:
        first = next(pictures, None)
        if first is None:
            raise H3Error(f"{NAME} has no frames. Give one picture, or one for each frame of the source.")
        style, count = style_of(chain([first], pictures))
    if isinstance(given, str | os.PathLike):
        file = Path(given)
    if file is None or not file.name.startswith(_EDITOR_PREFIX):
        return Mask(frames, style, count, first.notes)
    note = "The mask editor's paint has full strength from 70% opacity, which its brush starts with."
    return Mask(frames, _with_full_strokes(style), count, (*first.notes, note))


def _with_full_strokes(style: Style) -> Style:
    """Returns a style in which one stroke of the mask editor's brush edits fully, as its user expects."""
    stronger = (np.arange(256) * 255 // _EDITOR_STROKE).clip(max=255).astype(np.uint8)
    return style._replace(levels=lambda frame: stronger[style.levels(frame)])


def mask_rows(
    mask: Mask, canvas: Canvas, size: tuple[int, int] | None, source: EditSource, part: tuple[float, float]
) -> RowMask:
    """Pools a mask's pixels into the canvas's rows.

    A moving mask lasts as long as the source, or as the `part` to edit. Its shape must be that of `size`.
    """
    timing = _timing(mask, source, part) if mask.count > 1 else None
    with closing(mask.frames.read()) as frames:
        pooled = [_pool(mask.style.levels(frame), canvas, size) for frame in frames]
    if len(pooled) != mask.count:
        raise H3Error(f"{NAME} has changed since it was loaded. Load it again.")
    rows, areas = map(np.array, zip(*pooled, strict=True))
    if not rows.any():
        raise H3Error(
            f"{NAME} is empty, or too dark to edit anything. Paint the part to edit: white in a file, or with "
            "the mask editor. Objects' numbers, such as 0 and 1, need a PNG and not a JPEG or a video."
        )
    if timing is None:
        return RowMask(rows, areas, mask.style.words)
    rows, areas = _paced(rows, timing, source.pace), _paced(areas, timing, source.pace)
    return RowMask(rows, areas, f"{mask.style.words}, {timing.words}", slot_at(timing.start, source.pace))


def _timing(mask: Mask, source: EditSource, part: tuple[float, float]) -> _Timing:
    """Lines a moving mask's frames up with the edited video's: one for one, or else by their times."""
    start, stop = (Fraction(time).limit_denominator(1_000_000) for time in part)
    stretches = {"the source": (Fraction(0), source.seconds)}
    if start > 0 or part[1] < float(source.seconds):
        stretches["the range"] = start, stop - start
    video, gap = mask.frames.video, mask.frames.gap
    own_length = mask.count / source.rate if video is None else video_seconds(video)
    most, wanted = mask.count + _MOST_SPARE_FRAMES, []
    for name, (begins, length) in stretches.items():
        with closing(source.frame_times(begins, length)) as own:
            times = list(islice(own, most))
        if len(times) == mask.count and (gap is None or name == "the source"):
            return _Timing(begins, length, times, f"with one frame for each of {name}'s {mask.count}")
        if gap is None and round(own_length * source.rate) == round(length * source.rate):
            words = f"with its {mask.count} frames laid over {name} by their times"
            return _Timing(begins, length, list(_own_times(mask, source.rate)), words)
        count = len(times) if len(times) < most else f"about {round(length * source.rate)}"
        wanted.append(f"{name}'s {count} frames")
    remedy = f"Give one picture, or one for each of {' or '.join(wanted)}"
    if gap is None:
        raise H3Error(f"{NAME} has {mask.count} frames. {remedy}.")
    raise H3Error(
        f"{NAME} has {mask.count} frames, whose numbers skip from {gap}. {remedy}, black where nothing is "
        "to be edited."
    )


def _own_times(mask: Mask, rate: Fraction) -> Iterator[Fraction]:
    if mask.frames.video is None:
        return (index / rate for index in range(mask.count))
    return (frame.start for frame in mask.frames.video.frames(Fraction(0), no_notes))


def _paced(values: NDArray[Any], timing: _Timing, pace: Fraction) -> NDArray[Any]:
    """Resamples a moving mask to the model's frame rate. Where frames fall together, the highest value wins."""
    first = slot_at(timing.start, pace)
    count = max(1, slot_at(timing.start + timing.length, pace) - first)
    # A frame halfway between two of the model's shows the mask of the earlier.
    nearest = (slot_at(timing.start + time - _CLOCK_SLACK, pace) for time in timing.times)
    slots = [min(max(0, slot - first), count - 1) for slot in nearest]
    resampled = np.zeros((count, *values.shape[1:]), values.dtype)
    for value, slot, following in zip(values, slots, [*slots[1:], count], strict=True):
        shown = slice(slot, max(following, slot + 1))
        resampled[shown] = np.maximum(resampled[shown], value)
    return resampled


def _pool(levels: Plane, canvas: Canvas, size: tuple[int, int] | None) -> tuple[NDArray[np.uint8], float]:
    area = np.count_nonzero(levels > BLACK) / levels.size
    height, width = levels.shape
    stretch = 1 if size is None else width * size[1] / (height * size[0])
    if size and 0 < area < 1 and max(stretch, 1 / stretch) > _MOST_DISTORTION:
        raise H3Error(
            f"{NAME} is {width}×{height}, another shape than the source's {size[0]}×{size[1]}. "
            "Paint it on a frame of the source."
        )
    for axis, side in enumerate((canvas.height, canvas.width)):
        count, pixels = side // CANVAS_STEP, levels.shape[axis]
        edges = np.arange(count + 1) * pixels
        # A pixel that lies across two rows counts for both.
        last = levels.take(-(-edges[1:] // count) - 1, axis)
        levels = np.maximum(np.maximum.reduceat(levels, edges[:-1] // count, axis), last)
    levels[levels >= WHITE] = 255
    levels[levels <= BLACK] = 0
    return levels, float(area)
