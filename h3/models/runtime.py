"""The seams through which the outside decides how the DiT runs: its weights, attention and memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..shares import even_shares

# A namespace of layer classes: `torch.nn`, or ComfyUI's `operations`.
Layers = Any

_QUERY_CHUNK = 1024


class Held(Protocol):
    """A layer whose weight is ready on the device. `rows` picks rows of the weight, so output channels."""

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor: ...


# Fetches, casts or patches a layer's weight once, for inputs like the given tensor.
Hold = Callable[[nn.Module, Tensor], AbstractContextManager[Held]]

# Query, key and value as [1, heads, rows, head_dim], to [1, rows, heads × head_dim].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def take_rows(tensor: Tensor, rows: Sequence[slice] | None) -> Tensor:
    return tensor if rows is None else torch.cat([tensor[part] for part in rows])


@dataclass(frozen=True)
class HeldLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        return F.linear(
            x, take_rows(self.weight, rows), None if self.bias is None else take_rows(self.bias, rows)
        )


@dataclass(frozen=True)
class HeldNorm:
    """An RMSNorm over the last axis, open to kernels that fuse it with what follows."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class HeldWhole:
    """A layer that can only be called whole. Rows asked of one input are cut from a single call."""

    def __init__(self, layer: Callable[[Tensor], Tensor]) -> None:
        self._layer = layer
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        if rows is None:
            return self._layer(x)
        if self._last is None or self._last[0] is not x:
            self._last = x, self._layer(x)
        return torch.cat([self._last[1][..., part] for part in rows], dim=-1)


class PreparedLinear(nn.Module):
    """A linear layer whose weight takes work to get ready, which holding it does once."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.out_features, self.in_features = shape

    def prepare(self, like: Tensor) -> Held:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.prepare(x)(x)


def is_intercepted(layer: nn.Module) -> bool:
    """Whether someone replaced or hooked the layer's forward, which using its weight directly would skip."""
    return "forward" in vars(layer) or bool(layer._forward_hooks or layer._forward_pre_hooks)


@contextmanager
def hold_resident(layer: nn.Module, like: Tensor) -> Iterator[Held]:
    if type(layer) is nn.Linear and not is_intercepted(layer):
        yield HeldLinear(layer.weight, layer.bias)
    elif type(layer) is nn.RMSNorm and layer.eps is not None and not is_intercepted(layer):
        yield HeldNorm(layer.weight, layer.eps)
    elif isinstance(layer, PreparedLinear) and not is_intercepted(layer):
        yield layer.prepare(like)
    else:
        yield HeldWhole(layer)


def torch_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # MPS and some ROCm cards have no fused kernel, and would build the whole rows × rows matrix.
    if query.is_mps or (query.is_cuda and torch.version.hip):
        parts = [F.scaled_dot_product_attention(part, key, value) for part in query.split(_QUERY_CHUNK, dim=2)]
        attended = torch.cat(parts, dim=2)
    else:
        attended = F.scaled_dot_product_attention(query, key, value)
    return attended.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class Runtime:
    hold: Hold = hold_resident
    attend: Attend = torch_attention
    blocks: Callable[[Iterable[nn.Module]], Iterable[nn.Module]] = iter  # where a host prefetches
    chunk_rows: int = 2048  # rows that pass through a row-wise layer at once
    group_heads: int = 8  # heads whose queries, keys and values exist at once
    low_memory: bool = False  # a quarter less working memory, for a few percent more time

    def call(self, layer: nn.Module, x: Tensor) -> Tensor:
        with self.hold(layer, x) as held:
            return held(x)

    def chunks(self, start: int, stop: int, stretch: int = 1) -> list[slice]:
        """Near-equal runs of rows, since a short last one would use the device poorly."""
        count = max(1, -(-(stop - start) // (self.chunk_rows * stretch)))
        return [slice(run.start, run.stop) for run in even_shares(range(start, stop), count)]
