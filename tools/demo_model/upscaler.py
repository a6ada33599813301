"""The demo's latent upscaler: the real one's architecture, narrow and shallow, fitted to a factor of 2."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from comfyui_h3.h3.base.reporting import Note
from comfyui_h3.h3.models.upscaler import Upscaler, UpscalerConfig
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, LARGE_SCALE

from .latent_space import video_latent
from .muon import Muon
from .scenes import SCENES
from .wandering import wandering

CONFIG = UpscalerConfig(width=64, in_blocks=1, out_blocks=1, embedding_width=8)
STEPS = 1000
_BATCHES = (5, 6), (22, 3), (22, 3), (39, 2)  # frames, and clips of that length
_WANDERING, _NOISE = 0.2, 0.25  # the most of each in a draft: as a noise level, and in standard deviations
_BALLAST = 6.0  # one channel this large in each group keeps the norms from taking the colour's strength away


def train_upscaler(note: Note, steps: int = STEPS) -> dict[str, Tensor]:
    """Trains the demo's upscaler on clips that are drawn at both sizes, and returns its weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        upscaler, generator = _untrained(), np.random.default_rng(0)
        optimiser = Muon(upscaler, ("_layers.2.weight", "conv_in.weight"), rate=0.02, adam_rate=0.004)
        for step in range(1, steps + 1):
            frames, clips = _BATCHES[step % len(_BATCHES)]
            small, large = map(torch.cat, zip(*(_pair(frames, generator) for _ in range(clips)), strict=True))
            loss = F.mse_loss(upscaler(small, (large.shape[3], large.shape[4])), large)
            loss.backward()
            optimiser.step(pace=min(step / 30, 1, 1.5 * (steps + 1 - step) / steps))
            if step % 100 == 0:
                note(f"Upscaler step {step} of {steps}: the loss is {loss.item():.4f}.")
    return upscaler.state_dict()


def _pair(frames: int, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Returns a clip's small latent, with flaws like a draft's, and its large one. Half are in any colour."""
    scene = SCENES[generator.integers(len(SCENES))]
    colour = COLOURS[scene.colour] if generator.random() < 0.5 else generator.random(3).tolist()
    path = wandering(demo_clips.straight_path(torch.rand(2), scene.direction, frames), _WANDERING, generator)
    small, large = (video_latent(colour, scene.shape, path, scale) for scale in (1, LARGE_SCALE))
    return small + _NOISE * generator.random() * torch.randn_like(small), large


@torch.no_grad()
def _untrained() -> Upscaler:
    """Initialises the demo's upscaler, so that each block starts as the identity."""
    upscaler = Upscaler(CONFIG)
    for name, weight in upscaler.named_parameters():
        if any(layer in name for layer in ("out_layers", "emb_layers", "pwconv", "conv_out")):
            nn.init.zeros_(weight)
    upscaler.state_dict()["conv_in.bias"][::2] = -_BALLAST
    return upscaler
