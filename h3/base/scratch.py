"""Keeps tensors in a temporary file, so that RAM does not grow with the length of a video."""

import math
import mmap
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from weakref import WeakSet

import torch
from torch import Tensor

from .reporting import H3Error

_MOST_IN_RAM = 64 << 20  # bytes: four windows of a full-size edit, so that a short one needs no file
_MAPPINGS: WeakSet[mmap.mmap] = WeakSet()


def scratch_copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copies tensors, one at a time and as float32: the first into RAM, and the rest into a mapped file.

    The system deletes the file when the last of the copies is dropped, or the process ends in any way.
    """
    floats = (tensor.detach().to("cpu", torch.float32).contiguous() for tensor in tensors)
    copies: list[Tensor] = []
    room = _MOST_IN_RAM
    for tensor in floats:
        room -= tensor.nbytes
        if room < 0:
            return copies + _in_file(chain([tensor], floats))
        copies.append(tensor.clone())
    return copies


def drop_mapped_pages() -> None:
    """Frees the RAM that file-backed tensors take, by dropping their mapped pages. No value changes."""
    if sys.platform != "win32":  # which has no such call, and takes the pages back when it needs them
        for mapping in list(_MAPPINGS):
            mapping.madvise(mmap.MADV_DONTNEED)


def _in_file(tensors: Iterable[Tensor]) -> list[Tensor]:
    places = []
    with _explaining():
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed below)
    try:
        for tensor in tensors:
            places.append((file.tell(), tensor.shape))
            # Written before it is mapped, since a full drive would end a process that writes to a mapping.
            with _explaining():
                file.write(tensor.numpy().data)
                file.flush()
            drop_mapped_pages()  # it may have come from another such file
        with _explaining():
            mapping = mmap.mmap(file.fileno(), 0)  # which has a handle of its own, on Windows too
    finally:
        with suppress(OSError):  # closing tries a failed write again
            file.close()
    _MAPPINGS.add(mapping)
    return [
        torch.frombuffer(mapping, dtype=torch.float32, count=math.prod(shape), offset=offset).view(shape)
        for offset, shape in places
    ]


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise H3Error(
            f"Cannot keep a long edit's latents in the temporary folder: {error.strerror or error}. Make room "
            "there, or set TMPDIR to a folder on another drive."
        ) from None
