"""Holding a host layer: its weight is cast, fetched and patched once, however many chunks use it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...h3.models.runtime import Held, HeldLinear, HeldWhole, is_intercepted, take_rows

_INT8 = "int8_tensorwise"
_ROW_FORMATS = (_INT8, "float8_e4m3fn", "float8_e5m2")  # stored row by row, with no scales shared between them


@contextmanager
def hold_hosted(layer: Any, like: Tensor, prefetched: bool) -> Iterator[Held]:
    """Unless the block is `prefetched`, the host's stream buffers would be reused while we still held them."""
    if not _can_hold(layer):
        yield HeldWhole(layer)
        return
    weight, bias, *stream = comfy.ops.cast_bias_weight(
        layer, like, offloadable=prefetched, compute_dtype=like.dtype, want_requant=True
    )
    try:
        yield _held(layer, weight, bias)
    finally:
        if stream:
            comfy.ops.uncast_bias_weight(layer, weight, bias, *stream)


def has_kernels(device: torch.device) -> bool:
    """A CPU multiplies in float32 many times faster than in any quantised format."""
    return device.type != "cpu"


def _can_hold(layer: nn.Module) -> bool:
    return (
        type(layer).__module__ == comfy.ops.__name__
        and not is_intercepted(layer)
        and getattr(layer, "pre_quant_scale", None) is None
    )


def _held(layer: Any, weight: Any, bias: Tensor | None) -> Held:
    if isinstance(layer, nn.RMSNorm):
        return HeldWhole(lambda x: F.rms_norm(x, layer.normalized_shape, weight, layer.eps))
    if not isinstance(weight, QuantizedTensor):
        return HeldLinear(weight, bias)
    if getattr(layer, "_full_precision_mm", False) or not has_kernels(weight.device):
        return HeldLinear(weight.dequantize(), bias)
    quantised = _HeldQuantised(layer, weight, bias)
    return quantised if layer.quant_format in _ROW_FORMATS else HeldWhole(quantised)


class _HeldQuantised:
    def __init__(self, layer: Any, weight: Any, bias: Tensor | None) -> None:
        self._layer, self._weight, self._bias = layer, weight, bias
        scale = getattr(layer, "input_scale", None)
        self._input_scale = None if scale is None else scale.to(weight.device)

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        if comfy.ops.QUANT_ALGOS[self._layer.quant_format].get("quantize_input", True):
            x = QuantizedTensor.from_float(x, self._layer.layout_type, scale=self._input_scale)
        if rows is None:
            return F.linear(x, self._weight, self._bias)
        return F.linear(x, self._rows(rows), None if self._bias is None else take_rows(self._bias, rows))

    def _rows(self, rows: Sequence[slice]) -> Any:
        """Slicing the tensor itself would dequantise it."""
        params, stored = self._weight._params, self._weight._qdata
        values = take_rows(stored.view(torch.uint8), rows).view(stored.dtype)
        scale = params.scale if params.scale.numel() == 1 else take_rows(params.scale, rows)
        return QuantizedTensor(
            values, self._layer.layout_type, replace(params, scale=scale, orig_shape=tuple(values.shape))
        )
