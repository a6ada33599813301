"""Counts the bytes that the video encoder moves on the simulated card, as `traffic` does for a block."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comfyui_h3.h3.diffusion.geometry import GROUP_FRAMES, STILL_FRAMES, ClipShape
from comfyui_h3.h3.models.vae.video import VideoVae, VideoVaeConfig
from comfyui_h3.h3.models.vae.video_encoder import encoding_dtype

from . import production
from .contenders import random_tensors
from .kernel_contracts import OTHER, PRODUCTS
from .simulated_cuda import CUDA, Card, simulated_card
from .stock_encoder import stock_encoder
from .traffic import Count


def random_encoder(config: VideoVaeConfig, device: torch.device) -> VideoVae:
    """Builds a VAE with random weights and no decoder."""
    with torch.device("meta"):
        vae = VideoVae(config)
    del vae.decoder
    vae.load_state_dict(random_tensors(vae.state_dict(), device), assign=True)
    return vae.requires_grad_(False).eval()


def for_all_groups(cost: Callable[[int], float], frames: int) -> float:
    """Scales the `cost` of encoding 5 frames, and of one group more, to so many."""
    last, with_one = cost(STILL_FRAMES), cost(GROUP_FRAMES + STILL_FRAMES)
    return last + frames // GROUP_FRAMES * (with_one - last)


def vae_counts(shape: ClipShape = production.CLIP) -> list[Count]:
    with simulated_card() as card:
        vae = random_encoder(production.VIDEO_VAE, CUDA)
        encoders = (
            partial(vae.posterior, device=CUDA, dtype=encoding_dtype(CUDA, shape.frames)),
            stock_encoder(vae, CUDA),
            partial(vae.posterior, device=CUDA),
        )
        ours, stock, exact = (
            for_all_groups(partial(_terabytes, card, encode, shape), shape.frames) for encode in encoders
        )
    return [
        Count(f"Video encoder, TB for {shape.frames} frames", ours, stock, stock),
        Count("The same in float32", exact),
    ]


def _terabytes(card: Card, encode: Callable[[Tensor], object], shape: ClipShape, frames: int) -> float:
    tally = card.count()
    encode(torch.zeros(frames, shape.canvas.height, shape.canvas.width, 3, dtype=torch.uint8))
    return (tally.moved[PRODUCTS] + tally.moved[OTHER]) / 1e12
