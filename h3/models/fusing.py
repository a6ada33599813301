"""Fusing a linear layer with the norm or activation before it and the residual after it.

The networks say what they want computed. A layer that can do some of it inside its own kernel does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .runtime import Prepared

Before = Callable[[Tensor], Tensor]
# Runs of rows, one after another, each with what it passes through first.
Pieces = Sequence[tuple[Tensor, Before | None]]
# Puts one input through these rows of a weight, or all of them.
Project = Callable[[Sequence[slice] | None], Tensor]


class Residual(NamedTuple):
    stream: Tensor
    gate: Tensor | None = None  # [width], or one for each row

    def plus(self, update: Tensor) -> Tensor:
        return self.stream + update if self.gate is None else torch.addcmul(self.stream, update, self.gate)


class Fusing(ABC):
    """The base of prepared layers that can fuse the steps around their product, without gradients."""

    @abstractmethod
    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor: ...

    def linear(
        self, x: Tensor, before: Before | None, residual: Residual | None, rows: Sequence[slice] | None
    ) -> Tensor:
        return linear(self, x, before, residual, rows, fuse=False)

    def projection(self, pieces: Pieces) -> Project:
        return projection(self, pieces, fuse=False)


def linear(
    prepared: Prepared,
    x: Tensor,
    before: Before | None = None,
    residual: Residual | None = None,
    rows: Sequence[slice] | None = None,
    fuse: bool = True,
) -> Tensor:
    """Computes `residual + gate · prepared(before(x))`, fused into the layer's kernel where it can be."""
    if fuse and isinstance(prepared, Fusing) and not torch.is_grad_enabled():
        return prepared.linear(x, before, residual, rows)
    return added(residual, prepared(applied(before, x), rows))


def projection(prepared: Prepared, pieces: Pieces, fuse: bool = True) -> Project:
    """Returns a function that projects one input, readied only once, to any group of heads."""
    if fuse and isinstance(prepared, Fusing) and not torch.is_grad_enabled():
        return prepared.projection(pieces)
    return partial(prepared, joined([applied(before, x) for x, before in pieces]))


def applied(before: Before | None, x: Tensor) -> Tensor:
    return x if before is None else before(x)


def added(residual: Residual | None, update: Tensor) -> Tensor:
    return update if residual is None else residual.plus(update)


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenates tensors as `torch.cat` does, but returns a single part without copying it."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
