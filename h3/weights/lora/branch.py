"""LoRAs as a side branch of each prepared layer.

The branch never sees the layer's weight. So it is the same on every base, and an update finer than an int8
step is not rounded away. Beside an int8 product it reads that product's own quantised rows, as the weight
plus the update would, which keeps the norm or activation before it fused.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.fusing import Before, Fusing, Pieces, Project, Residual
from ...models.quant.int8 import PreparedInt8
from ...models.quant.quantised import Quantised, WeightFormat, rotated
from ...models.runtime import Prepared, take_rows
from .adapter import Update
from .pruned import table_weights

# How many int8 digits hold a LoRA's matrix as finely as the dtype does.
_DIGITS = {torch.bfloat16: 2, torch.float16: 2, torch.float32: 3}
_RADIX = 254  # what rounding leaves is within half a step, which this spreads over ±127
_ROW_MULTIPLE = 64  # which every int8 kernel takes
_LEAST_STEP = 1e-20  # in place of a zero that is divided by


class Branched(Fusing):
    """A prepared layer with plain LoRAs running beside it."""

    def __init__(self, base: Prepared, updates: Sequence[Update], dit: nn.Module) -> None:
        self._base, self._updates, self._dit = base, updates, dit
        self._last: tuple[Tensor, list[Tensor]] | None = None

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        if rows is None:
            narrowed = self._narrow(x)
        else:
            # Each group of heads asks for other rows of the same input.
            if self._last is None or self._last[0] is not x:
                self._last = x, self._narrow(x)
            narrowed = self._last[1]
        return self._add_to(self._base(x, rows), narrowed, rows)

    def linear(
        self, x: Tensor, before: Before | None, residual: Residual | None, rows: Sequence[slice] | None
    ) -> Tensor:
        if not isinstance(self._base, PreparedInt8):
            return super().linear(x, before, residual, rows)
        # The residual is never fused: added after it, a small update would be lost in the stream's rounding.
        update = self.projection([(x, before)])(rows)
        return update if residual is None else residual.plus(update)

    def projection(self, pieces: Pieces) -> Project:
        base = self._base
        if not isinstance(base, PreparedInt8):
            return super().projection(pieces)
        multiply = base.multiplier(pieces)
        ranks = [update.rank for update in self._updates]
        by_digit = multiply(self._int8_downs, None)
        digits = _DIGITS[by_digit.dtype]
        narrow = by_digit[:, : digits * sum(ranks)].unflatten(1, (digits, sum(ranks))).sum(1)
        narrowed = narrow.split(ranks, dim=1)
        return lambda rows: self._add_to(multiply(*base.matrix(rows)), narrowed, rows)

    @cached_property
    def _int8_downs(self) -> Quantised:
        assert isinstance(self._base, PreparedInt8)
        downs = torch.cat([update.down for update in self._updates])
        return _in_digits(downs, self._base.weight.format)

    def _add_to(self, product: Tensor, narrowed: Sequence[Tensor], rows: Sequence[slice] | None) -> Tensor:
        """Adds the LoRAs' outputs to the layer's product in place, to save memory. Backward is unaffected."""
        result = product.contiguous()
        whole = result.view(-1, result.shape[-1])
        for update, narrow in zip(self._updates, narrowed, strict=True):
            up = take_rows(update.up, rows)
            # Of per-step heads, it changes the first, from which the rest are offsets.
            flat = whole if len(up) == whole.shape[1] else whole[:, : len(up)]
            flat.addmm_(narrow.to(flat), up.to(flat).T, alpha=update.scale)
            if update.bias is not None:
                flat += take_rows(update.bias, rows)
        return result

    def _narrow(self, x: Tensor) -> list[Tensor]:
        x = x.flatten(0, -2)
        narrowed = []
        for update in self._updates:
            inputs = table_weights(self._dit.get_buffer("adaln_t_table"), x) if update.by_time else x
            narrowed.append(F.linear(inputs, update.down))
        return narrowed


def _in_digits(matrix: Tensor, format: WeightFormat) -> Quantised:
    """Quantises a matrix to int8 digits: its rows, followed by what their rounding left, and so on."""
    rest = rotated(matrix.float(), format)
    step = (torch.linalg.vector_norm(rest, torch.inf, 1, True) / 127).clamp_(min=_LEAST_STEP)
    rest, digits, steps = rest / step, [], []
    for place in range(_DIGITS[matrix.dtype]):
        digit = rest.round()
        rest.sub_(digit).mul_(_RADIX)
        digits.append(digit.to(torch.int8))
        steps.append(step / _RADIX**place)
    rows = len(digits) * len(matrix)
    padding = (0, 0, 0, -rows % _ROW_MULTIPLE if rows else _ROW_MULTIPLE)
    return Quantised(format, F.pad(torch.cat(digits), padding), F.pad(torch.cat(steps), padding))
