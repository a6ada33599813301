"""Runs the video encoder in float16 on a card, and falls back to float32 where that overflows."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ..base.progress import Note
from .kitchen import noise, trial
from .video_padding import fuses_padding


class _Overflow(ArithmeticError):
    pass


def encoding_dtype(device: torch.device, frames: int) -> torch.dtype:
    """Chooses the video encoder's dtype: float16 on a card, but float32 for a picture, which costs little."""
    if device.type != "cuda" or frames == 1 or _trial(device):
        return torch.float32
    return torch.float16


def encode_in_range(encode: Callable[[torch.dtype], Tensor], dtype: torch.dtype, note: Note) -> Tensor:
    """Calls `encode` with `dtype`, and after an overflow with float32, for which it must find more room."""
    try:
        return encode(dtype)
    except _Overflow:
        note("The video VAE overflowed in float16, so this video is encoded in float32, which is slower.")
    return encode(torch.float32)  # outside the handler, whose traceback holds the float16 weights


def in_float16(encoder: nn.Module, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function that runs the encoder on float16 copies of its weights, for `encode_in_range`."""
    weights = {name: _as_float16(weight, device) for name, weight in encoder.named_parameters()}

    def encode(pixels: Tensor) -> Tensor:
        features: Tensor = functional_call(encoder, weights, _as_float16(pixels, device))
        # An infinity spoils its frame's next norm, and so reaches the end.
        if features.isfinite().logical_not().any():
            raise _Overflow("The video VAE overflowed in float16.")
        return features.float()

    return encode


def _as_float16(tensor: Tensor, device: torch.device) -> Tensor:
    is_channels_last = tensor.ndim == 5 and fuses_padding(device)
    order = torch.channels_last_3d if is_channels_last else torch.contiguous_format
    return tensor.to(device, torch.float16, memory_format=order)


@trial("float16 convolution", is_pytorchs=True)
def _trial(device: torch.device) -> tuple[Tensor, Tensor]:
    operands = noise(1, 64, 5, 18, 18), noise(64, 64, 3, 3, 3, seed=1) / 40, noise(64, seed=2)
    x, weight, bias = (_as_float16(operand, device) for operand in operands)
    plain = F.conv3d(x.float().contiguous(), weight.float().contiguous(), bias.float())
    return F.conv3d(x, weight, bias), plain
