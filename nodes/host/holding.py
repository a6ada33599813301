"""Holding a host layer: its weight is cast, fetched and patched once, however many chunks use it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...h3.models.kernels import KERNELS
from ...h3.models.linears import HeldQuantised
from ...h3.models.quantised import FP8_E5M2, INT8, Format, Quantised
from ...h3.models.runtime import Held, HeldLinear, HeldNorm, HeldWhole, is_intercepted
from .watching import stop_if_cancelled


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


def gives_rows(layer: Any, device: torch.device) -> bool:
    """Whether, once held, it computes some of its outputs for less than all of them."""
    return _can_hold(layer) and (_is_plain(layer, device) or layer.quant_format in KERNELS)


def _is_plain(layer: Any, device: torch.device) -> bool:
    """Whether its weight is multiplied as ordinary numbers. No card multiplies two e5m2 matrices."""
    return (
        getattr(layer, "quant_format", None) in (None, FP8_E5M2)
        or getattr(layer, "_full_precision_mm", False)
        or not has_kernels(device)
    )


def _can_hold(layer: nn.Module) -> bool:
    return (
        type(layer).__module__ == comfy.ops.__name__
        and not is_intercepted(layer)
        and getattr(layer, "pre_quant_scale", None) is None
    )


def _held(layer: Any, weight: Any, bias: Tensor | None) -> Held:
    if isinstance(layer, nn.RMSNorm):
        return _CancellableNorm(weight, cast(float, layer.eps))
    if not isinstance(weight, QuantizedTensor):
        return HeldLinear(weight, bias)
    if _is_plain(layer, weight.device):
        return HeldLinear(weight.dequantize(), bias)
    scale = getattr(layer, "input_scale", None)
    scale = None if scale is None else scale.to(weight.device)
    if kernel := KERNELS.get(layer.quant_format):
        return HeldQuantised(_as_ours(layer.quant_format, weight, scale), bias, weight.dtype, kernel)
    if comfy.ops.QUANT_ALGOS[layer.quant_format].get("quantize_input", True):
        return HeldWhole(
            lambda x: F.linear(QuantizedTensor.from_float(x, layer.layout_type, scale=scale), weight, bias)
        )
    return HeldWhole(lambda x: F.linear(x, weight, bias))


def _as_ours(name: str, weight: Any, input_scale: Tensor | None) -> Quantised:
    """The same storage. Slicing the host's tensor would dequantise it."""
    params, codes = weight._params, weight._qdata
    scale = params.scale.reshape(() if params.scale.numel() == 1 else (-1, 1))
    if name == INT8:
        rotation = params.convrot_groupsize if getattr(params, "convrot", False) else 0
        return Quantised(Format(name, rotation), codes, scale)
    # Where the file has no scale for the input, the host takes 1.
    input_scale = torch.ones_like(scale) if input_scale is None else input_scale
    return Quantised(Format(name), codes.view(torch.uint8), scale, input_scale=input_scale)


class _CancellableNorm(HeldNorm):
    """Every chunk of a block starts at a norm, so a cancel acts within one."""

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        stop_if_cancelled()
        return super().__call__(x)
