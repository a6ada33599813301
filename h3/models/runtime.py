"""The `Runtime`: the hooks through which a caller decides the DiT's weights, attention and memory use."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..base.splitting import split_evenly
from ..diffusion.step_heads import Stride

# A namespace of layer classes: `torch.nn`, or ComfyUI's `operations`.
Layers = Any

SHORT_CHUNK = 2048  # rows
_USUAL_CHUNKS = 5  # with this many, the MLP takes no more memory than the attention
_QUERY_CHUNK = 1024
# PyTorch's own order puts cuDNN last. Its Windows builds have no flash attention, and would run at half speed.
_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_FEWEST_ORDERED = 128 * 1024  # numbers in the queries, below which cuDNN's start costs more than it saves


class Prepared(Protocol):
    """A layer whose weight is ready on the device. `rows` picks rows of the weight, so output channels."""

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor: ...


# Fetches, casts or patches a layer's weight once, for inputs like the given tensor.
Prepare = Callable[[nn.Module, Tensor], AbstractContextManager[Prepared]]

# Query, key and value as [batch, heads, rows, head_dim], to [batch, rows, heads, head_dim] in any layout.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class GatedAttention(NamedTuple):
    """FastH3's sparse attention, whose coarse result a block adds through a learned gate."""

    # As `Attend`, and also gives the coarse result, as [tiles, heads, head_dim].
    attend: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    tile_of_row: Tensor


def take_rows(tensor: Tensor, rows: Sequence[slice] | None) -> Tensor:
    return tensor if rows is None else torch.cat([tensor[part] for part in rows])


@dataclass(frozen=True)
class PreparedLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        bias = None if self.bias is None else take_rows(self.bias, rows)
        return F.linear(x, take_rows(self.weight, rows), bias)


@dataclass(frozen=True)
class PreparedNorm:
    """An RMSNorm over the last axis, whose weight is exposed so that kernels can fuse it with what follows."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class PreparedModule:
    """A wrapper for a layer that can only be called whole. Slices of one input's result share one call."""

    def __init__(self, layer: Callable[[Tensor], Tensor]) -> None:
        self._layer = layer
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        if rows is None:
            return self._layer(x)
        if self._last is None or self._last[0] is not x:
            self._last = x, self._layer(x)
        return torch.cat([self._last[1][..., part] for part in rows], dim=-1)


class DeferredLinear(nn.Module):
    """A linear layer whose weight takes work to get ready, which `prepare` does once."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.out_features, self.in_features = shape

    def prepare(self, like: Tensor) -> Prepared:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.prepare(x)(x)


def is_intercepted(layer: nn.Module) -> bool:
    """Says whether a layer's forward was replaced or hooked, which using its weight directly would skip."""
    # A host that takes a patch off again leaves the class's own forward on the instance.
    is_replaced = getattr(layer.forward, "__func__", None) is not type(layer).forward
    return is_replaced or bool(layer._forward_hooks or layer._forward_pre_hooks)


@contextmanager
def prepare_resident(layer: nn.Module, like: Tensor) -> Iterator[Prepared]:
    if type(layer) is nn.Linear and not is_intercepted(layer):
        yield PreparedLinear(layer.weight, layer.bias)
    elif type(layer) is nn.RMSNorm and layer.eps is not None and not is_intercepted(layer):
        yield PreparedNorm(layer.weight, layer.eps)
    elif isinstance(layer, DeferredLinear) and not is_intercepted(layer):
        yield layer.prepare(like)
    else:
        yield PreparedModule(layer)


def has_fused_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    """Says whether the device has fused attention. MPS and some ROCm cards would build rows × rows scores."""
    if not (query.is_cuda and torch.version.hip):
        return not query.is_mps
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(query, key, value, None, 0.0, is_causal, False)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def torch_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """Computes exact attention, on the fastest kernel that this PyTorch has."""
    if has_fused_attention(query, key, value, is_causal):
        is_large = query.is_cuda and query.numel() >= _FEWEST_ORDERED
        with sdpa_kernel(_BACKENDS, set_priority=True) if is_large else nullcontext():
            return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal).transpose(1, 2)
    parts, rows = [], torch.arange(query.shape[2], device=query.device)
    for part, own in zip(query.split(_QUERY_CHUNK, dim=2), rows.split(_QUERY_CHUNK), strict=True):
        parts.append(
            F.scaled_dot_product_attention(part, key, value, own[:, None] >= rows if is_causal else None)
        )
    return torch.cat(parts, dim=2).transpose(1, 2)


@dataclass(frozen=True)
class Runtime:
    prepare: Prepare = prepare_resident
    attend: Attend = torch_attention
    gated: GatedAttention | None = None  # takes the place of `attend` in FastH3's blocks
    # FastH3's gate for each attention that has none of its own, as a LoRA brings them.
    gates: Mapping[nn.Module, nn.Module] = field(default_factory=dict)
    blocks: Callable[[Iterable[nn.Module]], Iterable[nn.Module]] = iter  # where a host prefetches
    chunk_rows: int | None = None  # rows that pass through a row-wise layer at once; None goes by the clip
    group_heads: int = 8  # heads whose queries, keys and values exist at once
    head_multiple: int = 1  # that every group must be
    low_memory: bool = False  # a quarter less working memory, for a few percent more time
    fuse: bool = True  # off where forwards with and without gradients must give the same bits
    stride: Stride | None = None  # the step that this forward is for, which per-step heads need

    def call(self, layer: nn.Module, x: Tensor) -> Tensor:
        with self.prepare(layer, x) as prepared:
            return prepared(x)

    def head_groups(self, heads: int) -> list[range]:
        """Splits the attention heads into groups that run in turn, to save memory.

        Low memory halves the last, which is the peak.
        """
        groups = [range(heads)[first : first + self.group_heads] for first in range(0, heads, self.group_heads)]
        if self.low_memory and len(groups) > 1 and len(groups[-1]) % (2 * self.head_multiple) == 0:
            groups[-1:] = split_evenly(groups[-1], 2)
        return groups

    def block_rows(self, rows: int) -> int:
        """Returns the most rows that a DiT block takes in one chunk, for a sequence of this length."""
        if self.chunk_rows is not None:
            return self.chunk_rows
        if self.low_memory:
            return SHORT_CHUNK
        return max(SHORT_CHUNK, -(-rows // _USUAL_CHUNKS))

    def chunks(self, start: int, stop: int, stretch: int = 1) -> list[slice]:
        """Cuts a range of rows into short chunks, for the work that gains nothing from longer ones."""
        return even_chunks(start, stop, stretch * (self.chunk_rows or SHORT_CHUNK))


def even_chunks(start: int, stop: int, most_rows: int) -> list[slice]:
    """Cuts a range of rows into near-equal chunks, since a short last one would use the device poorly."""
    count = max(1, -(-(stop - start) // most_rows))
    return [slice(run.start, run.stop) for run in split_evenly(range(start, stop), count)]
