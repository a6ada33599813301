"""Safetensors and GGUF files: checked headers, and reads that keep no file open or mapped.

The safetensors package maps a whole file to read one tensor, and Windows charges that whole map to
the page file. Its errors also name neither the file nor the cause.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..base.reporting import H3Error
from ..base.splitting import split_evenly
from ..models.quant.gguf_blocks import BLOCK_TYPES
from .gguf_header import MAGIC, GgufTensor, read_gguf_header
from .header_limits import (
    MAX_DIMENSIONS,
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    MAX_NAME_LENGTH,
    MAX_TENSOR_VALUES,
    check_limit,
    damaged,
    parse_json,
)

_LENGTH_BYTES = 8
_READERS, _PIECE_BYTES = 4, 16 << 20  # one thread fills fresh memory more slowly than an SSD can
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E8M0": torch.uint8,  # bare exponents, for which older PyTorch has no type
}
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it",
    b"<!doctype": "is a web page, not the file itself. Download it again from its direct link",
    b"<html": "is a web page, not the file itself. Download it again from its direct link",
    b"pk\x03\x04": "is a pickle or zip archive, which is never opened. Use the .safetensors version",
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: torch.dtype  # of what `read` gives
    shape: tuple[int, ...]
    name: str = ""  # as its file has it
    block_type: str = ""  # GGUF's, if it is quantised

    @property
    def size(self) -> int:
        """The number of bytes that the tensor takes in its file."""
        if self.block_type:
            block = BLOCK_TYPES[self.block_type]
            return math.prod(self.shape) * block.size // block.weights
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_packed(self) -> bool:
        """Whether `read` gives the tensor as raw GGUF blocks, in bytes for each row, and does not decode it."""
        return bool(self.block_type) and self.dtype == torch.uint8

    @property
    def has_blocks_across_rows(self) -> bool:
        """Whether the tensor's GGUF blocks run on from one row into the next, so no row can be read alone."""
        return bool(self.block_type) and self.shape[-1] % BLOCK_TYPES[self.block_type].weights != 0

    @property
    def read_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.size // math.prod(self.shape[:-1])) if self.is_packed else self.shape

    def meta(self) -> Tensor:
        return torch.empty(self.read_shape, dtype=self.dtype, device="meta")

    def read(self) -> Tensor:
        data = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        room = data.numpy().data
        readers = min(_READERS, self.size // _PIECE_BYTES)
        if readers < 2:
            count = self._read_into(room, range(self.size))
        else:
            with ThreadPoolExecutor(readers, "h3-read") as pool:
                count = sum(pool.map(partial(self._read_into, room), split_evenly(range(self.size), readers)))
        if count != self.size:
            raise H3Error(f"{self.path} was cut short after it was opened. Restore it and load it again.")
        if self.block_type and not self.is_packed:
            block = BLOCK_TYPES[self.block_type]
            return block.decode(data.view(-1, block.size)).reshape(self.shape)
        return data.view(self.dtype).reshape(self.read_shape)

    def row(self, index: int) -> "StoredTensor":
        size = self.size // self.shape[0]
        return replace(self, offset=self.offset + index * size, shape=self.shape[1:])

    def _read_into(self, room: memoryview, piece: range) -> int:
        with _opened(self.path) as file:
            file.seek(self.offset + piece.start)
            return file.readinto(room[piece.start : piece.stop])


@dataclass(frozen=True, eq=False)
class TensorFiles:
    """The listed tensors and metadata of one weight file, or of a set of shards."""

    path: Path
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    prefix: str = ""  # taken off the keys of `tensors`

    @property
    def paths(self) -> list[Path]:
        return sorted({tensor.path for tensor in self.tensors.values()})

    @property
    def is_gguf(self) -> bool:
        return self.metadata.get("format") == "gguf"

    def read_all(self) -> dict[str, Tensor]:
        return {name: tensor.read() for name, tensor in self.tensors.items()}

    def without_prefix(self, prefix: str) -> "TensorFiles":
        tensors = {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, prefix=prefix)


def as_safetensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Serialises tensors on any device, whatever their strides, and even if they share memory."""
    separate = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(separate, metadata)


def unreadable(path: Path, error: OSError) -> H3Error:
    return H3Error(f"Cannot read {path}: {error.strerror or error}.")


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from None


def read_json(path: Path) -> dict[str, Any]:
    content = None
    with _opened(path) as file, suppress(ValueError):
        content = parse_json(file.read())
    if not isinstance(content, dict):
        raise H3Error(f"{path} is damaged: it should hold a JSON object. Download it again.")
    return content


def is_tensor_file(path: Path) -> bool:
    """Says whether a file starts as a safetensors file does. It may still be damaged."""
    with _opened(path) as file:
        return file.read(_LENGTH_BYTES + 1).endswith(b"\0{")


def open_file(path: Path) -> TensorFiles:
    files = read_header(path)
    needed = max((tensor.offset + tensor.size for tensor in files.tensors.values()), default=0)
    size = path.stat().st_size
    if needed > size:
        raise _truncated(path, size, needed)
    return files


def read_header(path: Path) -> TensorFiles:
    """Lists a file's tensors and metadata. Unlike `open_file`, it accepts truncated data."""
    with _opened(path) as file:
        start = file.read(64)
        if start.startswith(MAGIC):
            entries, metadata = read_gguf_header(path, file)
            tensors = {name: _stored_in_gguf(path, name, entry) for name, entry in entries.items()}
            files = TensorFiles(path, tensors, metadata | {"format": "gguf"})
        else:
            length = _header_length(path, start, path.stat().st_size)
            file.seek(_LENGTH_BYTES)
            files = _parse_safetensors(path, file.read(length))
    _check_apart(files)
    return files


def open_folder(folder: Path) -> TensorFiles:
    """Lists the tensors in a network's folder, which holds shards with their index, or one file."""
    names = set(read_index(folder).values())
    if not names:
        names = {path.name for path in folder.glob("*.safetensors") if not path.name.startswith(".")}
    if not names:
        raise H3Error(f"{folder} holds no .safetensors file. Download that part of the checkpoint.")
    merged = TensorFiles(folder, {}, {})
    for name in sorted(names):
        if not os.path.exists(folder / name):  # noqa: PTH110 (Path's raises for a name that is too long)
            raise H3Error(f"The shard {name} is missing from {folder}. Download it.")
        shard = open_file(folder / name)
        if repeated := merged.tensors.keys() & shard.tensors.keys():
            other = merged.tensors[min(repeated)].path.name
            raise H3Error(f"{folder} holds the same tensors in both {other} and {name}. Move one of them away.")
        merged.tensors.update(shard.tensors)
        merged.metadata.update(shard.metadata)
    return merged


def read_index(folder: Path) -> dict[str, str]:
    """Reads which shard holds each tensor from a folder's index. Returns {} if there is no index."""
    indexes = [path for path in folder.glob("*.safetensors.index.json") if not path.name.startswith(".")]
    if not indexes:
        return {}
    index = min(indexes)
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(Path(str(name)).name == name for name in shard_of.values()):
        raise H3Error(f"{index} is damaged: it should list the shards beside it. Download it again.")
    return shard_of


def _header_length(path: Path, start: bytes, size: int) -> int:
    if not size:
        raise H3Error(f"{path} is empty. Download it again.")
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        cause = next((cause for magic, cause in _IMPOSTORS.items() if text.startswith(magic)), None)
        raise H3Error(f"{path} {cause or 'is not a safetensors file'}.")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise H3Error(f"{path} claims a header of over {MAX_HEADER_BYTES // 10**6} MB, so it is damaged.")
    if _LENGTH_BYTES + length > size:
        raise _truncated(path, size, _LENGTH_BYTES + length)
    return length


def _parse_safetensors(path: Path, header_bytes: bytes) -> TensorFiles:
    data_start = _LENGTH_BYTES + len(header_bytes)
    try:
        header = json.loads(header_bytes)
        metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        check_limit(path, len(metadata), MAX_ENTRIES, "keys of metadata")
        check_limit(path, len(header), MAX_ENTRIES, "tensors")
        tensors = {name: _stored(path, data_start, name, entry) for name, entry in header.items()}
    except H3Error:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(path) from None
    return TensorFiles(path, tensors, metadata)


def _check_entry(path: Path, name: str, shape: tuple[int, ...]) -> None:
    """Refuses a tensor whose name or shape is beyond the limits."""
    check_limit(path, len(name), MAX_NAME_LENGTH, "characters in a tensor's name")
    check_limit(path, len(shape), MAX_DIMENSIONS, "dimensions in a tensor")
    # An empty tensor takes no room in the file, but its other sides can still overflow PyTorch's strides.
    check_limit(path, math.prod(side for side in shape if side), MAX_TENSOR_VALUES, "values in a tensor")


def _check_apart(files: TensorFiles) -> None:
    """Refuses tensors that share bytes, as neither format allows: one would be read as the other's values."""
    filled = [tensor for tensor in files.tensors.values() if tensor.size]
    for first, second in pairwise(sorted(filled, key=lambda tensor: tensor.offset)):
        if first.offset + first.size > second.offset:
            raise damaged(files.path, f"{first.name} and {second.name} overlap")


def _truncated(path: Path, size: int, needed: int) -> H3Error:
    return H3Error(f"{path} is truncated: it has {size:,} bytes and needs {needed:,}. Download it again.")


def _stored_in_gguf(path: Path, name: str, entry: GgufTensor) -> StoredTensor:
    _check_entry(path, name, entry.shape)
    if entry.type in DTYPES:
        return StoredTensor(path, entry.offset, DTYPES[entry.type], entry.shape, name)
    if (block := BLOCK_TYPES.get(entry.type)) is None:
        raise H3Error(
            f"{path} stores {name} as {entry.type}, which H3 Pack does not read. Use a Q2_K to Q8_0 file, or "
            "in ComfyUI the ComfyUI-GGUF pack's loader, whose MODEL the H3 nodes take."
        )
    if math.prod(entry.shape) % block.weights or min(entry.shape, default=0) <= 0:
        raise damaged(path, f"{name} is not whole blocks")
    is_matrix = name.endswith(".weight") and len(entry.shape) == 2
    stays_packed = is_matrix and entry.shape[1] * block.size % block.weights == 0
    dtype = torch.uint8 if stays_packed else torch.float32
    return StoredTensor(path, entry.offset, dtype, entry.shape, name, entry.type)


def _stored(path: Path, data_start: int, name: str, entry: dict[str, Any]) -> StoredTensor:
    dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and 0 <= number < 2**64 for number in (begin, end, *shape)):
        raise damaged(path)
    _check_entry(path, name, shape)
    if dtype not in DTYPES:
        raise H3Error(f"{path} stores {name} as {dtype:.40}, a number format that H3 Pack does not read.")
    tensor = StoredTensor(path, data_start + begin, DTYPES[dtype], shape, name)
    if end - begin != tensor.size:
        raise damaged(path, f"the shape of {name} does not fit its data")
    return tensor
