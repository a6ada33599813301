"""Writes one picture as a PNG, a JPEG or a WebP with its settings inside, and finds them there again."""

from collections.abc import Mapping
from typing import Any, BinaryIO

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from .formats import FileFormat, as_comment
from .pixels import Pixels

_QUALITY = 95
_COMMENT_MARKER, _MOST_COMMENT_BYTES = b"\xff\xfe", 65_533  # of a JPEG's segment


def write_still(file: BinaryIO, pixels: Pixels, format: FileFormat, tags: Mapping[str, str]) -> None:
    """Writes 8-bit pixels. A PNG takes all the tags, and the others only the settings, as a comment."""
    image, comment = Image.fromarray(pixels), as_comment(tags).get("comment", "").encode()
    if format.name == "png":
        info = PngInfo()
        for key, text in tags.items():
            info.add_text(key, text)
        image.save(file, "PNG", pnginfo=info)
    elif format.name == "jpeg":
        segments = b""
        for start in range(0, len(comment), _MOST_COMMENT_BYTES):
            part = comment[start : start + _MOST_COMMENT_BYTES]
            segments += _COMMENT_MARKER + (len(part) + 2).to_bytes(2, "big") + part
        image.save(file, "JPEG", quality=_QUALITY, subsampling=0, extra=segments)
    else:
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = comment
        image.save(file, "WEBP", quality=_QUALITY, exif=exif if comment else b"")


def still_tags(image: Image.Image) -> dict[Any, Any]:
    """Returns an opened picture's text tags, with a JPEG's or a WebP's comment as `write_still` stores it."""
    if image.format == "WEBP":
        return {"comment": image.getexif().get(ExifTags.Base.ImageDescription)}
    comments = [data for kind, data in getattr(image, "applist", ()) if kind == "COM"]
    return {"comment": b"".join(comments).decode(errors="replace")} if comments else image.info
