"""Changes the frame rate of a run of frames, with FFmpeg's motion interpolation where it is needed."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, islice
from typing import Any

import av
import numpy as np
from PIL import Image

from .colour import FULL
from .pixels import Pixels, filter_graph, ready_frames, widened

_TICKS = 4096  # to a new frame, in the filter's clock
_LOOKAHEAD = 2  # frames that the filter wants past the last one that it draws on
_LEAST_SIDE = 32  # two of its blocks
_SMALL_AREA = 2**16  # it moves things by whole pixels, so a smaller picture is enlarged for it
# The motion is found in the first plane, and all four are moved by it. So that one is the brightness, and the
# others carry red, green and blue unconverted.
_PLANES = "yuva444p"
_INTERPOLATION = "fps=1:me_mode=bidir"  # the usual mode moves things by even numbers of pixels only


def step_between(frames: int, new_frames: int, usual: Fraction, loops: bool = False) -> Fraction:
    """Returns the spacing of frames after a change of frame rate, counted in the old frames.

    `usual` is the rates' ratio. A whole step needs no interpolation, and is taken if it strays by half a new
    frame at most. Any other goes evenly from the first frame to the last, or round a loop to the first again,
    so that no frame repeats.
    """
    if loops:
        return Fraction(frames, new_frames)
    whole = max(1, round(usual))
    if abs(whole - usual) * new_frames <= usual / 2 and (new_frames - 1) * whole < frames:
        return Fraction(whole)
    if min(frames, new_frames) == 1:
        return usual
    return Fraction(frames - 1, new_frames - 1)


def retimed(frames: Iterable[Pixels], count: int, step: Fraction, start: Fraction) -> Iterator[Pixels]:
    """Resamples frames to a new frame rate: `count` of them, at `start`, `start + step` and so on.

    The last old frame holds.
    """
    endless = _holding_last(frames)
    if step.denominator == 1 and start.denominator == 1:
        return islice(endless, int(start), int(start + (count - 1) * step) + 1, int(step))
    needed = math.ceil(start + (count - 1) * step) + 1
    return islice(_interpolated(_holding_last(islice(endless, needed)), step, start), count)


def _holding_last(frames: Iterable[Pixels]) -> Iterator[Pixels]:
    last = []
    for pixels in frames:
        last = [pixels]
        yield pixels
    while last:
        yield last[0]


def _interpolated(frames: Iterator[Pixels], step: Fraction, start: Fraction) -> Iterator[Pixels]:
    first = next(frames)
    height, width = first.shape[:2]
    zoom = max(math.ceil(_LEAST_SIDE / min(width, height)), math.isqrt(_SMALL_AREA // (width * height)))
    form = f"video_size={width * zoom}x{height * zoom}:pix_fmt={_PLANES}:time_base=1/{_TICKS}"
    graph = filter_graph(form, ("minterpolate", _INTERPOLATION))
    lead = math.ceil(start / step)  # new frames before the start, so that no time is negative
    recent: deque[Pixels] = deque(maxlen=_LOOKAHEAD + 1)
    for number, pixels in enumerate(chain([first], frames)):
        recent.append(pixels)
        picture = _as_planes(pixels, zoom)
        picture.pts = round((lead + (number - start) / step) * _TICKS)
        graph.vpush(picture)
        for made in ready_frames(graph):
            index = (made.pts or 0) - lead
            if index >= 0:
                nearest = recent[round(start + index * step) - number - 1]
                yield _as_pixels(made, nearest)


def _planes(frame: av.VideoFrame) -> list[Pixels]:
    planes: Any = frame.planes
    return [np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width] for plane in planes]


def _narrowed(pixels: Pixels) -> Pixels:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * np.float32(255 / FULL)).astype(np.uint8)


def _as_planes(pixels: Pixels, zoom: int) -> av.VideoFrame:
    levels = _narrowed(pixels).repeat(zoom, 0).repeat(zoom, 1)
    frame = av.VideoFrame(levels.shape[1], levels.shape[0], _PLANES)
    brightness = np.asarray(Image.fromarray(levels).convert("L"))
    for plane, values in zip(_planes(frame), (brightness, *levels.transpose(2, 0, 1)), strict=True):
        plane[:] = values
    return frame


def _as_pixels(frame: av.VideoFrame, nearest: Pixels) -> Pixels:
    """Converts a motion-interpolated frame back to pixels.

    The filter has 8 bits, so any finer ones come from the nearest old frame.
    """
    levels = np.array(Image.fromarray(np.dstack(_planes(frame)[1:])).reduce(frame.height // len(nearest)))
    if nearest.dtype == np.uint8:
        return levels
    finer = nearest.astype(np.int32) - widened(_narrowed(nearest))
    return (widened(levels) + finer).clip(0, FULL).astype(np.uint16)
