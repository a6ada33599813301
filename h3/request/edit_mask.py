"""Reads an edit's mask, one picture or one for each frame, as the rows that it touches. White is edited."""

import math
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.reporting import H3Error, no_notes
from ..diffusion.geometry import CANVAS_STEP, FPS, Canvas
from ..media.files import MediaInput, to_media
from ..media.pictures import Picture
from ..media.video import Video, resample, video_seconds

NAME = "The mask"
_BLACK, _WHITE = 16, 239  # levels. Compression leaves a mask's black and white this far off
_MOST_CHANNELS = 4
_MOST_DISTORTION = 1.05


@dataclass(frozen=True, eq=False)
class RowMask:
    rows: NDArray[np.uint8]  # [1, or frames at 24 fps, height, width]: each row's highest level
    areas: NDArray[np.float64]  # the share of each frame that was painted
    first: int | None = None  # the source's frame that it starts at. One picture has none

    def at(self, frames: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the mask's index for each of these source frames. Its first and last entries extend out."""
        return (frames - (self.first or 0)).clip(0, len(self.rows) - 1)


def read_mask(given: MediaInput, rate: Fraction) -> Picture | Video:
    """Reads an edit's mask: any picture or video, booleans, [frames, height, width], or a number per frame."""
    if isinstance(given, list) and given and all(isinstance(value, int | float) for value in given):
        given = np.array(given, np.float32)
    if hasattr(given, "detach"):  # a tensor, told without importing torch
        given = (given.float() if given.is_floating_point() else given).detach().cpu().numpy()
    if isinstance(given, np.ndarray):
        given = _with_channels(given.astype(np.uint8) * 255 if given.dtype == bool else given)
    if (isinstance(given, list) or getattr(given, "ndim", 0) == 4) and len(given) != 1:
        given = given, rate
    mask = to_media(given, NAME)
    if not isinstance(mask, Picture | Video):
        raise H3Error(f"{NAME} is a sound. Give a picture, or a video with a frame for each of the source's.")
    return mask


def mask_rows(
    mask: Picture | Video,
    canvas: Canvas,
    size: tuple[int, int] | None,
    rate: Fraction,
    seconds: Fraction,
    part: tuple[float, float],
) -> RowMask:
    """Pools a mask's pixels into the canvas's rows.

    A moving mask lasts the source's `seconds`, or the `part` to edit. Its shape must be that of `size`.
    """
    if isinstance(mask, Picture):
        return _pooled([_pool(mask, canvas, size)], None)
    start, stop = part
    length = video_seconds(mask)
    count, whole, within = (round(time * rate) for time in (length, seconds, stop - start))
    if count not in (whole, within):
        other = "" if within == whole else f", or the {within} of the range"
        raise H3Error(
            f"{NAME} has {count} frames at the source's {float(rate):.5g} fps. Give one picture, or one for "
            f"each of the source's {whole} frames{other}."
        )
    first = 0 if count == whole else round(start * FPS)
    with closing(mask.frames(Fraction(0), no_notes)) as frames:
        slots = islice(resample(frames, Fraction(0)), math.ceil(length * FPS))
        return _pooled([_pool(frame.load(), canvas, size) for frame in slots], first)


def _with_channels(values: NDArray[Any]) -> NDArray[Any]:
    if values.ndim == 1:
        return np.broadcast_to(values[:, None, None, None], (len(values), CANVAS_STEP, CANVAS_STEP, 1))
    return values[..., None] if values.ndim == 3 and values.shape[2] > _MOST_CHANNELS else values


def _pooled(frames: list[tuple[NDArray[np.uint8], float]], first: int | None) -> RowMask:
    rows, areas = map(np.array, zip(*frames, strict=True))
    if not rows.any():
        raise H3Error(f"{NAME} is empty. Paint the part to edit: white in a file, or with the mask editor.")
    return RowMask(rows, areas, first)


def _pool(picture: Picture, canvas: Canvas, size: tuple[int, int] | None) -> tuple[NDArray[np.uint8], float]:
    levels = np.asarray(picture.image.convert("L"))
    area = float((levels > _BLACK).mean())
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
    levels[levels >= _WHITE] = 255
    levels[levels <= _BLACK] = 0
    return levels, area
