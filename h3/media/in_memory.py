"""Turns a Python caller's path, PIL image, array or tensor into a picture, a video or a sound."""

import math
import os
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..base.errors import H3Error
from ..base.files import user_path
from ..diffusion.geometry import FPS
from .files import Media, read_media, read_track
from .pictures import Picture, picture_from_array, picture_from_image, read_picture
from .sound import Track, track_from_array
from .video import video_from_pictures

# A path, a PIL image, an array or tensor of pixels, a list of frames, `(frames, fps)` or `(samples, rate)`.
MediaInput = Any

_MOST_CHANNELS = 4
_LOUDEST = 16  # times full scale: more than any mix overshoots by, and less than integers in a float array
_OVERSHOOT = 0.25  # beyond 0 to 1, which resizing can leave. Further out, the values are on another scale


def to_media(given: MediaInput, name: str) -> Media:
    if isinstance(given, str | os.PathLike):
        return read_media(user_path(given), name)
    if _has_rate(given):
        return to_track(given, name) if _is_sound(given[0]) else _to_video(given[0], given[1], name)
    if isinstance(given, list) or len(getattr(given, "shape", ())) == 4:
        return _to_video(given, FPS, name) if len(given) != 1 else to_picture(given[0], name)
    return to_picture(given, name)


def to_picture(given: MediaInput, name: str) -> Picture:
    if isinstance(given, str | os.PathLike):
        return read_picture(user_path(given), name)
    if isinstance(given, Image.Image):
        return picture_from_image(given, name)
    pixels = _to_array(given, name, "a path, a PIL image, an array or a tensor")
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 2 and min(pixels.shape) > _MOST_CHANNELS:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[0] <= _MOST_CHANNELS < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    elif pixels.ndim < 3:
        raise H3Error(
            f"{name} has shape {list(pixels.shape)}, which is no picture. A sound is (samples, rate)."
        )
    if pixels.dtype in (np.uint8, np.uint16):
        return picture_from_array(pixels / np.float32(np.iinfo(pixels.dtype).max), name)
    if pixels.size and (pixels.min() < -_OVERSHOOT or pixels.max() > 1 + _OVERSHOOT):
        raise H3Error(
            f"{name} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}. "
            "Give floats from 0 to 1, or uint8."
        )
    return picture_from_array(pixels.astype(np.float32), name)


def to_track(given: MediaInput, name: str) -> Track:
    if isinstance(given, str | os.PathLike):
        return read_track(user_path(given), name)
    if not _has_rate(given):
        raise H3Error(f"{name} has no sample rate. Give a path, or (samples, rate).")
    samples = np.atleast_2d(_to_array(given[0], name, "the samples as an array or a tensor"))
    samples = samples[0] if samples.ndim == 3 and len(samples) == 1 else samples
    is_float = samples.dtype.kind == "f"
    if (is_float and np.abs(samples).max(initial=0) > _LOUDEST) or (not is_float and samples.itemsize > 4):
        raise H3Error(
            f"{name} has {samples.dtype} samples on an unknown scale. Give floats from -1 to 1, or int16."
        )
    is_interleaved = samples.ndim == 2 and len(samples) > samples.shape[1] > 0  # as soundfile gives it
    return track_from_array(samples.T if is_interleaved else samples, round(given[1]), name)


def _to_video(frames: Any, rate: float, name: str) -> Media:
    if not isinstance(frames, list) and len(getattr(frames, "shape", ())) != 4:
        raise H3Error(f"{name} is not a video. Give (frames, fps), or to skip its start, Trim(video, seconds).")
    exact = Fraction(float(rate)).limit_denominator(1001)
    return video_from_pictures(lambda index: to_picture(frames[index], name), len(frames), exact, name)


def _has_rate(given: Any) -> bool:
    is_pair = isinstance(given, tuple) and len(given) == 2
    return is_pair and isinstance(given[1], Real) and math.isfinite(given[1])


def _is_sound(data: object) -> bool:
    shape: tuple[int, ...] = getattr(data, "shape", ())
    return len(shape) in (1, 2) or (len(shape) == 3 and shape[0] == 1)


def _to_array(given: Any, name: str, expected: str) -> NDArray[Any]:
    if hasattr(given, "detach"):  # a tensor, told without importing torch
        given = (given.float() if given.is_floating_point() else given).detach().cpu().numpy()
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "fiu":
        raise H3Error(f"{name} is of type {getattr(given, 'dtype', type(given).__name__)}. Give {expected}.")
    return given
