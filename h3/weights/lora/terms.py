"""The forms in which a LoRA holds a matrix. Each gives some of its rows, or their product with an input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]
Move = Callable[[Tensor], Tensor]

_SLAB_ROWS = 1024
_MOST_PREFETCHED_BYTES = 32 * 2**20
_MOST_EXPANDED_RANK = 1024


def slabs(count: int, size: int = 0) -> Iterator[slice]:
    size = size or _SLAB_ROWS
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)


@dataclass(frozen=True, eq=False)
class Dense:
    matrix: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    def mapped(self, move: Move) -> "Dense":
        """Applies `move` to the matrix. One as large as a weight stays, and only its rows in use are moved."""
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
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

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
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def _is_wide(self) -> bool:
        return len(self.first.down) * len(self.second.down) > _MOST_EXPANDED_RANK

    def mapped(self, move: Move) -> "Hadamard":
        """Applies `move` to LoHa's factors. Wide ones stay: their product is too slow to repay prefetching."""
        return self if self._is_wide else Hadamard(self.first.mapped(move), self.second.mapped(move))

    def rows(self, rows: slice, like: Tensor) -> Tensor:
        return self.first.rows(rows, like).mul_(self.second.rows(rows, like))

    def product(self, rows: slice, like: Tensor) -> Product:
        """Returns a function that multiplies an input by these rows of the LoHa matrix.

        LoHa is low-rank too, with the two ranks multiplied, which costs less than the whole until that is
        large.
        """
        first, second, count = self.first, self.second, rows.stop - rows.start
        if self._is_wide:
            whole = like.new_empty(count, self.shape[1])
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

    @property
    def shape(self) -> tuple[int, int]:
        return self.outer.shape[0] * self.inner.shape[0], self.outer.shape[1] * self.inner.shape[1]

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
        """Splits LoKr's rows into (`outer`, `inner`) slices: the end of a copy, whole copies, and a start."""
        height, at = self.inner.shape[0], rows.start
        while at < rows.stop:
            copy, offset = divmod(at, height)
            count = min(height - offset, rows.stop - at)
            copies = (rows.stop - at) // height if count == height else 1
            yield slice(copy, copy + copies), slice(offset, offset + count)
            at += copies * count


Term = Dense | LowRank | Hadamard | Kronecker
