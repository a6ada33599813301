"""Any picture, from a file or a tensor, as upright 8-bit RGB on the canvas."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..base.errors import H3Error
from ..diffusion.geometry import Canvas
from .container import Source

MAX_PIXELS = 150_000_000
_NOTABLE_DISTORTION = 0.02
# Named, so that Pillow never hands a file to an external program, as it does for EPS.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "TGA", "JPEG2000")
_READ_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class Fit(Enum):
    """How a picture of another shape meets the canvas."""

    AUTO = "auto"  # as the model does: the first keyframe given is stretched, all else is cropped
    STRETCH = "stretch"
    CROP = "crop"
    PAD = "pad"


@dataclass(frozen=True, eq=False)
class Picture:
    name: str  # how messages refer to it
    image: Image.Image
    notes: tuple[str, ...] = ()

    def changed(self, image: Image.Image, how: str) -> "Picture":
        return Picture(self.name, image, (*self.notes, f"{self.name}: {how}."))


def is_picture(source: Source) -> bool:
    """Whether the file is for `read_picture`. An animated GIF or PNG is a video."""
    try:
        with _open(source) as file:
            return not (file.format in ("GIF", "PNG") and getattr(file, "is_animated", False))
    except UnidentifiedImageError:
        return False
    except _READ_ERRORS:
        return True  # and reading it will say what is wrong


def read_picture(source: Source, name: str) -> Picture:
    path = source if isinstance(source, Path) else "the file"
    try:
        with _open(source) as file:
            picture = picture_from_image(file, name)
            if getattr(file, "is_animated", False):
                picture = picture.changed(picture.image, "the file holds several; the first is used")
    except H3Error:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise H3Error(f"{name}: {path} is not a picture that can be read. Use PNG, JPEG or WebP.") from None
    except _READ_ERRORS as error:
        raise H3Error(f"{name}: cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    return picture


def picture_from_image(image: Image.Image, name: str) -> Picture:
    check_size(name, image.width * image.height)
    picture = Picture(name, image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        picture = picture.changed(ImageOps.exif_transpose(image), "turned upright by its EXIF tag")
    return _as_rgb(picture)


def picture_from_array(pixels: NDArray[np.floating], name: str) -> Picture:
    """A picture from [height, width, channels] values in 0 to 1: grey or RGB, with or without alpha."""
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or not pixels.size:
        raise H3Error(f"{name} has shape {list(pixels.shape)}; a picture is height × width × 1 to 4 channels.")
    check_size(name, pixels.shape[0] * pixels.shape[1])
    if not np.isfinite(pixels).all():
        raise H3Error(f"{name} holds NaN or infinite pixels. Check the node that made it.")
    levels = _to_levels(pixels)
    return picture_from_image(Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels), name)


def fit_to_canvas(picture: Picture, canvas: Canvas, fit: Fit) -> Picture:
    width, height = picture.image.size
    target = canvas.width, canvas.height
    if (width, height) == target:
        return picture
    how = f"resized from {width}×{height} to {canvas}"
    scales = canvas.width / width, canvas.height / height
    if fit is Fit.STRETCH:
        distortion = max(scales) / min(scales) - 1
        if distortion > _NOTABLE_DISTORTION:
            how += f", which stretches it by {distortion:.0%}"
        return picture.changed(picture.image.resize(target, Image.Resampling.LANCZOS), how)

    if fit is Fit.PAD:
        inside = max(round(width * min(scales)), 1), max(round(height * min(scales)), 1)
        if inside != target:
            how += f", with black bars on {1 - min(scales) / max(scales):.0%} of the canvas"
        image = Image.new("RGB", target)
        corner = (canvas.width - inside[0]) // 2, (canvas.height - inside[1]) // 2
        image.paste(picture.image.resize(inside, Image.Resampling.LANCZOS), corner)
        return picture.changed(image, how)

    covering = round(width * max(scales)), round(height * max(scales))
    left, top = (covering[0] - canvas.width) // 2, (covering[1] - canvas.height) // 2
    if covering != target:
        how += f", cropping {1 - min(scales) / max(scales):.0%} of it"
    image = picture.image.resize(covering, Image.Resampling.LANCZOS)
    return picture.changed(image.crop((left, top, left + canvas.width, top + canvas.height)), how)


def check_size(name: str, pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise _too_large(name)


@contextmanager
def _open(source: Source) -> Iterator[Image.Image]:
    Image.init()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
        with Image.open(source, formats=[kind for kind in _FORMATS if kind in Image.OPEN]) as file:
            yield file


def _to_levels(unit: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.rint(unit.clip(0, 1) * 255).astype(np.uint8)


def _too_large(name: str) -> H3Error:
    return H3Error(f"{name} has more than {MAX_PIXELS // 1_000_000} megapixels. Scale it down first.")


def _as_rgb(picture: Picture) -> Picture:
    image = picture.image
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these instead of scaling them
        full_scale = 1 if image.mode == "F" else 65535
        image = Image.fromarray(_to_levels(np.asarray(image, np.float32) / full_scale))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            white = Image.new("RGBA", image.size, "white")
            flat = Image.alpha_composite(white, image).convert("RGB")
            return picture.changed(flat, "transparent parts were filled with white")
    return Picture(picture.name, image.convert("RGB"), picture.notes)
