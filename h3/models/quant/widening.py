"""Widens weights of 3 to 6 bits to the int8 ones that they stand for.

comfy-kitchen's own product widens the weight at every call. Done once for all chunks, it leaves an ordinary
int8 layer, with all its fusions.
"""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from .. import kitchen
from ..kitchen import noise, trial
from .encodings import ENCODINGS, GROUPED, INT8, W4A4
from .quantised import Quantised, WeightFormat

# Not public API. The versions without both names have a kernel that knows only 4 bits.
_KERNEL, _SIX_BITS = "_dequant_int4_grouped_to_int8", "_w4a8_geometry"
_TRIAL_SHAPE = 128, 512


def multiplied_as(format: WeightFormat) -> WeightFormat:
    """Returns the format in which a weight reaches its kernel, which is int8 for most integer formats."""
    is_integer = format.name in ENCODINGS and format.encoding.is_integer  # another loader's may be unknown
    if is_integer and (format.name != W4A4 or format.int8_input):
        return WeightFormat(INT8, format.rotation, format.full_precision)
    return format


def widened(weight: Quantised) -> Quantised:
    codes = _in_one_pass(weight) if has_kernel(weight) else weight.integers()
    return Quantised(multiplied_as(weight.format), codes, weight.weight_scale)


def has_kernel(weight: Quantised) -> bool:
    device, format = weight.weight.device, weight.format
    if format.name not in GROUPED or kitchen.obstacle(device, "dequantize_w4a8_int8_weight", (7, 5)):
        return False
    assert weight.block_scale is not None
    variant = format, weight.block_scale.dtype, weight.codebook is not None
    return format.encoding.bits in _kernel_bits() and not _trial(*variant, device)


def _backend() -> ModuleType:
    return import_module(f"comfy_kitchen.backends.{kitchen.backend()}")


def _kernel_bits() -> tuple[int, ...]:
    """Returns the bit widths that the installed comfy-kitchen's widening kernel reads."""
    from comfy_kitchen.backends.eager import w4a8_int8

    if not (hasattr(_backend(), _KERNEL) and hasattr(_backend(), _SIX_BITS)):
        return ()
    return getattr(w4a8_int8, "_SUPPORTED_BITS", (4, 6))


def _in_one_pass(weight: Quantised) -> Tensor:
    scales = weight.block_scale
    assert scales is not None
    scales = scales if scales.is_floating_point() else scales.view(torch.float8_e4m3fn)
    group = weight.shape[1] // scales.shape[1]
    return getattr(_backend(), _KERNEL)(weight.weight, scales, weight.codebook, group)


def trial_weight(
    format: WeightFormat, shape: tuple[int, int], scale_dtype: torch.dtype, has_codebook: bool
) -> Quantised:
    """Makes a quantised weight of random codes and scales on the CPU, to try the widening kernel on."""
    rows, columns = shape
    encoding = format.encoding
    codes = (1000 * noise(rows, int(columns * encoding.bits) // 8)).int().to(torch.int8)
    scales = 1 + noise(rows, columns // (format.group or encoding.group), seed=1).abs()
    if not scale_dtype.is_floating_point:
        scales = scales.to(torch.float8_e4m3fn).view(torch.uint8)
    codebook = 10 * noise(2 ** int(encoding.bits), seed=2) if has_codebook else None
    return Quantised(format, codes, torch.ones((), device="cpu"), scales, codebook)


@trial("widening of 3- to 6-bit weights")
def _trial(
    format: WeightFormat, scale_dtype: torch.dtype, has_codebook: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    weight = trial_weight(format, _TRIAL_SHAPE, scale_dtype, has_codebook).to(device)
    return _in_one_pass(weight), weight.integers()
