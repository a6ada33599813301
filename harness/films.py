"""Latents and films of noise, for tests that need no sampling."""

import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.media.film import Film, Segment


def noise(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def random_latents(width=64, height=32, frames=22, seed=0):
    shape = ClipShape(Canvas(width, height), frames)
    return Latents(noise(*shape.video_latent, seed=seed), noise(*shape.audio_latent, seed=seed + 1000))


def random_film(width=64, height=32, frames=22, seed=0):
    return Film((Segment(random_latents(width, height, frames, seed)),))
