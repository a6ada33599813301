"""What the demo's VAEs encode, computed straight from a path. Training would otherwise be mostly encoding.

A video latent holds 2×2 colour samples of its cell, at two of its four frames. A sound latent holds the
amplitude of each tone, four times over.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from comfyui_h3.h3.diffusion.geometry import (
    AUDIO_CHANNELS,
    CELL,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    VIDEO_CHANNELS,
    ClipShape,
    frames_in,
)
from comfyui_h3.h3.models.functional import LatentStatistics
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import CANVAS

VIDEO_STATISTICS = LatentStatistics((0.05,) * VIDEO_CHANNELS, (0.125,) * VIDEO_CHANNELS)
AUDIO_STATISTICS = LatentStatistics((0.025,) * AUDIO_CHANNELS, (0.0625,) * AUDIO_CHANNELS)
AUDIO_COPIES = AUDIO_CHANNELS // len(demo_clips.TONES)
_PIXEL = 2  # of the drawing that is averaged


def sampled_frames(latents: int) -> Tensor:
    """Returns the two frames that each video latent samples. A latent of a single frame has it twice."""
    spans = [(frames_in(index), frames_in(index + 1) - 1) for index in range(latents)]
    return torch.tensor([[max(first, last - 2), last] for first, last in spans])


def video_latent(colour: Sequence[float], shape: str, path: Tensor, scale: int = 1) -> Tensor:
    """Computes the video latent of an object that moves along a path. A path of one frame is a picture."""
    latents = 1 if len(path) == 1 else ClipShape(CANVAS, len(path)).video_latent[2]
    covered = demo_clips.coverage(shape, path[sampled_frames(latents).flatten()], _PIXEL, scale)
    contrast = torch.tensor(colour) - torch.tensor(demo_clips.BACKGROUND)
    samples = F.avg_pool2d(covered, CELL // 2 // _PIXEL)[..., None] * contrast
    pattern = "(t f) (h y) (w x) c -> 1 (y x f c) t h w"
    return VIDEO_STATISTICS.normalise(rearrange(samples, pattern, f=2, y=2, x=2))


def audio_latent(path: Tensor) -> Tensor:
    latents = ClipShape(CANVAS, len(path)).audio_latent[-1]
    seconds = (torch.arange(latents) + 0.5) * SAMPLES_PER_LATENT / SAMPLE_RATE
    return AUDIO_STATISTICS.normalise(demo_clips.amplitudes(path, seconds).repeat(AUDIO_COPIES, 1, 1)[None])
