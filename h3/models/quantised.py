"""ComfyUI's quantised weight formats, and the numbers that they stand for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from .runtime import take_rows

INT8, FP8, FP8_E5M2, NVFP4 = "int8_tensorwise", "float8_e4m3fn", "float8_e5m2", "nvfp4"
NVFP4_BLOCK = 16  # columns that share a scale
NVFP4_TILE = (128, 4)  # the scales are stored in tiles of this many rows and blocks

_NVFP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SLAB = 1 << 22  # weights decoded at once, which bounds the float32 temporaries


@dataclass(frozen=True)
class Format:
    name: str
    rotation: int = 0  # each run of this many columns is stored rotated
    full_precision: bool = False  # the file asks that the layer's input stay unquantised

    def __str__(self) -> str:
        return "int8_convrot" if self.rotation else self.name


@dataclass(frozen=True, eq=False)
class Quantised:
    """A quantised weight matrix. 8-bit floats are kept as bytes, since not every device has those types."""

    format: Format
    weight: Tensor  # [rows, columns], or two columns to a byte in nvfp4
    weight_scale: Tensor  # a scalar, [rows, 1], or nvfp4's [rows, blocks], untiled
    weight_scale_2: Tensor | None = None  # nvfp4's scalar
    pre_quant_scale: Tensor | None = None  # AWQ's factor for each input column
    input_scale: Tensor | None = None  # for kernels that quantise the input too

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.weight.shape[1] * (2 if self.format.name == NVFP4 else 1)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        return Quantised(self.format, **{name: change(tensor) for name, tensor in self.tensors.items()})

    def to(self, device: torch.device) -> "Quantised":
        return self.mapped(lambda tensor: tensor.to(device))

    def rows(self, rows: Sequence[slice] | None) -> "Quantised":
        return self._picked(lambda tensor: take_rows(tensor, rows))

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        """The plain matrix, with any rotation undone and AWQ's factors folded in."""
        result = torch.empty(self.shape, dtype=dtype, device=self.weight.device)
        step = max(1, _SLAB // self.shape[1])
        for start in range(0, len(result), step):
            result[start : start + step] = self._slab(slice(start, start + step))._decoded()
        return result

    def _slab(self, rows: slice) -> "Quantised":
        return self._picked(lambda tensor: tensor[rows])

    def _picked(self, pick: Callable[[Tensor], Tensor]) -> "Quantised":
        scale = pick(self.weight_scale) if self.weight_scale.ndim else self.weight_scale
        return replace(self, weight=pick(self.weight), weight_scale=scale)

    def _decoded(self) -> Tensor:
        name = self.format.name
        values = self.weight.float() if name == INT8 else _looked_up(self.weight, name)
        if name == NVFP4:
            assert self.weight_scale_2 is not None
            scales = _looked_up(self.weight_scale, FP8) * self.weight_scale_2
            values.view(len(values), -1, NVFP4_BLOCK).mul_(scales[:, :, None])
        else:
            values.mul_(self.weight_scale)
        values = rotated(values, self.format)
        return values if self.pre_quant_scale is None else values.mul_(self.pre_quant_scale)


def rotated(values: Tensor, format: Format) -> Tensor:
    """A float32 matrix, to or from the basis that this format stores its columns in."""
    if not format.rotation:
        return values
    return (values.reshape(-1, format.rotation) @ _hadamard(format.rotation, values.device)).view(values.shape)


def frozen_product(x: Tensor, product: Tensor, weight: Quantised, rows: Sequence[slice] | None) -> Tensor:
    """Gives `product` its gradient, which kernels lack, and keeps only the quantised weight for that."""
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


def untiled(scales: Tensor, shape: Sequence[int]) -> Tensor:
    """nvfp4's block scales for a matrix of `shape`, from the order in which tensor cores read them."""
    pattern = "(down across row quarter block) -> (down quarter row) (across block)"
    plain = rearrange(scales.flatten(), pattern, down=len(scales) // NVFP4_TILE[0], row=32, quarter=4, block=4)
    return plain[: shape[0], : shape[1] // NVFP4_BLOCK].contiguous()


def _looked_up(codes: Tensor, name: str) -> Tensor:
    return _byte_values(name, codes.device).index_select(0, codes.flatten().int()).view(len(codes), -1)


@cache
def _byte_values(name: str, device: torch.device) -> Tensor:
    """What each of the 256 bytes means: one number, or nvfp4's two with the high nibble first."""
    if name == NVFP4:
        magnitudes = torch.tensor(_NVFP4_MAGNITUDES, dtype=torch.float32, device="cpu")
        nibbles = torch.cat([magnitudes, -magnitudes])
        return torch.cartesian_prod(nibbles, nibbles).to(device)
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(getattr(torch, name)).float().to(device)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """The regular Hadamard matrix, not Sylvester's. It is its own inverse."""
    seed = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    matrix = seed
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix.to(device)
