"""A linear layer on the int8 kernel, which fuses the norm, activation and residual around it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..functional import swiglu
from ..fusing import BOOST, Before, Fusing, Modulated, Pieces, Project, Residual, added, applied, joined
from ..runtime import PreparedNorm, take_rows
from .kernels import Codes, codes_linear, codes_obstacle, fuses, int8_linear, to_codes
from .quantised import Quantised, frozen_product

# Gives these rows of a weight, or all of them.
WeightRows = Callable[[Sequence[slice] | None], Quantised]
# Multiplies one input by this weight, and adds this bias.
Multiply = Callable[[Quantised, Tensor | None], Tensor]


class PreparedInt8(Fusing):
    def __init__(self, weight: Quantised, bias: Tensor | None, rows_of: WeightRows | None = None) -> None:
        """Wraps an int8 weight. `rows_of` supplies its rows instead, as when a LoRA is merged into them."""
        self.weight, self.bias, self._rows_of = weight, bias, rows_of or weight.rows
        self._last: tuple[Sequence[slice] | None, Quantised] | None = None

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        return frozen_product(x, int8_linear(x.detach(), *self.matrix(rows)), self.weight, rows)

    def linear(
        self, x: Tensor, before: Before | None, residual: Residual | None, rows: Sequence[slice] | None
    ) -> Tensor:
        boost = _boost(before, x)
        fusions: dict[str, Any] = {}
        if before is swiglu and self.fuses("swiglu", x):
            fusions = {"input_act": "swiglu"}
        elif isinstance(before, PreparedNorm) and self.fuses("rms_norm", x):
            fusions = {"input_act": "rms_norm", "input_act_weight": before.weight, "input_act_eps": before.eps}
        else:
            x = _readied(before, x, boost)
        if residual is not None and _has_one_gate(residual, x.dtype) and self.fuses("residual", x):
            fusions |= {"residual": residual.stream, "residual_scale": residual.gate}
            residual = None
        weight, bias = self.matrix(rows)
        return added(residual, int8_linear(x, _unboosted(weight, boost), bias, **fusions))

    def projection(self, pieces: Pieces) -> Project:
        multiply = self.multiplier(pieces)
        return lambda rows: multiply(*self.matrix(rows))

    def multiplier(self, pieces: Pieces) -> Multiply:
        """Quantises an input to int8 once, and returns a function that multiplies it by several weights.

        Those are the layer's rows, or a LoRA's.
        """
        like, before = pieces[0]
        boost, dtype = _boost(before, like), like.dtype
        fusions = {}
        if len(pieces) == 1 and before is swiglu and self.fuses("swiglu", like):
            pieces, fusions = [(like, None)], {"input_act": "swiglu"}
        inputs = (_readied(before, x, boost) for x, before in pieces)
        if self.bias is not None or codes_obstacle(self.weight, like.device, dtype, **fusions):
            whole = joined(list(inputs))
            return lambda weight, bias: int8_linear(whole, _unboosted(weight, boost), bias, **fusions)
        values, scales = zip(*(to_codes(x, **fusions) for x in inputs), strict=True)
        codes = Codes(joined(values), joined(scales))
        return lambda weight, bias: codes_linear(codes, _unboosted(weight, boost), dtype)

    def matrix(self, rows: Sequence[slice] | None) -> tuple[Quantised, Tensor | None]:
        """Returns these rows of the weight and the bias, cached since every chunk asks for the same."""
        if self._last is None or self._last[0] != rows:
            self._last = None  # frees the last group's first
            self._last = rows, self._rows_of(rows)
        return self._last[1], None if self.bias is None else take_rows(self.bias, rows)

    def fuses(self, part: str, like: Tensor) -> bool:
        return fuses(part, self.weight.format, like.device, like.dtype)


class PreparedWidened(PreparedInt8):
    """A 3- to 6-bit layer, widened to int8 for one use. Keeping it so could double its memory or more."""


def _boost(before: Before | None, like: Tensor) -> int:
    """Returns the factor by which a fused norm inflates a layer's input, so as to undo it, or else 1."""
    return BOOST if isinstance(before, Modulated) and before.can_boost(like) else 1


def _readied(before: Before | None, x: Tensor, boost: int) -> Tensor:
    return applied(before, x) if boost == 1 else cast(Modulated, before).boosted(x)


def _unboosted(weight: Quantised, boost: int) -> Quantised:
    return weight if boost == 1 else replace(weight, weight_scale=weight.weight_scale / boost)


def _has_one_gate(residual: Residual, dtype: torch.dtype) -> bool:
    gate = residual.gate
    return gate is not None and gate.ndim == 1 and gate.dtype == residual.stream.dtype == dtype
