"""The released model's sizes, and its usual request."""

from dataclasses import replace

import torch

from comfyui_h3.h3.diffusion.geometry import AUDIO_CHANNELS, VIDEO_CHANNELS, Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.models.dit.block import BlockConfig
from comfyui_h3.h3.models.dit.network import DiTConfig, Text
from comfyui_h3.h3.models.functional import LatentStatistics
from comfyui_h3.h3.models.vae.audio import AudioVaeConfig
from comfyui_h3.h3.models.vae.video import VideoVaeConfig
from comfyui_h3.h3.models.vae.video_decoder import VideoDecoderConfig
from comfyui_h3.h3.models.vae.video_encoder import VideoEncoderConfig

CANVAS = Canvas(1344, 768)
CLIP = ClipShape(CANVAS, 124)
LONG_CLIP = ClipShape(CANVAS, 345)
CLIP_2K = ClipShape(Canvas(2560, 1440), 124)
SPECK = ClipShape(Canvas(64, 32), 5)  # for warming up
TEXT_ROWS = 512

DIT = DiTConfig(
    BlockConfig(width=5376, heads=56, head_dim=128, mlp_width=14336),
    depth=50,
    refiner_depth=2,
    text_dim=5120,
    time_input_dim=256,
    time_hidden_dim=5376,
    time_dim=2688,
)
PRUNED_DIT = replace(DIT, time_dim=8, time_table_rows=1025)
# The latent statistics change no size, so these are neutral.
VIDEO_VAE = VideoVaeConfig(
    VideoEncoderConfig(widths=(128, 256, 256, 512, 512, 1024), blocks_per_level=2),
    VideoDecoderConfig(width=2048, depth=36, mlp_width=8192),
    LatentStatistics((0.0,) * VIDEO_CHANNELS, (1.0,) * VIDEO_CHANNELS),
)
AUDIO_VAE = AudioVaeConfig(
    encoder_width=64,
    feature_width=2048,
    decoder_width=1024,
    statistics=LatentStatistics((0.0,) * AUDIO_CHANNELS, (1.0,) * AUDIO_CHANNELS),
)


def meta_inputs(shape: ClipShape = CLIP, text_rows: int = TEXT_ROWS) -> tuple[Latents, Text]:
    """Latents and the text encoder's bfloat16 states, not yet refined, on the meta device."""
    latents = Latents(*(torch.empty(size, device="meta") for size in (shape.video_latent, shape.audio_latent)))
    states = torch.empty(text_rows, DIT.text_dim, dtype=torch.bfloat16, device="meta")
    return latents, Text(states, torch.full((text_rows,), Tag.TEXT, device="cpu"))
