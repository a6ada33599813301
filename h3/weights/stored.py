"""Reading one network's stored weights under our tensor names, whatever the file's layout."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.identity import digest, path_identity
from ..base.reporting import H3Error
from ..models.linears import Matrix
from ..models.quant.encodings import FP8, FP8_E5M2
from ..models.quant.quantised import WeightFormat
from .formats import MARKER, OTHER_WAYS, assemble, misfit, read_formats, scales_of
from .header_limits import MAX_BLOCKS, check_limit
from .keymaps import KeyMap
from .kinds import Layout
from .tensor_files import StoredTensor, TensorFiles

Fetch = Callable[[StoredTensor], Tensor]

_HINT = ".comfy_attention.config"  # tells ComfyUI which attention suits a block
# Matrices that were only rounded to 8 bits: they have no marker and no scale.
_PLAIN_FP8 = {getattr(torch, name): WeightFormat(name, full_precision=True) for name in (FP8, FP8_E5M2)}


@dataclass(frozen=True, eq=False)
class Weights:
    files: TensorFiles
    locate: KeyMap
    settings: dict[str, Any] = field(default_factory=dict)  # what shapes cannot tell, in diffusers' terms
    layout: Layout = Layout.COMFY

    @property
    def path(self) -> Path:
        return self.files.path

    @cached_property
    def identity(self) -> str:
        """A hash of a network's weight files and of how they are read, computed once, for cache keys."""
        return digest([path_identity(path) for path in self.files.paths], self.layout.value, self.settings)

    @cached_property
    def formats(self) -> dict[str, WeightFormat]:
        return read_formats(self.files)

    def __contains__(self, name: str) -> bool:
        return all(stored in self.files.tensors for stored in self.locate(name).names)

    def format(self, name: str) -> WeightFormat | None:
        """Returns the quantisation format of the named tensor, or None if it is not quantised."""
        stored = self.locate(name).names[0]
        if not stored.endswith(".weight"):
            return None
        return self.formats.get(stored.removesuffix(".weight")) or self._plain_fp8(name)

    def _plain_fp8(self, name: str) -> WeightFormat | None:
        stored = self.locate(name).names[0]
        tensor = self.files.tensors.get(stored)
        if tensor is None or len(tensor.shape) != 2 or stored.removesuffix(".weight") in self.formats:
            return None
        return _PLAIN_FP8.get(tensor.dtype)

    def read(self, name: str, fetch: Fetch = StoredTensor.read) -> Tensor:
        """Reads a tensor in our arrangement, but as it is stored: a quantised weight comes as its codes."""
        return self.locate(name).join(*map(fetch, self._stored(name)))

    def _stored(self, name: str) -> list[StoredTensor]:
        names = self.locate(name).names
        for stored in names:
            if stored not in self.files.tensors:
                raise H3Error(f"{self.path} lacks the tensor {stored}. It is incomplete: download it again.")
        return [self.files.tensors[stored] for stored in names]

    def plain(self, name: str, fetch: Fetch = StoredTensor.read) -> Tensor:
        """Reads a tensor's values, dequantised if need be."""
        if format := self.format(name):
            return assemble(format, self.quantised_tensors(name, fetch)).dequantise(torch.float32)
        return self.read(name, fetch)

    def read_row(self, name: str, index: int) -> Tensor:
        """Reads one row of a matrix, and only that row where the file keeps its rows apart."""
        matrix, format = self._stored(name)[0], self.format(name)
        if matrix.has_blocks_across_rows or (format is not None and format.encoding.is_tiled):
            return self.plain(name)[index]
        rows = matrix.shape[:1]

        def fetch(stored: StoredTensor) -> Tensor:
            return stored.row(index).read()[None] if stored.shape[:1] == rows else stored.read()

        return self.plain(name, fetch)[0]

    def matrix(self, layer: str) -> Matrix:
        """Reads a linear layer's weight and bias. The weight stays quantised if it is stored so."""
        name, bias = f"{layer}.weight", f"{layer}.bias"
        format = self.format(name)
        weight = self.read(name) if format is None else assemble(format, self.quantised_tensors(name))
        return Matrix(weight, self.read(bias) if bias in self else None)

    def quantised_tensors(self, name: str, fetch: Fetch = StoredTensor.read) -> dict[str, Tensor]:
        """Reads a quantised weight and its scales, keyed by the last part of their names."""
        format = self.format(name)
        assert format is not None
        weight = self.read(name, fetch)
        if self._plain_fp8(name):
            return {"weight": weight, "weight_scale": torch.ones((), dtype=torch.float32, device=weight.device)}
        layer = name.removesuffix("weight")
        scales = {part: self.read(layer + part, fetch) for part in scales_of(format) if layer + part in self}
        return {"weight": weight} | scales

    def shape(self, name: str, ndim: int | None = None) -> tuple[int, ...]:
        """Returns the shape of a tensor's dequantised values. Give `ndim` where sizes are taken from it."""
        format = self.format(name)
        parts = ", ".join(self.locate(name).names)
        try:
            shape = _joined_shape(self.locate(name).join, *(stored.read_shape for stored in self._stored(name)))
        except (RuntimeError, IndexError):
            raise H3Error(f"In {self.path}, the shapes of {parts} do not fit together.") from None
        if ndim is not None and (len(shape) != ndim or 0 in shape):
            raise H3Error(
                f"In {self.path}, {parts} has shape {list(shape)}. The file is damaged, or is another model."
            )
        return shape if format is None or len(shape) != 2 else format.matrix_shape(shape)

    def dtype(self, name: str) -> torch.dtype:
        return self.files.tensors[self.locate(name).names[0]].dtype

    def loaded_bytes(self, name: str, like: Tensor) -> int:
        """Returns the bytes that a tensor takes once loaded into a network that has `like` in its place."""
        if self.format(name):
            return sum(tensor.nbytes for tensor in self.quantised_tensors(name, StoredTensor.meta).values())
        return like.nbytes

    def depth(self, pattern: str) -> int:
        """Counts the numbered tensors, from 0 on, whose names fit a pattern with `{}` for the number."""
        depth = next(index for index in count() if pattern.format(index) not in self)
        check_limit(self.path, depth, MAX_BLOCKS, "blocks in a network")
        return depth

    def verify(self, expected: Mapping[str, Tensor], unused: str = "$^") -> None:
        """Refuses a missing or misshapen tensor, and any left over that does not match `unused`."""
        leftover = {name for name in self.files.tensors if not name.endswith(_HINT)}
        for name, tensor in expected.items():
            stored = self.locate(name).names
            if (shape := self.shape(name)) != tensor.shape:
                raise H3Error(
                    f"In {self.path}, {stored[0]} has shape {list(shape)} where the rest of the network "
                    f"needs {list(tensor.shape)}. The file is damaged, or is another model."
                )
            leftover.difference_update(stored, self._verify_numbers(name))
        if unknown := sorted(name for name in leftover if not re.search(unused, name)):
            raise H3Error(
                f"{self.path} has {len(unknown)} tensors that H3 does not, such as {unknown[0]}. "
                "It is a variant that H3 Pack does not implement."
            )

    def _verify_numbers(self, name: str) -> list[str]:
        """Checks a tensor's dtype or quantisation, and returns the stored names of its scales and marker."""
        stored = self.locate(name).names[0]
        if (format := self.format(name)) is None:
            if not self.dtype(name).is_floating_point:
                raise H3Error(
                    f"{self.path} stores {stored} as {self.dtype(name)} and does not say how it is quantised. "
                    f"{OTHER_WAYS}"
                )
            return []
        layer = stored.removesuffix(".weight")
        if problem := misfit(format, self.quantised_tensors(name, StoredTensor.meta)):
            raise H3Error(
                f"In {self.path}, the {format} layer {layer} {problem}. H3 Pack does not read that variant "
                f"of the format. {OTHER_WAYS}"
            )
        return [] if self._plain_fp8(name) else [f"{layer}.{part}" for part in (*scales_of(format), MARKER)]


@lru_cache(maxsize=1024)
def _joined_shape(join: Callable[..., Tensor], *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the tensor that `join` makes from tensors of these shapes.

    It is cached, because arithmetic on the meta device is slow and most layers share their shapes.
    """
    return tuple(join(*(torch.empty(shape, device="meta") for shape in shapes)).shape)
