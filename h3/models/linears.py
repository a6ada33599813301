"""Linear layers whose weight is not a plain matrix in memory: it is quantised, or still in its file."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .functional import swiglu
from .kernels import Kernel, find_kernel, fuses_swiglu, int8_linear
from .quantised import Quantised
from .runtime import Held, HeldLinear, PreparedLinear, take_rows


class Matrix(NamedTuple):
    weight: Tensor | Quantised
    bias: Tensor | None


class QuantisedLinear(PreparedLinear):
    """Its scales are kept as integers of the same bits, so that casting the network cannot round them."""

    def __init__(self, weight: Quantised, bias: Tensor | None) -> None:
        super().__init__(weight.shape)
        self.format = weight.format
        self._dtypes = {name: tensor.dtype for name, tensor in weight.tensors.items()}
        for name, tensor in weight.tensors.items():
            bits = tensor.view(torch.int32) if tensor.is_floating_point() else tensor
            self.register_parameter(name, nn.Parameter(bits, requires_grad=False))
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def prepare(self, like: Tensor) -> Held:
        tensors = {name: getattr(self, name).view(dtype) for name, dtype in self._dtypes.items()}
        return _prepared(Matrix(Quantised(self.format, **tensors), self.bias), like)


class StreamedLinear(PreparedLinear):
    """Reads its weight each time that it is held, and keeps nothing."""

    def __init__(self, shape: Sequence[int], read: Callable[[], Matrix]) -> None:
        super().__init__(shape)
        self._read = read

    def prepare(self, like: Tensor) -> Held:
        return _prepared(self._read(), like)


def _prepared(matrix: Matrix, like: Tensor) -> Held:
    bias = None if matrix.bias is None else matrix.bias.to(like)
    if isinstance(matrix.weight, Quantised):
        weight = matrix.weight.to(like.device)
        return HeldQuantised(weight, bias, like.dtype, find_kernel(weight, like.device))
    return HeldLinear(matrix.weight.to(like), bias)


class HeldQuantised:
    """Runs `kernel` on the quantised weight, or without one dequantises it once for all calls."""

    def __init__(
        self, weight: Quantised, bias: Tensor | None, dtype: torch.dtype, kernel: Kernel | None
    ) -> None:
        self._weight, self._bias, self._kernel = weight, bias, kernel
        self._product: Callable[[Tensor, Sequence[slice] | None], Tensor]
        if kernel is None:
            self._product = HeldLinear(weight.dequantise(dtype), bias)
        else:
            self._product = lambda x, rows: kernel(
                x, weight.rows(rows), None if bias is None else take_rows(bias, rows)
            )

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        product = self._product(x.detach(), rows)
        return _FrozenProduct.apply(x, product, self._weight, rows) if x.requires_grad else product

    def after_swiglu(self, x: Tensor) -> Tensor:
        if self._kernel is None or not fuses_swiglu(x.device, x.dtype, self._weight.format):
            return self(swiglu(x))
        product = int8_linear(x.detach(), self._weight, self._bias, after_swiglu=True)
        return _FrozenProduct.apply(swiglu(x), product, self._weight, None) if x.requires_grad else product


def after_swiglu(held: Held, x: Tensor) -> Tensor:
    """`held(swiglu(x))`. Whatever wraps a layer, such as a LoRA, needs the activation, and so gets it."""
    return held.after_swiglu(x) if isinstance(held, HeldQuantised) else held(swiglu(x))


class _FrozenProduct(torch.autograd.Function):
    """Gives `product` its gradient, which kernels lack, and keeps only the quantised weight for that."""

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
