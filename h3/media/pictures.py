"""Reads any picture, from a file or a tensor, as upright 8-bit RGB, and fits it to the canvas."""

import struct
import warnings
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from ..base.reporting import H3Error
from ..diffusion.geometry import Canvas
from .colour import Signal, in_srgb
from .container import MediaFile, Source
from .stills import still_tags

MAX_PIXELS = 150_000_000
_NOTABLE_DISTORTION = 0.02
_NOTABLE_EXCESS = 1.25  # times white; resizing can leave less
# Named, so that Pillow never hands a file to an external program, as it does for EPS.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "PSD", "QOI", "JPEG2000", "TGA")
_ONE_PICTURE = ("MPO", "PSD")  # whose other frames are a phone's gain map or depth, and layers
_READ_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError)
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_AVIF_HEADER_BYTES = 16_384
_MOST_PROFILE_BYTES = 1 << 22
_COMPRESSED_TEXT = b"zTXt", b"iTXt"
_MAY_HOLD_ORIENTATION = b"XML:com.adobe.xmp\0", b"Raw profile type exif\0"


class Fit(Enum):
    """The ways to fit a picture to a canvas of another shape."""

    AUTO = "auto"  # as the model does: the first keyframe given is stretched, all else is cropped
    STRETCH = "stretch"
    CROP = "crop"
    PAD = "pad"


@dataclass(frozen=True, eq=False)
class Picture:
    name: str  # how messages refer to it
    image: Image.Image
    notes: tuple[str, ...] = ()
    file: Path | None = field(default=None, compare=False)  # that it was read from

    def changed(self, image: Image.Image, how: str) -> "Picture":
        return Picture(self.name, image, (*self.notes, f"{self.name}: {how}."), self.file)


def is_picture(source: Source, name: str) -> bool:
    """Says whether a file is a still picture. An animated GIF or PNG counts as a video."""
    with _open(MediaFile(source, name)) as (file, _):
        return file is not None and not (file.format in ("GIF", "PNG") and _holds_several(file))


def read_picture(source: Source, name: str) -> Picture:
    media = MediaFile(source, name)
    with _open(media) as (file, signal):
        if file is None:
            with media.open():  # which refuses all but videos and sounds, and says what the file is
                raise H3Error(f"{name}: {media} is a video or a sound, not a picture. Use PNG, JPEG or WebP.")
        picture = picture_from_image(file, name, signal)
        if _holds_several(file):
            picture = picture.changed(picture.image, "the file holds several; the first is used")
        if file.format == "TIFF" and file.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
            how = f"only its preview of {file.width}×{file.height} can be read. Export a raw photo as JPEG"
            picture = picture.changed(picture.image, how)
    return replace(picture, file=media.path)


def stored_pictures(source: Source, name: str) -> Generator[tuple[Picture, str | None], None, None]:
    """Yields each picture of a file, upright but with its values and alpha as stored, and the file's format."""
    media = MediaFile(source, name)
    with _open(media) as (file, _):
        if file is None:
            raise media.unreadable()
        for page in ImageSequence.Iterator(file) if _holds_several(file) else [file]:
            check_size(name, page.width * page.height)
            page.load()  # here, where a refusal names the file
            yield upright(page, name), file.format


def profiled_frames(
    source: Source, name: str
) -> Generator[tuple[Image.Image, Image.Image, str | None], None, None]:
    """Yields each upright RGB frame of a file as stored and in standard colours, with any note on the change.

    Transparency is ignored. A file with no profile or colour tags yields nothing, and is not decoded.
    """
    with _open(MediaFile(source, name)) as (file, signal):
        if file is None:
            return
        profile = file.info.get("icc_profile")
        if not profile and not (signal and signal.change):
            return
        check_size(name, file.width * file.height)
        for frame in ImageSequence.Iterator(file) if _holds_several(file) else [file]:
            turned = Picture(name, ImageOps.exif_transpose(frame))
            stored, _ = _without_alpha(_in_8_bits(turned).image)
            yield stored.convert("RGB"), *_in_standard_colours(stored, profile, signal)


def picture_tags(source: Source, name: str) -> tuple[tuple[int, int], dict[Any, Any]]:
    """Reads the size and the text tags from a picture file's header."""
    with _open(MediaFile(source, name)) as (file, _):
        assert file is not None
        return file.size, still_tags(file)


def picture_from_image(image: Image.Image, name: str, signal: Signal | None = None) -> Picture:
    """Converts a PIL image to an upright RGB picture. Its ICC profile tells its colours, or else `signal`."""
    return _as_rgb(upright(image, name), signal)


def upright(image: Image.Image, name: str) -> Picture:
    """Loads a PIL image and turns it by its EXIF tag. It keeps its mode."""
    check_size(name, image.width * image.height)
    try:
        image.load()
    except _READ_ERRORS as error:
        raise H3Error(f"{name} is damaged or cut short ({error}). Copy or export it again.") from None
    picture = Picture(name, image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        picture = picture.changed(ImageOps.exif_transpose(image), "turned upright by its EXIF tag")
    return picture


def picture_from_array(pixels: NDArray[np.floating], name: str) -> Picture:
    """Builds a picture from [height, width, channels] values in 0 to 1: grey or RGB, with or without alpha."""
    return picture_from_image(image_from_array(pixels, name), name)


def image_from_array(pixels: NDArray[np.floating], name: str) -> Image.Image:
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or not pixels.size:
        raise H3Error(f"{name} has shape {list(pixels.shape)}; a picture is height × width × 1 to 4 channels.")
    check_size(name, pixels.shape[0] * pixels.shape[1])
    if not np.isfinite(pixels).all():
        raise H3Error(f"{name} holds NaN or infinite pixels. Check the node that made it.")
    levels = _to_levels(pixels)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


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
def _open(media: MediaFile) -> Iterator[tuple[Image.Image | None, Signal | None]]:
    """Opens a file with Pillow, and gives the image and any colour tags, or two Nones if it is no picture."""
    Image.init()
    with media.read() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
        signal = _stated_signal(file)
        try:
            with Image.open(_without_text(file), formats=[f for f in _FORMATS if f in Image.OPEN]) as image:
                yield image, signal
        except UnidentifiedImageError:
            yield None, None
        except H3Error:
            raise
        except Image.DecompressionBombError:
            raise _too_large(media.name) from None
        except _READ_ERRORS as error:
            raise media.damaged(str(error)) from None


def _holds_several(file: Image.Image) -> bool:
    return file.format not in _ONE_PICTURE and getattr(file, "is_animated", False)


def _to_levels(unit: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.rint(unit.clip(0, 1) * 255).astype(np.uint8)


def _too_large(name: str) -> H3Error:
    return H3Error(f"{name} has more than {MAX_PIXELS // 1_000_000} megapixels. Scale it down first.")


def _in_8_bits(picture: Picture) -> Picture:
    if not picture.image.mode.startswith(("I", "F")):
        return picture
    # Pillow's own conversion clips these instead of scaling them.
    unit = np.asarray(picture.image, np.float32) / (1 if picture.image.mode == "F" else 65535)
    image = Image.fromarray(_to_levels(np.nan_to_num(unit)))
    if unit.max() > _NOTABLE_EXCESS:
        return picture.changed(image, f"its values reach {unit.max():.3g} times white, and were clipped")
    return Picture(picture.name, image, picture.notes)


def _without_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Splits an image into its colours and its alpha, which is None if it has none."""
    if not image.has_transparency_data:
        return image, None
    is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "PA"
    image = image.convert("RGBA")
    return image.convert("L" if is_grey else "RGB"), image.getchannel("A")


def _as_rgb(picture: Picture, signal: Signal | None) -> Picture:
    profile = picture.image.info.get("icc_profile")
    picture = _in_8_bits(picture)
    image, alpha = _without_alpha(picture.image)
    image, how = _in_standard_colours(image, profile, signal)
    image.info.pop("icc_profile", None)
    picture = Picture(picture.name, image, picture.notes) if how is None else picture.changed(image, how)
    if alpha is not None and alpha.getextrema() != (255, 255):
        flat = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        return picture.changed(flat, "transparent parts were filled with white")
    return picture


def _in_standard_colours(
    image: Image.Image, profile: bytes | None, signal: Signal | None
) -> tuple[Image.Image, str | None]:
    """Converts an image to a new RGB image in standard colours, and returns any note on the conversion too."""
    if signal is not None and signal.change and (signal.is_hdr or not profile):
        codes = np.asarray(image.convert("RGB"), np.uint16) * np.uint16(257)
        return Image.fromarray(signal.to_standard(codes)), signal.change
    if profile and image.mode != "LAB":  # which Pillow's own conversion manages
        return in_srgb(image if image.mode in ("L", "CMYK") else image.convert("RGB"), profile)
    how = "it is CMYK with no colour profile, so its colours are a guess" if image.mode == "CMYK" else None
    return image.convert("RGB"), how


class _PngChunk(NamedTuple):
    kind: bytes
    start: int
    end: int
    head: bytes  # the start of its data


def _without_text(file: BinaryIO) -> BinaryIO:
    """Returns a PNG without its compressed workflow or comments, which Pillow refuses to unpack beyond 1 MB."""
    texts = [
        chunk
        for chunk in _png_chunks(file)
        if chunk.kind in _COMPRESSED_TEXT and not chunk.head.startswith(_MAY_HOLD_ORIENTATION)
    ]
    file.seek(0)
    if not texts:
        return file
    pieces = []
    for chunk in texts:
        pieces.append(file.read(chunk.start - file.tell()))
        file.seek(chunk.end)
    return BytesIO(b"".join([*pieces, file.read()]))


def _stated_signal(file: BinaryIO) -> Signal | None:
    """Reads the colour tags by which a PNG or an AVIF marks HDR. Returns None if there are none."""
    file.seek(0)
    head = file.read(_AVIF_HEADER_BYTES)
    tags = head.partition(b"colrnclx")[2]
    if head[4:11] == b"ftypavi" and len(tags) >= 4:
        return Signal(*struct.unpack_from(">HH", tags))
    tags = next((chunk.head for chunk in _png_chunks(file) if chunk.kind == b"cICP"), b"")
    return Signal(tags[0], tags[1]) if len(tags) >= 2 else None


def png_profile(file: BinaryIO) -> bytes | None:
    for chunk in _png_chunks(file):
        if chunk.kind == b"iCCP":
            file.seek(chunk.start + 8)
            packed = file.read(_MOST_PROFILE_BYTES).partition(b"\0\0")[2]  # after its name
            with suppress(zlib.error):
                return zlib.decompressobj().decompress(packed, _MOST_PROFILE_BYTES)
    return None


def _png_chunks(file: BinaryIO) -> Iterator[_PngChunk]:
    """Yields the chunks of a PNG file, and nothing for a file of another kind."""
    file.seek(0)
    start = len(_PNG_SIGNATURE)
    if file.read(start) != _PNG_SIGNATURE:
        return
    while len(head := file.read(32)) >= 8:
        length, kind = struct.unpack_from(">I4s", head)
        if not kind.isalpha():
            return
        yield _PngChunk(kind, start, start + length + 12, head[8:])
        start = file.seek(start + length + 12)
