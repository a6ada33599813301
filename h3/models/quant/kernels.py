"""Matrix products on quantised weights, through comfy-kitchen.

A weight of 3 to 6 bits is widened to the int8 one that it stands for. comfy-kitchen would do that at every
call. Done once for all chunks, it leaves an ordinary int8 layer, with all its fusions.
"""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kitchen
from ..functional import swiglu
from ..kitchen import TRIAL_ROWS, Obstacle, noise, trial
from .encodings import ENCODINGS, FP8, GROUPED, INT8, MXFP8, W4A4, tiled
from .quantised import Quantised, WeightFormat, rotated

# Not public API. The versions without both names have a kernel that knows only 4 bits.
_KERNEL, _SIX_BITS = "_dequant_int4_grouped_to_int8", "_w4a8_geometry"
_TRIAL_SHAPE = 128, 512

Kernel = Callable[[Tensor, Quantised, Tensor | None], Tensor]

_FIRST_CAPABILITY = {INT8: (7, 5), W4A4: (7, 5), FP8: (8, 9), MXFP8: (10, 0)}
_TRIAL_OUTPUTS = 384
_SLAB_ROWS = 2048
_ROTATING_GROUP, _MOST_COLUMNS = 256, 16_384  # what the rotating quantiser takes
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def multiplied_as(format: WeightFormat) -> WeightFormat:
    """Returns the number format in which a quantised weight is multiplied: int8 for most integer formats."""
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


def narrow_trial_weight(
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
    weight = narrow_trial_weight(format, _TRIAL_SHAPE, scale_dtype, has_codebook).to(device)
    return _in_one_pass(weight), weight.integers()


def find_kernel(weight: Quantised, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    """Returns the kernel for a quantised weight, or None. One `multiplied_as` int8 must be passed `widened`."""
    name = multiplied_as(weight.format).name
    # A scale taken from each input would make the result depend on how the rows are chunked.
    if weight.pre_quant_scale is not None or (name == FP8 and weight.input_scale is None):
        return None
    return None if product_obstacle(weight.format, device, dtype) else KERNELS[name]


def product_obstacle(format: WeightFormat, device: torch.device, dtype: torch.dtype) -> Obstacle:
    format = multiplied_as(format)
    if format.full_precision or format.name not in KERNELS:
        return f"no kernel multiplies this file's {format} weights as they are"
    if format.name in (FP8, MXFP8) and (obstacle := kitchen.nvidia_obstacle()):
        return obstacle
    function = "convrot_w4a4_linear" if format.name == W4A4 else "int8_linear"
    native = kitchen.obstacle(device, function, _FIRST_CAPABILITY[format.name])
    return native or product_trial(format, device, dtype)


def int8_linear(x: Tensor, weight: Quantised, bias: Tensor | None, **fusions: Any) -> Tensor:
    import comfy_kitchen

    size = weight.format.rotation
    options = {"convrot": True, "convrot_groupsize": size} if size else {}
    return comfy_kitchen.int8_linear(
        x.contiguous(), weight.weight, weight.weight_scale, bias, x.dtype, **options, **fusions
    )


def _fp8_linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout

    layout = TensorCoreFP8Layout.__name__
    sizes = TensorCoreFP8Layout.Params(scale=weight.weight_scale, orig_dtype=x.dtype, orig_shape=weight.shape)
    matrix = QuantizedTensor(weight.weight.view(torch.float8_e4m3fn), layout, sizes)
    rows = QuantizedTensor.from_float(x.reshape(-1, x.shape[-1]).contiguous(), layout, scale=weight.input_scale)
    return F.linear(rows, matrix, bias).unflatten(0, x.shape[:-1])


def _mxfp8_linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    import comfy_kitchen

    assert weight.block_scale is not None
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    codes, scales = comfy_kitchen.quantize_mxfp8(rows, pad_32x=len(rows) % 32 > 0)
    matrix, block_scales = weight.weight.view(codes.dtype), weight.block_scale.view(scales.dtype)
    product = comfy_kitchen.scaled_mm_mxfp8(codes, matrix, scales, block_scales, bias, x.dtype)
    return product[: len(rows)].unflatten(0, x.shape[:-1])


def _int4_linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    from comfy_kitchen.tensor.convrot_w4a4 import convrot_w4a4_linear

    return convrot_w4a4_linear(x, weight.weight, weight.weight_scale.flatten(), bias, weight.format.rotation)


KERNELS: dict[str, Kernel] = {INT8: int8_linear, W4A4: _int4_linear, FP8: _fp8_linear, MXFP8: _mxfp8_linear}


class Codes(NamedTuple):
    """Activations quantised to int8 for a matrix product: rotated, and with a scale for each row."""

    values: Tensor
    scales: Tensor


def to_codes(x: Tensor, **fusions: str) -> Codes:
    """Quantises rows as `int8_linear` does. This and `codes_linear` are not public API, so need a trial."""
    from comfy_kitchen.backends import cuda

    return Codes(*cuda.quantize_int8_rowwise_convrot64(x.contiguous(), _ROTATING_GROUP, **fusions))


def codes_linear(codes: Codes, weight: Quantised, dtype: torch.dtype) -> Tensor:
    """Multiplies rows that are already quantised by an int8 weight: the second half of `int8_linear`."""
    import comfy_kitchen

    result = codes.values.new_empty(len(codes.values), weight.shape[0], dtype=dtype)
    if not _multiply_into(result, codes, weight):  # it may decline a shape that its trial did not have
        for start in range(0, len(result), _SLAB_ROWS):
            rows = slice(start, start + _SLAB_ROWS)
            sums = comfy_kitchen.mm_int8(codes.values[rows], weight.weight.T)
            result[rows] = sums * (codes.scales[rows] * weight.weight_scale.reshape(-1))
    return result


def _multiply_into(result: Tensor, codes: Codes, weight: Quantised) -> bool:
    from comfy_kitchen.backends import cuda

    scales = weight.weight_scale.reshape(-1).expand(weight.shape[0]).contiguous()
    operands = codes.values, weight.weight.contiguous(), codes.scales, scales, result.new_empty(0), result
    return cuda._C.cutlass_int8_dequant(
        *map(cuda._wrap_for_dlpack, operands), _DTYPE_CODES[result.dtype], _stream_handle(result.device)
    )


def codes_obstacle(weight: Quantised, device: torch.device, dtype: torch.dtype, **fusions: str) -> Obstacle:
    """Says why an input cannot be quantised once for several products, or None. `fusions` may name SwiGLU."""
    if weight.format.rotation != _ROTATING_GROUP or weight.shape[1] > _MOST_COLUMNS:
        return f"it needs weights rotated in groups of {_ROTATING_GROUP}"
    native = kitchen.nvidia_obstacle() or kitchen.obstacle(device, "int8_linear", (8, 0))
    return native or _codes_trial(weight.shape[1], device, dtype, **fusions)


def fuses(part: str, format: WeightFormat, device: torch.device, dtype: torch.dtype) -> bool:
    """Says whether the int8 kernel can fuse the "swiglu" or "rms_norm" before it, or the "residual" after."""
    import comfy_kitchen

    argument = {"swiglu": "input_act", "rms_norm": "input_act_weight", "residual": "residual"}[part]
    return argument in _arguments(comfy_kitchen.int8_linear) and not _fusion_trial(part, format, device, dtype)


def trial_weight(format: WeightFormat, device: torch.device, columns: int | None = None) -> Quantised:
    values = noise(_TRIAL_OUTPUTS, columns or 2 * (format.rotation or _ROTATING_GROUP), seed=1)
    if format.name in (FP8, MXFP8):
        codes = (values * 50).to(torch.float8_e4m3fn).view(torch.uint8)
        if format.name == MXFP8:
            exponents = (117 + values[:, :: format.encoding.group]).to(torch.uint8)
            return Quantised(format, codes, torch.tensor(1.0), tiled(exponents)).to(device)
        return Quantised(format, codes, torch.tensor(1e-3), input_scale=torch.tensor(0.02)).to(device)
    codes = (127 * values / values.abs().amax(1, keepdim=True)).round().to(torch.int8)
    if format.name == W4A4:
        codes = codes[:, ::2].contiguous()  # any byte is two codes
    return Quantised(format, codes, 1e-3 * (noise(_TRIAL_OUTPUTS, 1) / 2).exp()).to(device)


@trial("quantised product")
def product_trial(format: WeightFormat, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    weight = trial_weight(format, device)
    x = noise(TRIAL_ROWS, weight.shape[1])
    if format.name == W4A4:  # rows that four bits hold exactly, since their rounding would hide a fault
        x = rotated((4 * x).round().clamp(-7, 7), format)
    x, bias = x.to(device, dtype), noise(weight.shape[0]).to(device, dtype)
    plain = F.linear(x.float(), weight.dequantise(torch.float32), bias.float())
    return KERNELS[format.name](x, weight, bias), plain


@trial("fused int8 product")
def _fusion_trial(
    part: str, format: WeightFormat, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    weight = trial_weight(format, device)
    outputs, columns = weight.shape

    def given(*shape: int) -> Tensor:
        return noise(*shape, seed=len(shape)).to(device, dtype)

    def plain(x: Tensor) -> Tensor:
        return F.linear(x.float(), weight.dequantise(torch.float32), bias.float())

    x, bias = 3 * given(TRIAL_ROWS, 2 * columns if part == "swiglu" else columns), given(outputs)
    if part == "swiglu":
        return int8_linear(x, weight, bias, input_act=part), plain(swiglu(x))
    if part == "rms_norm":
        gain = given(columns)
        fused = int8_linear(x, weight, bias, input_act=part, input_act_weight=gain, input_act_eps=1e-5)
        return fused, plain(F.rms_norm(x, [columns], gain, 1e-5))
    stream, gate = given(TRIAL_ROWS, outputs), given(outputs).flip(0)
    return int8_linear(x, weight, bias, residual=stream, residual_scale=gate), stream + gate * plain(x)


@trial("product of rows that were quantised before")
def _codes_trial(
    columns: int, device: torch.device, dtype: torch.dtype, **fusions: str
) -> tuple[Tensor, Tensor]:
    weight = trial_weight(WeightFormat(INT8, _ROTATING_GROUP), device, columns)
    x = (noise(TRIAL_ROWS, 2 * columns if fusions else columns) * noise(TRIAL_ROWS, 1).exp()).to(device, dtype)
    result = x.new_zeros(TRIAL_ROWS, weight.shape[0])
    _multiply_into(result, to_codes(x, **fusions), weight)
    rows = swiglu(x.float()) if fusions else x.float()
    return result, F.linear(rows, weight.dequantise(torch.float32))


@cache
def _arguments(function: Callable[..., Tensor]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _stream_handle(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream
