"""A quantised weight in memory, whatever its format. `encodings` has the table of formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .. import kitchen
from ..kitchen import noise, trial
from ..runtime import take_rows
from .encodings import ENCODINGS, INT8, NVFP4, SCALE_TILE, Encoding, Tensors, tiled, untiled

__all__ = ["INT8", "Quantised", "WeightFormat"]

_SLAB = 1 << 22  # weights decoded at once, which bounds the float32 temporaries
_SLAB_ROWS = 256  # a slab is a multiple, so that it ends where a GGUF block and a tile of scales do
_KERNEL_ROWS = 16  # the nvfp4 kernel takes multiples, and hands other matrices to a fallback
_TRIAL_SHAPE = 144, 208  # neither side fills its tiles of scales


@dataclass(frozen=True)
class WeightFormat:
    """A layer's quantisation format: a row of `ENCODINGS`, with the options that the file gives that layer."""

    name: str
    rotation: int = 0  # each run of this many columns is stored rotated
    full_precision: bool = False  # the file asks that the layer's input stay unquantised
    group: int = 0  # columns that share a block scale, where that is not the format's usual number
    int8_input: bool = False  # the file asks for 8 bits where the format would round the input to 4

    def __str__(self) -> str:
        return "int8_convrot" if self.name == INT8 and self.rotation else self.name

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.name]

    def matrix_shape(self, stored: Sequence[int]) -> tuple[int, int]:
        return stored[0], int(stored[1] * 8 / self.encoding.bits)


@dataclass(frozen=True, eq=False)
class Quantised:
    """A quantised weight matrix. 8-bit floats are kept as bytes, since not every device has those types."""

    format: WeightFormat
    weight: Tensor  # [rows, bytes]
    weight_scale: Tensor  # a scalar, or [rows, 1]
    block_scale: Tensor | None = None  # [rows, groups], padded and tiled where its file has it so
    codebook: Tensor | None = None  # what each code stands for
    pre_quant_scale: Tensor | None = None  # AWQ's factor for each input column
    input_scale: Tensor | None = None  # for kernels that quantise the input too

    @property
    def shape(self) -> tuple[int, int]:
        return self.format.matrix_shape(self.weight.shape)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        return Quantised(self.format, **{name: change(tensor) for name, tensor in self.tensors.items()})

    def to(self, device: torch.device) -> "Quantised":
        return self.mapped(lambda tensor: tensor.to(device))

    def rows(self, rows: Sequence[slice] | None) -> "Quantised":
        picked = self._picked(lambda tensor: take_rows(tensor, rows))
        if rows is None or not self.format.encoding.is_tiled:
            return picked
        count = self.shape[0]
        if all(end % SCALE_TILE[0] == 0 for part in rows for end in part.indices(count)[:2]):
            return picked
        assert self.block_scale is not None
        scales = untiled(self.block_scale, count, self.block_scale.shape[1])
        return replace(picked, block_scale=tiled(take_rows(scales, rows)))

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        """Decodes the weight to a plain matrix, with any rotation undone and AWQ's factors folded in."""
        if self.format.name == NVFP4 and has_kernel(self.weight, dtype):
            return self._smoothed(_in_one_pass(self.tensors, dtype))
        return self._by_slabs(Quantised._values, dtype)

    def integers(self) -> Tensor:
        """Decodes an integer format to its int8 matrix, still rotated and before `weight_scale`."""
        return self._by_slabs(Quantised._decoded, torch.int8)

    def _by_slabs(self, decode: Callable[["Quantised"], Tensor], dtype: torch.dtype) -> Tensor:
        result = torch.empty(self.shape, dtype=dtype, device=self.weight.device)
        step = max(1, _SLAB // (self.shape[1] * _SLAB_ROWS)) * _SLAB_ROWS
        for start in range(0, len(result), step):
            rows = slice(start, start + step)
            result[rows] = decode(self._picked(itemgetter(rows)))
        return result

    def _picked(self, pick: Callable[[Tensor], Tensor]) -> "Quantised":
        """Picks rows of the weight and its scales. Only the tensors with two axes have rows."""
        return self.mapped(lambda tensor: pick(tensor) if tensor.ndim == 2 else tensor)

    def _decoded(self) -> Tensor:
        return self.format.encoding.decode(self.tensors)

    def _values(self) -> Tensor:
        values = self._decoded()
        if self.format.encoding.is_integer:
            values.mul_(self.weight_scale)
        return self._smoothed(rotated(values, self.format))

    def _smoothed(self, values: Tensor) -> Tensor:
        return values if self.pre_quant_scale is None else values.mul_(self.pre_quant_scale)


def rotated(values: Tensor, format: WeightFormat) -> Tensor:
    """Applies a format's Hadamard rotation to a float32 matrix's columns. The same call undoes it."""
    if not format.rotation:
        return values
    return (values.reshape(-1, format.rotation) @ _hadamard(format.rotation, values.device)).view(values.shape)


def frozen_product(x: Tensor, product: Tensor, weight: Quantised, rows: Sequence[slice] | None) -> Tensor:
    """Gives a quantised product the gradient that kernels lack, and saves only the quantised weight for it."""
    return _FrozenProduct.apply(x, product, weight, rows) if x.requires_grad else product


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, product: Tensor, weight: Quantised, rows: Sequence[slice] | None
    ) -> Tensor:
        ctx.format, ctx.names, ctx.rows = weight.format, list(weight.tensors), rows
        ctx.save_for_backward(*weight.tensors.values())  # so that checkpointing can drop a streamed copy
        return product.detach()  # autograd forbids writing into an input that is handed back as it is

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = gradients
        weight = Quantised(ctx.format, **dict(zip(ctx.names, ctx.saved_tensors, strict=True)))
        return gradient @ weight.rows(ctx.rows).dequantise(gradient.dtype), None, None, None


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Builds the regular Hadamard matrix, not Sylvester's. It is its own inverse."""
    seed = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    matrix = seed
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix.to(device)


def has_kernel(codes: Tensor, dtype: torch.dtype) -> bool:
    """Says whether comfy-kitchen can dequantise this nvfp4 weight in one pass."""
    if len(codes) % _KERNEL_ROWS or kitchen.obstacle(codes.device, "dequantize_nvfp4"):
        return False
    return not _trial(codes.device, dtype)


def _in_one_pass(tensors: Tensors, dtype: torch.dtype) -> Tensor:
    """Dequantises an nvfp4 weight to `dtype` with one kernel, giving what the format's `decode` does."""
    import comfy_kitchen

    block_scales = tensors["block_scale"].contiguous().view(torch.float8_e4m3fn)
    codes = tensors["weight"].contiguous()
    return comfy_kitchen.dequantize_nvfp4(codes, tensors["weight_scale"], block_scales, dtype)


@trial("dequantising of nvfp4 weights")
def _trial(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = _TRIAL_SHAPE
    encoding = ENCODINGS[NVFP4]
    scales = noise(rows, columns // encoding.group, seed=1).exp().to(torch.float8_e4m3fn)
    tensors = {
        "weight": (1000 * noise(rows, columns // 2)).int().to(torch.uint8),
        "block_scale": tiled(scales.view(torch.uint8)),
        "weight_scale": torch.tensor(0.01, dtype=torch.float32, device="cpu"),
    }
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    return _in_one_pass(tensors, dtype), encoding.decode(tensors)
