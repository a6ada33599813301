"""Preparing a ComfyUI layer: its weight is cast, fetched and patched once, however many chunks use it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...h3.models.kitchen import Obstacle
from ...h3.models.linears import prepare_quantised
from ...h3.models.quant.encodings import ENCODINGS, FP8, FP8_E5M2
from ...h3.models.quant.kernels import KERNELS, Kernel, multiplied_as, product_trial
from ...h3.models.quant.quantised import Quantised, WeightFormat
from ...h3.models.runtime import Prepared, PreparedLinear, PreparedModule, PreparedNorm, is_intercepted
from ...h3.weights.formats import assemble, described_format
from .watching import stop_if_cancelled
from .weights import own_weight


@contextmanager
def prepare_hosted(layer: Any, like: Tensor) -> Iterator[Prepared]:
    """Readies a ComfyUI layer's weight on the device. Unlike in ComfyUI, several may be ready at once."""
    if not _can_prepare(layer):
        yield PreparedModule(layer)
        return
    weight, bias, *transfer = comfy.ops.cast_bias_weight(
        layer, like, offloadable=_is_dynamic(layer), compute_dtype=like.dtype, want_requant=True
    )
    try:
        # Dynamic VRAM brings a weight that it has not prefetched through a stream's buffer, unless it has
        # room to keep it. The next such weight would overwrite it there.
        stream, kept_on, _ = transfer[0] if transfer else (None, None, None)
        if stream is not None and kept_on is None:
            weight, bias = RawWeights(weight, bias).mapped(Tensor.clone)
        yield _prepared(layer, weight, bias)
    finally:
        if transfer:
            comfy.ops.uncast_bias_weight(layer, weight, bias, *transfer)


class RawWeights(NamedTuple):
    """A layer's weight and bias as ComfyUI stores them, before any cast or move."""

    weight: Any
    bias: Tensor | None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "RawWeights":
        weight = self.weight
        if isinstance(weight, QuantizedTensor):  # part by part: moved whole, its scales would wait for the card
            names, layout = weight.__tensor_flatten__()
            parts = {name: change(getattr(weight, name)) for name in names}
            weight = QuantizedTensor.__tensor_unflatten__(parts, layout, weight.shape, weight.stride())
        else:
            weight = change(weight)
        return RawWeights(weight, None if self.bias is None else change(self.bias))

    def prepared(self, layer: Any, like: Tensor) -> Prepared:
        weight, bias = self.mapped(lambda tensor: tensor.to(like.device))
        if weight.dtype != like.dtype:  # as the host does; `to` dequantises even where it has nothing to do
            weight = (weight.dequantize() if isinstance(weight, QuantizedTensor) else weight).to(like.dtype)
        return _prepared(layer, weight, None if bias is None else bias.to(like.dtype))


def is_offloaded(layer: Any, device: torch.device) -> bool:
    """Says whether a layer waits in RAM and needs only a copy to the device: no patch, and no dynamic VRAM."""
    is_plain = _can_prepare(layer) and not (layer.weight_function or layer.bias_function or _is_dynamic(layer))
    return is_plain and layer.weight.device.type != device.type


def has_kernels(device: torch.device) -> bool:
    """Says whether quantised kernels suit a device. A CPU is far faster in float32, and MPS has no int8."""
    return device.type not in ("cpu", "mps")


def format_of(layer: Any) -> WeightFormat | None:
    if (name := getattr(layer, "quant_format", None)) is None:
        return None
    if own := own_weight(layer.weight):
        return own.format
    if name not in ENCODINGS or not isinstance(layer.weight, QuantizedTensor):  # another loader's
        return WeightFormat(name)
    return described_format(name, vars(layer.weight._params))


def kernel_obstacle(layer: Any, device: torch.device, dtype: torch.dtype) -> Obstacle:
    """Says why a layer cannot use a quantised kernel, or None if it can. No GPU multiplies e5m2 by e5m2."""
    format = format_of(layer)
    if format is None or format.name == FP8_E5M2 or getattr(layer, "_full_precision_mm", False):
        return "ComfyUI does not multiply in this format here"
    own = own_weight(layer.weight)
    if own and own.pre_quant_scale is not None:
        return "no kernel scales its input first"
    if not has_kernels(device):
        return "it needs an NVIDIA or AMD card"
    if _kernel(format):
        return product_trial(multiplied_as(format), device, dtype)
    return "no kernel multiplies this format" if own else None


def gives_rows(layer: Any, like: Tensor) -> bool:
    """Says whether a prepared layer can compute some of its outputs at less cost than all of them."""
    if not _can_prepare(layer):
        return False
    return bool(kernel_obstacle(layer, like.device, like.dtype) or _kernel(format_of(layer)))


def needs_preparing(layer: Any, like: Tensor) -> bool:
    """Says whether a layer's own forward would reach an int8 product that this device lacks."""
    format = format_of(layer)
    is_integer = format is not None and format.encoding.is_integer
    return is_integer and not like.is_cpu and bool(kernel_obstacle(layer, like.device, like.dtype))


def _is_dynamic(layer: nn.Module) -> bool:
    """Says whether ComfyUI's dynamic VRAM manages a layer's weights."""
    return hasattr(layer, "_v")


def _kernel(format: WeightFormat | None) -> Kernel | None:
    return KERNELS.get(multiplied_as(format).name) if format else None


def _can_prepare(layer: nn.Module) -> bool:
    return (
        type(layer).__module__ == comfy.ops.__name__
        and not is_intercepted(layer)
        and getattr(layer, "pre_quant_scale", None) is None
    )


def _prepared(layer: Any, weight: Any, bias: Tensor | None) -> Prepared:
    if isinstance(layer, nn.RMSNorm):
        return _CancellableNorm(weight, cast(float, layer.eps))
    if not isinstance(weight, QuantizedTensor):
        return PreparedLinear(weight, bias)
    if kernel_obstacle(layer, weight.device, weight.dtype):
        return PreparedLinear(weight.dequantize(), bias)
    scale = getattr(layer, "input_scale", None)
    scale = None if scale is None else scale.to(weight.device)
    if (format := format_of(layer)) and (kernel := _kernel(format)):
        return prepare_quantised(_as_ours(format, weight, scale), bias, weight.dtype, kernel)
    if comfy.ops.QUANT_ALGOS[layer.quant_format].get("quantize_input", True):
        return PreparedModule(
            lambda x: F.linear(QuantizedTensor.from_float(x, layer.layout_type, scale=scale), weight, bias)
        )
    return PreparedModule(lambda x: F.linear(x, weight, bias))


def _as_ours(format: WeightFormat, weight: Any, input_scale: Tensor | None) -> Quantised:
    """Wraps ComfyUI's quantised weight as our `Quantised`, on the same storage.

    Slicing ComfyUI's own tensor would dequantise it.
    """
    ours = own_weight(weight) or assemble(format, weight.state_dict("weight"))
    if format.name != FP8:
        return ours
    # Where the file has no scale for the input, the host takes 1.
    return replace(ours, input_scale=torch.ones_like(ours.weight_scale) if input_scale is None else input_scale)


class _CancellableNorm(PreparedNorm):
    """A norm that first checks for a cancel. Every chunk of a block starts at a norm, so a cancel is quick."""

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        stop_if_cancelled()
        return super().__call__(x)
