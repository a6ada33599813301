"""Digests that change whenever anything that decides a result changes."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from .options import Options, is_default

_PACK = __name__.removesuffix("h3.base.identity")
_MOST_HASHED_BYTES = 256 << 20
_HEAD_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 14


class Unidentifiable(Exception):
    """The error for a value that cannot be hashed, such as a function, whose content hides its effect."""


def digest(*values: object) -> str:
    """Returns a SHA-256 hash of the data in plain values, tensors, and containers and dataclasses of them.

    No class's name counts, and no field that is at its default or decides nothing, so a class can be renamed
    and can gain a field. Stored files hold digests, and training is seeded by them: never change the method.
    """
    return digest_with_types(*map(_canonical, values))


def digest_with_types(*values: object) -> str:
    """Returns a SHA-256 hash in which each value's type counts too, to read what older files hold."""
    total = hashlib.sha256()
    for piece in _pieces(values):
        total.update(len(piece).to_bytes(8, "little"))
        total.update(piece)
    return total.hexdigest()


def file_identity(path: Path) -> str:
    """Hashes a file's place, times and content, so that no other file and no change to it goes unnoticed."""
    status = path.stat()
    return digest_with_types(path.resolve(), status.st_mtime_ns, status.st_ctime_ns, content_identity(path))


def content_identity(path: Path) -> str:
    """Hashes a file's size, start and evenly spread samples, since reading all of 66 GB would take minutes."""
    status = path.stat()
    with path.open("rb") as file:
        samples = [file.read(_HEAD_BYTES)]
        for index in range(1, _SAMPLES + 1 if status.st_size > _HEAD_BYTES else 0):
            file.seek((status.st_size - _SAMPLE_BYTES) * index // _SAMPLES)
            samples.append(file.read(_SAMPLE_BYTES))
    return digest(status.st_size, samples)


def whole_identity(path: Path) -> str:
    """Hashes every byte of a file."""
    total = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_HEAD_BYTES):
            total.update(chunk)
    return total.hexdigest()


def media_identity(path: Path) -> str:
    """Hashes every byte of all but a very large file, since samples would miss a retouched bitmap."""
    return _hashed(path, file_stamp(path))


@cache
def _hashed(path: Path, stamp: str) -> str:
    """Hashes a file once for each `stamp`, so that checking an untouched one does not open it."""
    return content_identity(path) if path.stat().st_size > _MOST_HASHED_BYTES else whole_identity(path)


def file_stamp(path: Path) -> str:
    """Hashes a file's size, times and inode, to notice a change or a replacement without opening it."""
    status = path.stat()
    return digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def path_identity(path: Path, of_file: Callable[[Path], str] = file_identity) -> str:
    """Returns a digest of a file or a whole folder, even an unreadable one, which its reader will refuse."""
    try:
        if not path.is_dir():
            return of_file(path)
        return digest(
            [
                path_identity(inner, of_file)
                for inner in sorted(path.iterdir())
                if not inner.name.startswith(".")
            ]
        )
    except OSError as error:
        return digest(path, error.errno)


@cache
def pack_identity() -> str:
    """Hashes the pack's source code, since ComfyUI Manager updates it with git between version numbers."""
    pack = Path(__file__).parents[2]
    return digest(
        [file.read_bytes() for part in ("h3", "nodes") for file in sorted((pack / part).rglob("*.py"))]
    )


def _canonical(value: Any) -> object:
    """Reduces a value to lists, dicts, tensors and plain values."""
    if is_dataclass(value) and not isinstance(value, type):
        if not isinstance(value, Options) and not type(value).__module__.startswith(_PACK):
            return value  # another pack's, whose class may be all that says what it does
        data = {}
        for field in fields(value):
            own = getattr(value, field.name)
            default = field.default if field.default_factory is MISSING else field.default_factory()
            decides = "option" not in field.metadata or field.metadata["option"].decides
            if decides and field.compare and not is_default(own, default):
                data[field.name] = _canonical(own)
        return data
    if isinstance(value, Mapping):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, PurePath):
        return value.as_posix()
    if isinstance(value, torch.dtype | torch.device):
        return str(value)
    return value.data if type(value) is torch.nn.Parameter else value


def _pieces(value: object) -> Iterator[bytes | memoryview]:
    yield type(value).__name__.encode()
    if value is None or isinstance(value, int | float | str | PurePath | torch.dtype):
        yield ascii(value).encode()
    elif isinstance(value, bytes):
        yield value
    elif type(value) is Tensor:
        yield ascii((value.dtype, value.shape)).encode()
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: ascii(item[0])))
    elif isinstance(value, list | tuple):
        yield str(len(value)).encode()
        for item in value:
            yield from _pieces(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _pieces([getattr(value, field.name) for field in fields(value)])
    else:
        raise Unidentifiable(type(value).__name__)
