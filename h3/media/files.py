"""Reads a user's file or data in memory as a picture, a video or a sound, told apart by its content."""

import math
import os
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..base.files import user_path
from ..base.reporting import H3Error
from ..diffusion.geometry import FPS
from .container import MediaFile, Source
from .pictures import Picture, is_picture, picture_from_array, picture_from_image, read_picture
from .sound import Track, track_from_array, track_from_file
from .video import Video, video_from_pictures
from .video_file import Crop, cropped, video_from_file

Media = Picture | Video | Track

# A path, a PIL image, an array or tensor of pixels, a list of frames, `(frames, fps)` or `(samples, rate)`.
MediaInput = Any

_MOST_CHANNELS = 4
_LOUDEST = 16  # times full scale: more than any mix overshoots by, and less than integers in a float array
_OVERSHOOT = 0.25  # beyond 0 to 1, which resizing can leave. Further out, the values are on another scale


def read_media(source: Source, name: str, crop: Crop | None = None) -> Media:
    if is_picture(source, name):
        picture = read_picture(source, name)
        return picture if crop is None else cropped(picture, crop, picture.image.size)
    file = MediaFile(source, name)
    return video_from_file(file, crop) or _track(file)


def read_track(path: Path, name: str) -> Track:
    """Opens the sound of a sound file or of a video, and refuses a file that has none."""
    file = MediaFile(path, name)
    if is_picture(path, name):
        raise H3Error(f"{name}: {file} is a picture, not a sound. Use a file such as WAV or MP3.")
    return _track(file)


def starting_at(media: Media, start: float, setting: str) -> Media:
    """Returns a video or sound from `start` seconds on. `setting` is the user's name for the start time."""
    if not start:
        return media
    if isinstance(media, Picture):
        raise H3Error(f"{media.name} is a picture, so {setting} means nothing for it. Remove it.")
    left = media.time_range.seconds
    if left is not None and start >= left:
        raise H3Error(
            f"{media.name} is trimmed to {float(left):.2f} s, so a {setting} of {start:g} s is past its end. "
            "Choose an earlier start."
        )
    return media.trimmed(start)


def _track(file: MediaFile) -> Track:
    if track := track_from_file(file, file.name):
        return track
    with file.open() as container:
        if container.streams.audio:
            raise H3Error(
                f"{file.name}: {file} opens, but its sound is empty or cannot be decoded. Export it as WAV."
            )
    raise H3Error(f"{file.name}: {file} has no sound track. Use a file that has one, such as WAV or MP3.")


def to_media(given: MediaInput, name: str) -> Media:
    if isinstance(given, Media):
        return given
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
    return picture_from_array(unit_pixels(given, name), name)


def unit_pixels(given: MediaInput, name: str) -> NDArray[np.floating]:
    """Converts an array or a tensor that holds one picture to [height, width, channels] in 0 to 1."""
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
        return pixels / np.float32(np.iinfo(pixels.dtype).max)
    if pixels.size and (pixels.min() < -_OVERSHOOT or pixels.max() > 1 + _OVERSHOOT):
        raise H3Error(
            f"{name} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}. "
            "Give floats from 0 to 1, or uint8."
        )
    return pixels.astype(np.float32)


def to_track(given: MediaInput, name: str) -> Track:
    if isinstance(given, Track):
        return given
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
