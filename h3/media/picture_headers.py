"""Handles what the libraries leave undone in a picture's header: a PNG's large texts, and some colour tags."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO, NamedTuple

from .colour import Signal

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_AVIF_HEADER_BYTES = 16_384
_MOST_PROFILE_BYTES = 1 << 22
_COMPRESSED_TEXT = b"zTXt", b"iTXt"
_MAY_HOLD_ORIENTATION = b"XML:com.adobe.xmp\0", b"Raw profile type exif\0"


class _Chunk(NamedTuple):
    kind: bytes
    start: int
    end: int
    head: bytes  # the start of its data


def without_text(file: BinaryIO) -> BinaryIO:
    """Returns a PNG without its compressed workflow or comments, which Pillow refuses to unpack beyond 1 MB."""
    texts = [
        chunk
        for chunk in _chunks(file)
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


def stated_signal(file: BinaryIO) -> Signal | None:
    """Reads the colour tags by which a PNG or an AVIF marks HDR. Returns None if there are none."""
    file.seek(0)
    head = file.read(_AVIF_HEADER_BYTES)
    if head[4:11] == b"ftypavi" and len(tags := head.partition(b"colrnclx")[2]) >= 4:
        return Signal(*struct.unpack_from(">HH", tags))
    tags = next((chunk.head for chunk in _chunks(file) if chunk.kind == b"cICP"), b"")
    return Signal(tags[0], tags[1]) if len(tags) >= 2 else None


def png_profile(file: BinaryIO) -> bytes | None:
    for chunk in _chunks(file):
        if chunk.kind == b"iCCP":
            file.seek(chunk.start + 8)
            packed = file.read(_MOST_PROFILE_BYTES).partition(b"\0\0")[2]  # after its name
            with suppress(zlib.error):
                return zlib.decompressobj().decompress(packed, _MOST_PROFILE_BYTES)
    return None


def _chunks(file: BinaryIO) -> Iterator[_Chunk]:
    """Yields the chunks of a PNG file, and nothing for a file of another kind."""
    file.seek(0)
    if file.read(start := len(_SIGNATURE)) != _SIGNATURE:
        return
    while len(head := file.read(32)) >= 8:
        length, kind = struct.unpack_from(">I4s", head)
        if not kind.isalpha():
            return
        yield _Chunk(kind, start, start + length + 12, head[8:])
        file.seek(start := start + length + 12)
