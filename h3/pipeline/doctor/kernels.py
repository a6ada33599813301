"""The doctor's check of comfy-kitchen: it runs the trial of every kernel that a render can use."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from ...diffusion.packing import Tiles
from ...models import fusing, kitchen
from ...models.attention.approximate import int8_obstacle, sparse_obstacle
from ...models.attention.vsa import vsa_obstacle
from ...models.kitchen import Obstacle
from ...models.quant import kernels, quantised
from ...models.quant.encodings import INT8, W4A8
from ...models.quant.quantised import WeightFormat
from ...models.vae import video_encoder
from ...weights.lora.applying import merge_obstacle
from ...weights.parts import DiTPart
from .hardware import H3
from .packages import pip
from .privacy import impersonal
from .report import Finding

_ROTATION = 256
ROTATED_INT8 = WeightFormat(INT8, _ROTATION)  # the released files' format
_FUSIONS = "swiglu", "rms_norm", "residual"


def try_kernels(device: torch.device, dtype: torch.dtype, dits: Iterable[DiTPart] = ()) -> dict[str, Obstacle]:
    """Runs each kernel's trial, and gives for each the reason why it is off, or None if it passed.

    Products in another format than int8 are tried only for those of the `dits` that have it.
    """
    head_dim, angles = H3.block.head_dim, 3 * H3.rope_frequencies
    product = partial(kernels.product_obstacle, device=device, dtype=dtype)
    native = partial(kitchen.obstacle, device)
    int8 = product(ROTATED_INT8)
    return {
        "int8_linear": int8,
        "int8_fusions": int8 or _fusions(device, dtype),
        "int8_shared_input": int8 or _shared_input(device, dtype),
        "lora_merging": int8 or merge_obstacle(device),
        **{f"{format}_linear": product(format) for format in _other_products(dits)},
        "w4a8_widening": native("dequantize_w4a8_int8_weight", (7, 5)) or _widening(device),
        "nvfp4_dequantising": native("dequantize_nvfp4") or _nvfp4(device, dtype),
        "norm_modulation": native("rms_adaln")
        or _unless(fusing.fuses_modulation(device, dtype), "fused norm and modulation"),
        "norm_rotation": native("rms_rope_split_half_", dtype=dtype)
        or _unless(fusing.fuses_rotation(device, dtype, head_dim, angles), "fused norm and rotation"),
        "int8_attention": int8_obstacle(device, dtype, head_dim),
        "sparse_attention": native("sol_attn") or sparse_obstacle(device, dtype, head_dim, rows=0),
        "vsa": native("sol_attn") or vsa_obstacle(device, dtype, head_dim, Tiles.cut([1], (1, 1, 1))),
        "vae_padding": kitchen.nvidia_obstacle()
        or native("group_norm_silu_pad3d")
        or _unless(video_encoder.fuses_padding(device), "fused norm and padding"),
        "vae_float16": _float16(device),
    }


def check_kernels(obstacles: dict[str, Obstacle]) -> Iterator[Finding]:
    """Reports on the kernels' trials. Kernels that are off for one reason share a finding."""
    install, uninstall = pip("install", "-U", "comfy-kitchen"), pip("uninstall", "-y", "comfy-kitchen")
    version = kitchen.version()
    if version is None:
        text = "comfy-kitchen is not installed, so the fast kernels are off."
        yield Finding("kitchen", "problem", text, "Install it:", (install,))
    else:
        passed = list(obstacles.values()).count(None)
        text = (
            f"With comfy-kitchen {version}, {passed} of {len(obstacles)} kernels run here and pass their trial."
        )
        yield Finding("kitchen", "ok", text)

    for obstacle in dict.fromkeys(filter(None, obstacles.values())):
        names = ", ".join(name for name in obstacles if obstacles[name] == obstacle)
        reason = impersonal(obstacle)
        text = f"These kernels are off: {names}. The reason: {reason}."
        if obstacle in kitchen.failed_trials():
            remedy = (
                "Renders do without them, and are right but slower. Update the card's driver and ComfyUI, "
                "and send us this report if that does not help."
            )
            yield Finding("kernels", "problem", text, remedy)
        elif version is None:
            continue  # which is reported
        elif obstacle == kitchen.unloaded():
            remedy = "Update the card's driver, and install comfy-kitchen again:"
            yield Finding("kernels", "problem", text, remedy, (uninstall, install))
        elif obstacle == kitchen.outdated():
            text = f"comfy-kitchen {version} is too old for these kernels: {names}."
            yield Finding("kernels", "warning", text, "Update ComfyUI, or comfy-kitchen alone:", (install,))
        else:  # this device cannot have them, or PyTorch's finding has the remedy
            yield Finding("kernels", "ok", text)


def _other_products(dits: Iterable[DiTPart]) -> Iterator[WeightFormat]:
    for dit in dits:
        format = dit.weights.format("blocks.0.mlp.fc1.weight")
        if format is not None and kernels.multiplied_as(format).name != INT8:
            yield format


def _unless(is_used: bool, trial: str) -> Obstacle:
    """Gives the obstacle of a kernel that this device can run, for code that tells only whether it is used."""
    return None if is_used else kitchen.failure_of(trial) or kitchen.outdated()


def _fusions(device: torch.device, dtype: torch.dtype) -> Obstacle:
    fused = [kernels.fuses(part, ROTATED_INT8, device, dtype) for part in _FUSIONS]
    return _unless(all(fused), "fused int8 product")


def _shared_input(device: torch.device, dtype: torch.dtype) -> Obstacle:
    weight = kernels.trial_weight(ROTATED_INT8, torch.device("cpu"), H3.block.width)
    return kernels.codes_obstacle(weight, device, dtype)


def _widening(device: torch.device) -> Obstacle:
    weight = kernels.narrow_trial_weight(WeightFormat(W4A8, _ROTATION), (16, _ROTATION), torch.uint8, True)
    return _unless(kernels.has_kernel(weight.to(device)), "widening of 3- to 6-bit weights")


def _nvfp4(device: torch.device, dtype: torch.dtype) -> Obstacle:
    codes = torch.empty(16, 16, dtype=torch.uint8, device=device)
    return _unless(quantised.has_kernel(codes, dtype), "dequantising of nvfp4 weights")


def _float16(device: torch.device) -> Obstacle:
    if device.type != "cuda":
        return "it needs an NVIDIA or AMD card"
    return _unless(video_encoder.encoding_dtype(device, frames=2) == torch.float16, "float16 convolution")
