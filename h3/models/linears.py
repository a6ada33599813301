"""Linear layers whose weight is not a plain matrix on the device: quantised, in RAM, in its file, or absent."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .quant.encodings import INT8
from .quant.int8 import PreparedInt8, PreparedWidened
from .quant.kernels import Kernel, find_kernel, int8_linear, widened
from .quant.quantised import Quantised, frozen_product
from .runtime import DeferredLinear, Prepared, PreparedLinear, take_rows


class Matrix(NamedTuple):
    weight: Tensor | Quantised
    bias: Tensor | None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        weight = self.weight.mapped(change) if isinstance(self.weight, Quantised) else change(self.weight)
        return Matrix(weight, None if self.bias is None else change(self.bias))


class QuantisedLinear(DeferredLinear):
    """A quantised linear layer that stays on the device. Scales are kept as bits, so no cast rounds them."""

    def __init__(self, weight: Quantised, bias: Tensor | None) -> None:
        super().__init__(weight.shape)
        self.set_weight(weight)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def set_weight(self, weight: Quantised) -> None:
        self.format = weight.format
        self._dtypes = {name: tensor.dtype for name, tensor in weight.tensors.items()}
        for name, tensor in weight.tensors.items():
            bits = tensor.view(torch.int32) if tensor.is_floating_point() else tensor
            self.register_parameter(name, nn.Parameter(bits, requires_grad=False))

    def prepare(self, like: Tensor) -> Prepared:
        tensors = {name: getattr(self, name).view(dtype) for name, dtype in self._dtypes.items()}
        return prepare_matrix(Matrix(Quantised(self.format, **tensors), self.bias), like)


class StreamedLinear(DeferredLinear):
    """A linear layer that fetches its weight for each use: from RAM if it is `kept`, else from its file."""

    def __init__(self, shape: Sequence[int], read: Callable[[], Matrix]) -> None:
        super().__init__(shape)
        self._read = read
        self.kept: Matrix | None = None
        self.fetch = self.read  # a prefetcher takes this over

    def read(self) -> Matrix:
        return self.kept or self._read()

    def prepare(self, like: Tensor) -> Prepared:
        return prepare_matrix(self.fetch(), like)


def prepare_matrix(matrix: Matrix, like: Tensor) -> Prepared:
    bias = None if matrix.bias is None else matrix.bias.to(like)
    if isinstance(matrix.weight, Quantised):
        weight = matrix.weight.to(like.device)
        return prepare_quantised(weight, bias, like.dtype, find_kernel(weight, like.device, like.dtype))
    return PreparedLinear(matrix.weight.to(like), bias)


def prepare_quantised(
    weight: Quantised, bias: Tensor | None, dtype: torch.dtype, kernel: Kernel | None
) -> Prepared:
    """Returns a layer that runs `kernel` on a quantised weight, or without a kernel dequantises it once."""
    if kernel is int8_linear and weight.format.name == INT8:
        return PreparedInt8(weight, bias)
    if kernel is int8_linear:
        return PreparedWidened(widened(weight), bias)
    plain = PreparedLinear(weight.dequantise(dtype), bias) if kernel is None else None

    def prepared(x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        if kernel is not None:
            product = kernel(x.detach(), weight.rows(rows), None if bias is None else take_rows(bias, rows))
        else:
            assert plain is not None
            product = plain(x.detach(), rows)
        return frozen_product(x, product, weight, rows)

    vars(prepared).update(weight=weight, bias=bias)  # as the other prepared layers show them, for DoRA's norms
    return prepared


@contextmanager
def without_weights() -> Iterator[None]:
    """Makes new layers on the meta device, and skips their initialisation, which is slow even there."""
    with torch.device("meta"), _Uninitialised():
        yield


class _Uninitialised(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == torch.nn.init.__name__ and "tensor" in kwargs:
            return kwargs["tensor"]
        return func(*args, **kwargs)
