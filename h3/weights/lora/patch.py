"""Any change to a layer but a plain LoRA's: LoKr, LoHa, DoRA, a difference or a replacement.

Its matrix is a term, in the form that the file has. A term gives some rows, or their product with an input.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...diffusion.geometry import AUDIO_CHANNELS, VIDEO_ROW
from .keys import HEADS

Product = Callable[[Tensor], Tensor]
Move = Callable[[Tensor], Tensor]

HEAD_OUTPUTS = dict(zip(HEADS, (VIDEO_ROW, AUDIO_CHANNELS), strict=True))

_SLAB_ROWS = 1024
_MOST_PREFETCHED_BYTES = 32 * 2**20
_MOST_EXPANDED_RANK = 1024
_LEAST_NORM = 1e-12


def slabs(count: int, size: int = 0) -> Iterator[slice]:
    size = size or _SLAB_ROWS
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)


@dataclass(frozen=True, eq=False)
class Dense:
    matrix: Tensor

    @property
    def height(self) -> int:
        return len(self.matrix)

    def mapped(self, move: Move) -> "Dense":
        """Moves this weight change's matrix with `move`, for prefetching.

        One as large as a weight stays, and only its rows in use are moved.
        """
        return self if self.matrix.nbytes > _MOST_PREFETCHED_BYTES else Dense(move(self.matrix))

    def rows(self, rows: slice, like: Tensor) -> Tensor:
        return self.matrix[rows].to(like)

    def product(self, rows: slice, like: Tensor) -> Product:
        return partial(F.linear, weight=self.rows(rows, like))


@dataclass(frozen=True, eq=False)
class LowRank:
    """A plain LoRA's matrix, held as the low-rank product `up` · `down`."""

    up: Tensor
    down: Tensor

    @property
    def height(self) -> int:
        return len(self.up)

    def mapped(self, move: Move) -> "LowRank":
        return LowRank(move(self.up), move(self.down))

    def rows(self, rows: slice, like: Tensor) -> Tensor:
        return self.up[rows].to(like) @ self.down.to(like)

    def product(self, rows: slice, like: Tensor) -> Product:
        up, down = self.up[rows].to(like), self.down.to(like)
        return lambda x: F.linear(F.linear(x, down), up)


@dataclass(frozen=True, eq=False)
class Hadamard:
    """LoHa: two low-rank matrices, multiplied element by element."""

    first: LowRank
    second: LowRank

    @property
    def _is_wide(self) -> bool:
        return len(self.first.down) * len(self.second.down) > _MOST_EXPANDED_RANK

    def mapped(self, move: Move) -> "Hadamard":
        """Moves LoHa's factors with `move`, for prefetching.

        Wide ones stay: their product is too slow to repay that.
        """
        return self if self._is_wide else Hadamard(self.first.mapped(move), self.second.mapped(move))

    def rows(self, rows: slice, like: Tensor) -> Tensor:
        return self.first.rows(rows, like).mul_(self.second.rows(rows, like))

    def product(self, rows: slice, like: Tensor) -> Product:
        """Returns a function that multiplies an input by these rows of the LoHa matrix.

        LoHa is low-rank too, with its two ranks multiplied. That costs less than the whole until it is large.
        """
        first, second = self.first, self.second
        if self._is_wide:
            count = rows.stop - rows.start
            whole = like.new_empty(count, first.down.shape[1])
            for slab in slabs(count):
                whole[slab] = self.rows(shifted(slab, rows.start), like)
            return partial(F.linear, weight=whole)
        up = (first.up[rows].to(like)[:, :, None] * second.up[rows].to(like)[:, None]).flatten(1)

        def multiply(x: Tensor) -> Tensor:
            # Made at each call, since Q, K and V would each keep a copy.
            down = (first.down.to(like)[:, None] * second.down.to(like)).flatten(0, 1)
            return F.linear(F.linear(x, down), up)

        return multiply


@dataclass(frozen=True, eq=False)
class Kronecker:
    """LoKr's Kronecker product: a grid of copies of `inner`, each times its entry of `outer`."""

    outer: Tensor
    inner: Dense | LowRank

    def mapped(self, move: Move) -> "Kronecker":
        return Kronecker(move(self.outer), self.inner.mapped(move))

    def rows(self, rows: slice, like: Tensor) -> Tensor:
        outer, bands = self.outer.to(like), self._bands(rows)
        return torch.cat([torch.kron(outer[i].contiguous(), self.inner.rows(j, like)) for i, j in bands])

    def product(self, rows: slice, like: Tensor) -> Product:
        bands = [(self.outer[i].to(like), self.inner.product(j, like)) for i, j in self._bands(rows)]

        def multiply(x: Tensor) -> Tensor:
            grid = x.unflatten(-1, (self.outer.shape[1], -1))
            results = [inner(outer @ grid).flatten(-2) for outer, inner in bands]
            return results[0] if len(results) == 1 else torch.cat(results, dim=-1)

        return multiply

    def _bands(self, rows: slice) -> Iterator[tuple[slice, slice]]:
        """Splits a range of rows of a LoKr (Kronecker) matrix into pieces that can each be computed at once.

        They are (`outer`, `inner`) slices: the end of a copy, whole copies, and a start.
        """
        height, at = self.inner.height, rows.start
        while at < rows.stop:
            copy, offset = divmod(at, height)
            count = min(height - offset, rows.stop - at)
            copies = (rows.stop - at) // height if count == height else 1
            yield slice(copy, copy + copies), slice(offset, offset + count)
            at += copies * count


Term = Dense | LowRank | Hadamard | Kronecker


class RowRun(NamedTuple):
    """A mapping from a range of rows in a LoRA file's matrix to their rows in the model's layer."""

    source: slice
    target: slice


@dataclass(frozen=True, eq=False)
class Part:
    """A LoRA file's change to a whole layer, or to one of Q, K and V, with its rows in the file's order.

    At strength 1 the weight W becomes V = W + `scale` · `term`, or the term alone if it `replaces` W. DoRA
    then scales each row or column of V to its `magnitude`. Other strengths lie on the line from W to that.
    """

    runs: tuple[RowRun, ...]
    term: Term | None
    scale: float = 1.0
    replaces: bool = False
    magnitude: Tensor | None = None  # [rows, 1] or [1, columns]
    bias: Tensor | None = None
    replaces_bias: bool = False
    strength: float = 1.0

    @property
    def count(self) -> int:
        return max(run.source.stop for run in self.runs)

    @property
    def reach(self) -> int:
        """The fewest outputs that a layer has once this LoRA change is applied.

        A LoRA that brings an output layer for each sampling step adds some.
        """
        return max(run.target.stop for run in self.runs)

    @property
    def scales_columns(self) -> bool:
        return self.magnitude is not None and self.magnitude.shape[1] > 1

    def mapped(self, move: Move) -> "Part":
        """Moves this LoRA change's tensors with `move`, for prefetching.

        DoRA's magnitude stays, since it is read only once.
        """
        term = None if self.term is None else self.term.mapped(move)
        return replace(self, term=term, bias=None if self.bias is None else move(self.bias))

    def factors(self, ratio: Tensor | None) -> tuple[Tensor | float, Tensor | float]:
        """Returns what to multiply the old weight and a LoRA's change by when they are combined.

        `ratio` is DoRA's magnitude over norm.
        """
        if ratio is not None:
            return 1 + self.strength * (ratio - 1), self.strength * self.scale * ratio
        kept = 1 - self.strength if self.replaces else 1.0
        return kept, self.strength * self.scale

    def ratio(self, weight: Tensor) -> Tensor | None:
        """Returns DoRA's magnitude over the norm of the changed weight, in float32, or None without DoRA."""
        if self.magnitude is None or self.term is None:
            return None
        squares = torch.zeros_like(self.magnitude, dtype=torch.float32, device=weight.device)
        for source, target in self._slabs():
            moved = self.term.rows(source, squares).mul(self.scale).add_(weight[target]).square_()
            if self.scales_columns:
                squares += moved.sum(0, keepdim=True)
            else:
                squares[source] = moved.sum(1, keepdim=True)
        return self.magnitude.to(squares) / squares.sqrt().clamp(min=_LEAST_NORM)

    def merge_into(self, weight: Tensor, ratio: Tensor | None) -> Tensor:
        """Merges this change into `weight` and returns it: in place, unless the weight must grow."""
        weight = _with_rows(weight, self.reach)
        if self.term is not None:
            like = weight.new_empty(0, dtype=torch.float32)
            for source, target in self._slabs():
                kept, added = self.factors(ratio if ratio is None or self.scales_columns else ratio[source])
                weight[target] = kept * weight[target].float() + added * self.term.rows(source, like)
        return weight

    def bias_after(self, bias: Tensor) -> Tensor:
        bias = _with_rows(bias, self.reach).clone()
        if self.bias is not None:
            kept = 1 - self.strength if self.replaces_bias else 1
            for source, target in self.runs:
                bias[target] = kept * bias[target] + self.strength * self.bias[source].to(bias)
        return bias

    def _slabs(self) -> Iterator[RowRun]:
        for source, target in self.runs:
            for slab in slabs(source.stop - source.start):
                yield RowRun(shifted(slab, source.start), shifted(slab, target.start))


@dataclass(frozen=True, eq=False)
class Patch:
    parts: tuple[Part, ...]

    def times(self, strength: float) -> "Patch":
        return Patch(tuple(replace(part, strength=part.strength * strength) for part in self.parts))

    def mapped(self, move: Move) -> "Patch":
        return Patch(tuple(part.mapped(move) for part in self.parts))

    def merge_into(self, weight: Tensor) -> Tensor:
        """Merges the patch into a matrix or a norm's weight, in place unless the weight must grow."""
        if weight.ndim == 1:
            return self.merge_into(weight[:, None])[:, 0]
        for part in self.parts:
            weight = part.merge_into(weight, part.ratio(weight))
        return weight

    def bias_after(self, bias: Tensor) -> Tensor:
        for part in self.parts:
            bias = part.bias_after(bias)
        return bias


def _with_rows(tensor: Tensor, count: int) -> Tensor:
    missing = count - len(tensor)
    return tensor if missing <= 0 else F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing))


def as_offsets(part: Part, layer: str) -> Part:
    """Converts a LoRA's output layers, one for each sampling step, to the offsets from the first that we use.

    This is done only if the file holds each of them whole.

    The keys are the same both ways, but a whole head lies nearer to the first than to 0.
    """
    count = part.count // HEAD_OUTPUTS[layer]
    if count == 1 or not part.replaces or not isinstance(part.term, Dense):
        return part
    heads = part.term.matrix.float().unflatten(0, (count, -1))
    are_whole = (heads[1:] - heads[0]).norm() < heads[1:].norm()

    def offsets(rows: Tensor) -> Tensor:
        first, rest = rows.float().unflatten(0, (count, -1)).tensor_split([1])
        return torch.cat([first, torch.where(are_whole, rest - first, rest)]).flatten(0, 1)

    bias = offsets(part.bias) if part.bias is not None and part.replaces_bias else part.bias
    return replace(part, term=Dense(offsets(part.term.matrix)), bias=bias)
