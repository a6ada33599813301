"""Applying a plain LoRA's branch, or LoKr, LoHa, DoRA and other patches, beside a prepared layer.

They work on the layer's input and output, so they are the same on every base, and an update finer than an int8
step is not rounded away. Only DoRA needs the weight, for its norms, and reads it once.

Beside an int8 product, a branch reads that product's own quantised rows, as the weight plus the update would,
which keeps the norm or activation before it fused.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.fusing import Before, Fusing, Pieces, Project, Residual, added
from ...models.quant.int8 import PreparedInt8
from ...models.quant.quantised import Quantised, WeightFormat, rotated
from ...models.runtime import Prepared, PreparedNorm, take_rows
from .adapter import Change, Loaded, Update
from .patch import Part, Patch, Product, Term, shifted, slabs
from .pruned import table_weights

_SLAB_TOKENS = 2048

Ratios = dict[tuple[int, int], Tensor]  # DoRA's, by the place of the patch in the stack, and of the part in it

# In RAM, since a host may recycle what a forward allocates on the device.
_known: weakref.WeakKeyDictionary[nn.Module, tuple[list[weakref.ref[Change]], Ratios]]
_known = weakref.WeakKeyDictionary()

# How many int8 digits hold a LoRA's matrix as finely as the dtype does.
_DIGITS = {torch.bfloat16: 2, torch.float16: 2, torch.float32: 3}
_RADIX = 254  # what rounding leaves is within half a step, which this spreads over ±127
_ROW_MULTIPLE = 64  # which every int8 kernel takes
_LEAST_STEP = 1e-20  # in place of a zero that is divided by


def forget_norms(dit: nn.Module) -> None:
    """Drops DoRA's cached norms, so that it reads the weights again after someone else changed them."""
    for layer in dit.modules():
        _known.pop(layer, None)


def patched(
    prepared: Prepared,
    layer: Any,
    stack: Sequence[Change],
    fetched: Sequence[Loaded],
    dit: nn.Module,
    like: Tensor,
) -> Prepared:
    """Wraps a prepared layer in each LoRA change in turn. `fetched` is `stack`, or its copy on the device."""
    like = like.new_empty(0)
    if hasattr(layer, "normalized_shape"):
        return _patched_norm(prepared, layer, fetched, like)
    ratios = _ratios(prepared, layer, stack, fetched, like)
    bias = _bias_of(prepared, layer, like)
    for is_plain, group in groupby(enumerate(fetched), lambda entry: isinstance(entry[1], Update)):
        updates = []
        for place, change in group:
            if isinstance(change, Update):
                updates.append(change.to(like))
                if change.bias is not None:
                    bias = bias + F.pad(change.bias.to(bias), (0, len(bias) - len(change.bias)))
                continue
            for index, part in enumerate(change.parts):
                ratio = ratios.get((place, index))
                if ratio is not None:
                    ratio = ratio.to(like.device, non_blocking=True)
                prepared = _Patched(prepared, part, ratio, bias, like)
                bias = part.bias_after(bias)
        if is_plain:
            prepared = Branched(prepared, updates, dit)
    return prepared


class _Span(NamedTuple):
    """A range of a layer's outputs that a LoRA changes, with its rows in the result, the file and the layer."""

    columns: slice  # of the result
    source: slice
    target: slice


class _Patched:
    def __init__(self, base: Prepared, part: Part, ratio: Tensor | None, bias: Tensor, like: Tensor) -> None:
        """Wraps the layer `base` in one part of a patch. `bias` is the bias that `base` adds, or zeros."""
        self._base, self._part, self._like, self._base_outputs = base, part, like, len(bias)
        self._kept, self._added = part.factors(ratio)
        self._old_bias = F.pad(bias, (0, max(0, part.reach - len(bias))))
        self._new_bias = part.bias_after(bias)
        self._rows: Sequence[slice] | None = None
        self._products: dict[int, Product] = {}  # for those rows, by where they start in the file

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        x = x if x.ndim == 2 else x.flatten(0, -2)  # as it is where it can be: a base knows it by its identity
        if rows != self._rows:
            self._rows, self._products = rows, {}
        part, spans = self._part, list(self._spans(rows))
        result = self._old_product(x, rows, spans)
        for columns, source, target in spans:
            block, kept = result[:, columns], self._by_row(self._kept, source)
            if isinstance(kept, Tensor) or kept != 1:
                block.mul_(kept)  # by float32, since bfloat16 has no number between 1 and 1.008
            if part.term is not None:
                self._add(block, x, part.term, source)
            if part.bias is not None or isinstance(kept, Tensor) or kept != 1:
                block += self._new_bias[target] - kept * self._old_bias[target]
        return result

    def _old_product(self, x: Tensor, rows: Sequence[slice] | None, spans: Sequence[_Span]) -> Tensor:
        """Runs the unpatched layer, with any columns of its weight scaled by DoRA and any new outputs at 0."""
        part = self._part
        if part.scales_columns and part.count == self._base_outputs:
            width = sum(span.columns.stop - span.columns.start for span in spans)
            return self._fill_scaled(x.new_empty(len(x), width), x, rows)
        result = self._base(x, rows)
        if rows is None and part.reach > self._base_outputs:
            result = F.pad(result, (0, part.reach - self._base_outputs))
        if part.scales_columns:
            for span in spans:
                self._fill_scaled(result[:, span.columns], x, [span.target])
        return result

    def _fill_scaled(self, result: Tensor, x: Tensor, rows: Sequence[slice] | None) -> Tensor:
        for tokens in slabs(len(x), _SLAB_TOKENS):
            result[tokens] = self._base(x[tokens].clone().mul_(self._kept), rows)
        return result

    def _add(self, block: Tensor, x: Tensor, term: Term, source: slice) -> None:
        product = self._products.get(source.start) or term.product(source, self._like)
        if len(x) <= _SLAB_TOKENS:  # a chunk, and the next will ask for the same rows
            self._products[source.start] = product
        factor = self._by_row(self._added, source)
        for tokens in slabs(len(x), _SLAB_TOKENS):
            update = product(x[tokens].clone().mul_(self._added) if self._part.scales_columns else x[tokens])
            if isinstance(factor, Tensor):
                block[tokens].addcmul_(update, factor.to(update))
            else:
                block[tokens].add_(update, alpha=factor)

    def _by_row(self, factor: Tensor | float, source: slice) -> Tensor | float:
        if not isinstance(factor, Tensor):
            return factor
        return 1.0 if self._part.scales_columns else factor[source, 0]

    def _spans(self, rows: Sequence[slice] | None) -> Iterator[_Span]:
        position = 0
        for asked in (range(len(self._new_bias))[run] for run in rows or [slice(None)]):
            for source, target in self._part.runs:
                shared = slice(max(asked.start, target.start), min(asked.stop, target.stop))
                if shared.start < shared.stop:
                    own = shifted(shared, source.start - target.start)
                    yield _Span(shifted(shared, position - asked.start), own, shared)
            position += len(asked)


def _patched_norm(prepared: Prepared, layer: Any, patches: Sequence[Loaded], like: Tensor) -> Prepared:
    if not isinstance(prepared, PreparedNorm):
        # A norm that can only be called gives its weight back for a row of ones.
        ones = like.new_ones(1, *layer.normalized_shape)
        prepared = PreparedNorm(prepared(ones)[0].float() * math.sqrt(1 + layer.eps), layer.eps)
    weight = prepared.weight.to(torch.float32, copy=True)
    for patch in patches:
        assert isinstance(patch, Patch)
        weight = patch.merge_into(weight)
    return replace(prepared, weight=weight.to(like.dtype))


def _ratios(
    prepared: Prepared, layer: Any, stack: Sequence[Change], fetched: Sequence[Loaded], like: Tensor
) -> Ratios:
    parts = [part for change in stack if isinstance(change, Patch) for part in change.parts]
    if all(part.magnitude is None for part in parts):
        return {}
    key = [weakref.ref(change) for change in stack]
    if layer not in _known or _known[layer][0] != key:
        _known[layer] = key, _measure(_weight_of(prepared, layer, like), fetched)
    return _known[layer][1]


def _measure(weight: Tensor, stack: Sequence[Loaded]) -> Ratios:
    """Computes each DoRA's magnitude over norm, on the weight as the changes before it leave it."""
    ratios = {}
    for place, change in enumerate(stack):
        if isinstance(change, Update) and change.by_time:
            continue
        for index, part in enumerate(change.as_patch().parts if isinstance(change, Update) else change.parts):
            if (ratio := part.ratio(weight)) is not None:
                ratios[place, index] = ratio.cpu()
            weight = part.merge_into(weight, ratio)
    return ratios


def _weight_of(prepared: Any, layer: Any, like: Tensor) -> Tensor:
    """Returns a plain copy of a layer's weight. A layer that can only be called is run on the identity."""
    if (weight := getattr(prepared, "weight", None)) is not None:
        return weight.to(like.dtype, copy=True) if isinstance(weight, Tensor) else weight.dequantise(like.dtype)
    whole = like.new_empty(layer.out_features, layer.in_features)
    bias = _bias_of(prepared, layer, like)
    columns = torch.arange(layer.in_features, device=like.device)
    for slab in slabs(layer.in_features):
        whole[:, slab] = (prepared((columns[slab, None] == columns).to(like.dtype)) - bias).T
    return whole


def _bias_of(prepared: Any, layer: Any, like: Tensor) -> Tensor:
    """Returns a layer's bias in float32, or zeros if it has none."""
    if hasattr(prepared, "bias"):
        bias = prepared.bias
    elif getattr(layer, "bias", True) is None:
        bias = None
    else:
        bias = prepared(like.new_zeros(1, layer.in_features))[0]
    return like.new_zeros(layer.out_features, dtype=torch.float32) if bias is None else bias.float()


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
        return added(residual, self.projection([(x, before)])(rows))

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
    """Splits a matrix into several int8 ones that add up to it, so that int8 kernels keep its precision.

    They are its rows, followed by what their rounding left, and so on.
    """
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
