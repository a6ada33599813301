"""comfy-kitchen's kernels, where it is installed and the device gains by them.

ComfyUI pins its version, so a fused kernel is used only after it has matched the plain arithmetic once.
"""

import logging
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from .functional import Rotation, swiglu
from .quantised import FP8, INT8, Format, Quantised
from .runtime import HeldNorm

Kernel = Callable[[Tensor, Quantised, Tensor | None], Tensor]

_FIRST_CAPABILITY = {INT8: (7, 5), FP8: (8, 9)}
_KITCHEN_CUDA = 13  # what its kernels are built for
_TRIAL_ROWS = 64
_TRIAL_TOLERANCE = 0.05  # of the result's length: above rounding, and far below any change of meaning


def find_kernel(weight: Quantised, device: torch.device) -> Kernel | None:
    name = weight.format.name
    if weight.format.full_precision or weight.pre_quant_scale is not None or name not in native_formats(device):
        return None
    # A scale taken from each input would make the result depend on how the rows are chunked.
    return None if name == FP8 and weight.input_scale is None else KERNELS[name]


@cache
def has_kitchen(device: torch.device) -> bool:
    """Not on a CPU, where its fallbacks gain nothing and integer products are many times slower."""
    is_recent_cuda = device.type == "cuda" and int((torch.version.cuda or "0").split(".")[0]) >= _KITCHEN_CUDA
    return is_recent_cuda and find_spec("comfy_kitchen") is not None


@cache
def native_formats(device: torch.device) -> frozenset[str]:
    if not has_kitchen(device):
        return frozenset()
    import comfy_kitchen

    if not hasattr(comfy_kitchen, "int8_linear"):
        return frozenset()
    capability = torch.cuda.get_device_capability(device)
    return frozenset(name for name, first in _FIRST_CAPABILITY.items() if capability >= first)


def int8_linear(x: Tensor, weight: Quantised, bias: Tensor | None, after_swiglu: bool = False) -> Tensor:
    import comfy_kitchen

    size = weight.format.rotation
    options = {"convrot": True, "convrot_groupsize": size} if size else {}
    activation = {"input_act": "swiglu"} if after_swiglu else {}
    return comfy_kitchen.int8_linear(
        x.contiguous(), weight.weight, weight.weight_scale, bias, x.dtype, **options, **activation
    )


def _fp8_linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout

    layout = TensorCoreFP8Layout.__name__
    sizes = TensorCoreFP8Layout.Params(scale=weight.weight_scale, orig_dtype=x.dtype, orig_shape=weight.shape)
    matrix = QuantizedTensor(weight.weight.view(torch.float8_e4m3fn), layout, sizes)
    rows = QuantizedTensor.from_float(x.reshape(-1, x.shape[-1]).contiguous(), layout, scale=weight.input_scale)
    return F.linear(rows, matrix, bias).unflatten(0, x.shape[:-1])


KERNELS: dict[str, Kernel] = {INT8: int8_linear, FP8: _fp8_linear}


def norm_and_rotate_(query: Tensor, key: Tensor, q_norm: HeldNorm, k_norm: HeldNorm, turn: Rotation) -> None:
    """Both are [rows, heads, head_dim], and are overwritten. The norms must share their `eps`."""
    import comfy_kitchen

    matrices = torch.stack([turn.cos, -turn.sin, turn.sin, turn.cos], dim=-1).unflatten(-1, (2, 2))
    gains = q_norm.weight.detach(), k_norm.weight.detach()
    comfy_kitchen.rms_rope_split_half_(
        query[None], key[None], matrices[None], *gains, epsilon=q_norm.eps, rot_dim=2 * turn.cos.shape[-1]
    )


@cache
def fuses_rotation(device: torch.device, dtype: torch.dtype, head_dim: int, angles: int) -> bool:
    def trial() -> tuple[Tensor, Tensor]:
        packed = _ripple(_TRIAL_ROWS, 3, 2, head_dim).to(device, dtype)
        query, key, _ = packed.unbind(1)
        q_norm, k_norm = (HeldNorm(gain, 1e-5) for gain in 2 + _ripple(2, head_dim).to(packed))
        turn = Rotation.at(3 * _ripple(_TRIAL_ROWS, angles), torch.ones(1), like=packed)
        plain = torch.stack([turn(q_norm(query)), turn(k_norm(key))], dim=1)
        norm_and_rotate_(query, key, q_norm, k_norm, turn)
        return packed[:, :2], plain

    return has_kitchen(device) and _passes("norm and rotation", trial)


@cache
def fuses_swiglu(device: torch.device, dtype: torch.dtype, format: Format) -> bool:
    """For a weight that already runs on a kernel."""

    def trial() -> tuple[Tensor, Tensor]:
        width = format.rotation or 256
        codes = (100 * _ripple(width, width)).to(device, torch.int8)
        weight = Quantised(format, codes, torch.full((width, 1), 0.01, device=device))
        x = 3 * _ripple(_TRIAL_ROWS, 2 * width).to(device, dtype)
        return int8_linear(x, weight, None, after_swiglu=True), int8_linear(swiglu(x), weight, None)

    return format.name == INT8 and _passes("SwiGLU", trial)


def _ripple(*shape: int) -> Tensor:
    """Irregular values in -1 to 1, which leave every random generator alone."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu").square().sin().view(shape)


@torch.no_grad()
def _passes(name: str, trial: Callable[[], tuple[Tensor, Tensor]]) -> bool:
    try:
        fused, plain = (result.float() for result in trial())
        if (fused - plain).norm() <= _TRIAL_TOLERANCE * plain.norm():
            return True
        reason = "it gave another result"
    except torch.cuda.OutOfMemoryError:
        raise  # says nothing about the kernel, so it must not be remembered
    except Exception as error:  # another version may lack the function, an argument, or code for this card
        reason = repr(error)
    logging.getLogger(__name__).warning("H3 Pack does without comfy-kitchen's fused %s: %s", name, reason)
    return False
