"""Linear layers whose weight is not a plain matrix in memory: it is quantised, or still in its file."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .kernels import find_kernel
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
        return _HeldQuantised(matrix.weight.to(like.device), bias, like.dtype)
    return HeldLinear(matrix.weight.to(like), bias)


class _HeldQuantised:
    """Runs a kernel on the quantised weight, or else dequantises it once for all calls."""

    def __init__(self, weight: Quantised, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight = weight
        kernel = find_kernel(weight, weight.weight.device)
        self.product: Callable[[Tensor, Sequence[slice] | None], Tensor]
        if kernel is None:
            self.product = HeldLinear(weight.dequantise(dtype), bias)
        else:
            self.product = lambda x, rows: kernel(
                x, weight.rows(rows), None if bias is None else take_rows(bias, rows)
            )

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        return _FrozenProduct.apply(x, self, rows) if x.requires_grad else self.product(x, rows)


class _FrozenProduct(torch.autograd.Function):
    """Keeps only the quantised weight for backward, and gives a gradient where kernels have none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, held: _HeldQuantised, rows: Sequence[slice] | None) -> Tensor:
        ctx.weight, ctx.rows = held.weight, rows
        return held.product(x, rows).detach()  # autograd forbids writing into a view made here

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = gradients
        return gradient @ ctx.weight.rows(ctx.rows).dequantise(gradient.dtype), None, None
