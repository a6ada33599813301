"""Dequantises an nvfp4 weight in one pass on a card, through comfy-kitchen."""

import torch
from torch import Tensor

from . import kitchen
from .encodings import ENCODINGS, NVFP4, Tensors, tiled
from .kitchen import noise, trial

_ROW_MULTIPLE = 16  # other matrices would be handed to a fallback
_TRIAL_SHAPE = 144, 208  # neither side fills its tiles of scales


def has_kernel(codes: Tensor, dtype: torch.dtype) -> bool:
    if len(codes) % _ROW_MULTIPLE or kitchen.obstacle(codes.device, "dequantize_nvfp4"):
        return False
    return not _trial(codes.device, dtype)


def in_one_pass(tensors: Tensors, dtype: torch.dtype) -> Tensor:
    """Dequantises an nvfp4 weight to `dtype` with one kernel, giving what the format's `decode` does."""
    import comfy_kitchen

    block_scales = tensors["block_scale"].contiguous().view(torch.float8_e4m3fn)
    codes = tensors["weight"].contiguous()
    return comfy_kitchen.dequantize_nvfp4(codes, tensors["weight_scale"], block_scales, dtype)


@trial("dequantising of nvfp4 weights")
def _trial(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    (rows, columns), encoding = _TRIAL_SHAPE, ENCODINGS[NVFP4]
    scales = noise(rows, columns // encoding.group, seed=1).exp().to(torch.float8_e4m3fn)
    tensors = {
        "weight": (1000 * noise(rows, columns // 2)).int().to(torch.uint8),
        "block_scale": tiled(scales.view(torch.uint8)),
        "weight_scale": torch.tensor(0.01, dtype=torch.float32, device="cpu"),
    }
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    return in_one_pass(tensors, dtype), encoding.decode(tensors)
