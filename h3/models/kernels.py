"""comfy-kitchen's matrix products on quantised weights, where it is installed and the device gains by them."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from .quantised import FP8, INT8, Quantised

Kernel = Callable[[Tensor, Quantised, Tensor | None], Tensor]

_FIRST_CAPABILITY = {INT8: (7, 5), FP8: (8, 9)}
_KITCHEN_CUDA = 13  # what its kernels are built for


def find_kernel(weight: Quantised, device: torch.device) -> Kernel | None:
    name = weight.format.name
    if weight.format.full_precision or weight.pre_quant_scale is not None or name not in native_formats(device):
        return None
    if name == INT8:
        return _int8_linear
    # A scale taken from each input would make the result depend on how the rows are chunked.
    return None if weight.input_scale is None else _fp8_linear


@cache
def native_formats(device: torch.device) -> frozenset[str]:
    """None on a CPU, whose integer products are many times slower than float32."""
    is_recent_cuda = device.type == "cuda" and int((torch.version.cuda or "0").split(".")[0]) >= _KITCHEN_CUDA
    if not is_recent_cuda or find_spec("comfy_kitchen") is None:
        return frozenset()
    import comfy_kitchen

    if not hasattr(comfy_kitchen, "int8_linear"):
        return frozenset()
    capability = torch.cuda.get_device_capability(device)
    return frozenset(name for name, first in _FIRST_CAPABILITY.items() if capability >= first)


def _int8_linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    from comfy_kitchen import int8_linear

    size = weight.format.rotation
    rotation = {"convrot": True, "convrot_groupsize": size} if size else {}
    return int8_linear(x.contiguous(), weight.weight, weight.weight_scale, bias, x.dtype, **rotation)


def _fp8_linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout

    layout = TensorCoreFP8Layout.__name__
    sizes = TensorCoreFP8Layout.Params(scale=weight.weight_scale, orig_dtype=x.dtype, orig_shape=weight.shape)
    matrix = QuantizedTensor(weight.weight.view(torch.float8_e4m3fn), layout, sizes)
    rows = QuantizedTensor.from_float(x.reshape(-1, x.shape[-1]).contiguous(), layout, scale=weight.input_scale)
    return F.linear(rows, matrix, bias).unflatten(0, x.shape[:-1])
