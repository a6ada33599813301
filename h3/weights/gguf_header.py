"""Reading the header of a GGUF file: its metadata, and then its list of tensors.

The `gguf` package's reader believes any count, takes seconds over a vocabulary, and fails on a truncated file.
"""

import math
import struct
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..base.reporting import H3Error
from .header_limits import (
    MAX_ARRAY_VALUES,
    MAX_DIMENSIONS,
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    MAX_INNER_ARRAYS,
    MAX_NESTING,
    check_limit,
    damaged,
)

MAGIC = b"GGUF"

_VERSIONS = 2, 3
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # before the name of a tensor that was reshaped to whole blocks
_PEEK_BYTES = 1 << 16
_USUAL_ALIGNMENT = 32
# The types of a metadata value, by their numbers. Those of a fixed size come with their code in `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class GgufTensor(NamedTuple):
    type: str  # as the package names it: F16, Q4_K and so on
    shape: tuple[int, ...]
    offset: int


class _Reader:
    """A reader of a header's fields, which checks each length and count before it acts on it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = path.stat().st_size
        self._array_values = self._inner_arrays = 0
        self.position = file.seek(0)

    def take(self, length: int) -> bytes:
        self.position += length
        check_limit(self._path, self.position, MAX_HEADER_BYTES, "bytes")
        if self.position <= self._size:
            data = self._file.read(length)
            if len(data) == length:
                return data
        raise damaged(self._path, "the file ends inside it")

    def integer(self, length: int) -> int:
        return int.from_bytes(self.take(length), "little")

    def count(self, length: int, limit: int, what: str) -> int:
        count = self.integer(length)
        check_limit(self._path, count, limit, what)
        return count

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self, kind: int, depth: int = 1) -> Any:
        """Reads a metadata value of this type. An array of numbers comes as a tuple, and any other as None."""
        if kind in _SCALARS:
            return self.scalars(_SCALARS[kind], 1)[0]
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise damaged(self._path, f"GGUF has no metadata of type {kind}")
        check_limit(self._path, depth, MAX_NESTING, "arrays inside each other")
        kind, count = self.integer(4), self.integer(8)
        self._array_values += count
        check_limit(self._path, self._array_values, MAX_ARRAY_VALUES, "values in its metadata")
        if kind in _SCALARS:
            return self.scalars(_SCALARS[kind], count)
        if kind == _STRING:
            self._skip_strings(count)
            return None
        self._inner_arrays += count
        check_limit(self._path, self._inner_arrays, MAX_INNER_ARRAYS, "arrays inside others")
        for _ in range(count):
            self.value(kind, depth + 1)
        return None

    def _skip_strings(self, count: int) -> None:
        """Steps over an array of strings without reading them, since it can be a whole vocabulary."""
        for _ in range(count):
            self.position += 8 + int.from_bytes(self._file.read(8), "little")
            if self.position > self._size:
                break
            self._file.seek(self.position)
        self.take(0)  # which refuses a position past the end


def read_gguf_header(path: Path, file: BinaryIO) -> tuple[dict[str, GgufTensor], dict[str, str]]:
    """Reads a GGUF file's list of tensors, and the metadata that is text. The data may be truncated."""
    file.seek(0)
    if b"tokenizer.ggml." in file.read(_PEEK_BYTES):  # told first, since no other remedy would help
        raise H3Error(
            f"{path} is a language model in GGUF, and H3 Pack reads only diffusion models in that format. Use "
            "a .safetensors text encoder, or in ComfyUI the ComfyUI-GGUF pack's CLIP, which the H3 nodes take."
        )
    reader = _Reader(path, file)
    reader.take(len(MAGIC))
    version = reader.integer(4)
    if version not in _VERSIONS:
        raise H3Error(f"{path} is GGUF of version {version}, and H3 Pack reads 2 and 3. Use another file.")
    tensor_count = reader.count(8, MAX_ENTRIES, "tensors")
    metadata = _read_metadata(path, reader)
    listed = {}
    for _ in range(tensor_count):
        name = reader.string()
        if name in listed:
            raise damaged(path, f"it lists {name:.200} twice")
        sides = reader.scalars("Q", reader.count(4, MAX_DIMENSIONS, "dimensions in a tensor"))
        listed[name] = _true_shape(path, name, sides[::-1], metadata), reader.integer(4), reader.integer(8)

    alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, "its alignment is not a power of two")
    data_start = reader.position + -reader.position % alignment
    types = _tensor_types(path)
    tensors = {
        name: GgufTensor(types.get(kind, f"GGUF's type {kind}"), shape, data_start + offset)
        for name, (shape, kind, offset) in listed.items()
    }
    return tensors, {key: value for key, value in metadata.items() if isinstance(value, str)}


def _read_metadata(path: Path, reader: _Reader) -> dict[str, Any]:
    metadata = {}
    for _ in range(reader.count(8, MAX_ENTRIES, "keys of metadata")):
        key = reader.string()
        if key in metadata:
            raise damaged(path, f"it sets {key:.200} twice")
        metadata[key] = reader.value(reader.integer(4))
    return metadata


def _true_shape(path: Path, name: str, stored: tuple[int, ...], metadata: dict[str, Any]) -> tuple[int, ...]:
    """Returns a tensor's shape from before a converter reshaped it, which the metadata then has."""
    shape = metadata.get(_TRUE_SHAPE + name, stored)
    is_shape = isinstance(shape, tuple) and all(type(side) is int and side >= 0 for side in shape)
    if not is_shape or len(shape) > MAX_DIMENSIONS or math.prod(shape) != math.prod(stored):
        raise damaged(path, f"the original shape of {name:.200} does not fit its data")
    return shape


def _tensor_types(path: Path) -> dict[int, str]:
    if find_spec("gguf") is None:
        raise H3Error(
            f"{path} is a GGUF file, which needs one more package: {sys.executable} -m pip install gguf"
        )
    import gguf

    return {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
