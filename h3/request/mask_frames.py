"""Opens whatever is given as an edit's mask, and yields its frames one at a time, with their stored values."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..base.files import user_path
from ..base.reporting import H3Error, no_notes
from ..diffusion.geometry import CANVAS_STEP
from ..media.container import MediaFile
from ..media.files import MediaInput, to_media, unit_pixels
from ..media.pictures import Picture, image_from_array, is_picture, stored_pictures, upright
from ..media.series import is_series, numbered_series
from ..media.video import Video
from ..media.video_file import video_from_file

NAME = "The mask"
_SOUND = f"{NAME} is a sound. Give a picture, or a video with a frame for each of the source's."
_MOST_CHANNELS = 4
_LOSSY_FORMATS = "JPEG", "MPO", "WEBP", "AVIF"
# How the palette of DAVIS and Pascal VOC starts, which SAM 2 writes. Its seventh object is grey.
_OBJECT_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0]

Plane = NDArray[np.uint8]  # [height, width]


@dataclass(frozen=True, eq=False)
class MaskFrame:
    colours: NDArray[np.uint8]  # [1 or 3, height, width]
    alpha: Plane
    is_lossy: bool
    is_rounded: bool  # from fractions, so that a low value is no object's number
    notes: tuple[str, ...]

    @cached_property
    def brightness(self) -> Plane:
        """A mask frame's brightness, taken as its highest channel so that pure blue counts as white does."""
        highest: Plane = self.colours.max(0)
        return highest


Frames = Generator[MaskFrame, None, None]


@dataclass(frozen=True, eq=False)
class MaskFrames:
    """A mask's frames, not yet read."""

    read: Callable[[], Frames]
    video: Video | None = None  # which has their times, if they state any
    gap: str | None = None  # the first place where their files' numbers skip


def open_mask(given: MediaInput) -> MaskFrames:
    """Opens a picture, a video, a folder, a pattern, [frames, height, width], or a number for each frame."""
    if isinstance(given, str | os.PathLike):
        return _open_path(user_path(given))
    if isinstance(given, tuple):
        video = to_media(given, NAME)
        if not isinstance(video, Video):
            raise H3Error(_SOUND)
        return MaskFrames(partial(_frames_of, given[0]), video)
    if isinstance(given, list) and given and all(isinstance(each, int | float | np.generic) for each in given):
        given = np.array(given, np.float32)
    shape: tuple[int, ...] = getattr(given, "shape", ())
    if len(shape) == 1:
        values = np.array(given.tolist(), np.float32)
        given = np.broadcast_to(values[:, None, None], (len(values), CANVAS_STEP, CANVAS_STEP))
    is_one = len(shape) in (0, 2) or (len(shape) == 3 and shape[2] <= _MOST_CHANNELS)
    return MaskFrames(partial(_frames_of, [given] if is_one and not isinstance(given, list) else given))


def _open_path(path: Path) -> MaskFrames:
    if is_series(path):
        files = numbered_series(path, NAME)
        skips = [(one, other) for one, other in pairwise(files) if other > one + 1]
        gap = " to ".join(files[number].name for number in skips[0]) if skips else None
        return MaskFrames(partial(_frames_of, list(files.values())), gap=gap)
    if is_picture(path, NAME):
        return MaskFrames(partial(_frames_of, [path]))
    video = video_from_file(MediaFile(path, NAME), keeps_alpha=True)
    if video is None:
        raise H3Error(_SOUND)
    return MaskFrames(partial(_video_frames, video), video)


def _video_frames(video: Video) -> Frames:
    with closing(video.frames(Fraction(0), no_notes)) as frames:
        for frame in frames:
            yield _from_picture(frame.load(), is_lossy=True)


def _frames_of(pictures: Iterable[MediaInput]) -> Frames:
    for given in pictures:
        if isinstance(given, str | os.PathLike):
            with closing(stored_pictures(user_path(given), NAME)) as pages:
                for picture, format in pages:
                    yield _from_picture(picture, format in _LOSSY_FORMATS)
        elif isinstance(given, Image.Image):
            yield _from_picture(upright(given, NAME), given.format in _LOSSY_FORMATS)
        else:
            yield _from_array(given)


def _from_array(given: Any) -> MaskFrame:
    if hasattr(given, "detach"):  # a tensor, told without importing torch
        given = (given.float() if given.is_floating_point() else given).detach().cpu().numpy()
    if isinstance(given, np.ndarray) and given.size:
        if given.dtype == bool:
            given = given * np.uint8(255)
        elif given.dtype == np.uint16:
            given = _in_8_bits(given)
        elif given.dtype.kind in "iu" and given.min() >= 0 and given.max() <= 255:
            given = given.astype(np.uint8)
    unit = unit_pixels(given, NAME)
    image = image_from_array(unit, NAME)
    # Load Image gives a file's whole numbers as 255ths.
    is_rounded = (
        given.dtype != np.uint8 and np.abs(unit * 255 - np.asarray(image).reshape(unit.shape)).max() > 0.01
    )
    return _from_picture(Picture(NAME, image), is_rounded=is_rounded)


def _from_picture(picture: Picture, is_lossy: bool = False, is_rounded: bool = False) -> MaskFrame:
    image = picture.image
    if image.mode == "F":
        image, is_rounded = image_from_array(np.nan_to_num(np.asarray(image)[..., None]), NAME), True
    elif image.mode.startswith("I"):
        image = Image.fromarray(_in_8_bits(np.asarray(image)))
    elif image.mode == "P" and (image.getpalette() or [])[: len(_OBJECT_PALETTE)] == _OBJECT_PALETTE:
        image = Image.fromarray(np.asarray(image).clip(0, 1))
    alpha = np.broadcast_to(np.uint8(255), (image.height, image.width))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = np.asarray(image.getchannel("A"))
    bands = image.convert("L" if image.mode in ("1", "L") else "RGB").split()
    return MaskFrame(np.stack([np.asarray(band) for band in bands]), alpha, is_lossy, is_rounded, picture.notes)


def _in_8_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scales 16-bit values to 8 bits. It rounds up, so that an object's number does not become 0."""
    levels: NDArray[np.uint8] = np.ceil(values.clip(0, 65535) / 257).astype(np.uint8)
    return levels
