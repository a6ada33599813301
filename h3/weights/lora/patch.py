"""Any change to a layer but a plain LoRA's: LoKr, LoHa, DoRA, a difference or a replacement."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...diffusion.geometry import AUDIO_CHANNELS, PATCH, VIDEO_CHANNELS
from .keys import HEADS
from .terms import Dense, Move, Term, shifted, slabs

_LEAST_NORM = 1e-12


class RowRun(NamedTuple):
    """A run of rows, as its place in a LoRA file and its place in the layer."""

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
        """The fewest outputs that the layer has once this change is applied. Per-step heads add some."""
        return max(run.target.stop for run in self.runs)

    @property
    def scales_columns(self) -> bool:
        return self.magnitude is not None and self.magnitude.shape[1] > 1

    def mapped(self, move: Move) -> "Part":
        """Returns a copy with the term and bias moved. DoRA's magnitude stays, since it is read only once."""
        return replace(
            self, term=self.term and self.term.mapped(move), bias=None if self.bias is None else move(self.bias)
        )

    def factors(self, ratio: Tensor | None) -> tuple[Tensor | float, Tensor | float]:
        """Returns the multipliers of the old weight and of the term. `ratio` is DoRA's magnitude over norm."""
        if ratio is not None:
            return 1 + self.strength * (ratio - 1), self.strength * self.scale * ratio
        return 1 - self.strength if self.replaces else 1.0, self.strength * self.scale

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


HEAD_OUTPUTS = dict(zip(HEADS, (VIDEO_CHANNELS * PATCH**2, AUDIO_CHANNELS), strict=True))


def as_offsets(part: Part, layer: str) -> Part:
    """Rewrites a LoRA's per-step heads as offsets from the first, if the file holds each of them whole.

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
