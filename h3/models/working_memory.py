"""How much working memory the VAEs and training need on their device, weights aside."""

from functools import cache

import torch

from ..diffusion.geometry import CELL, GROUP_FRAMES, SAMPLES_PER_LATENT, STILL_FRAMES
from .audio_vae import AudioVaeConfig
from .dit import DiTConfig
from .empty import without_weights
from .tiling import TILE_CELLS, tile_starts
from .video_decoder import VideoDecoderConfig
from .video_encoder import VideoEncoder, VideoEncoderConfig
from .video_vae import TILES_AT_ONCE, WINDOW_LATENTS

_FLOAT = 4
_MARGIN = 1.1  # for the small tensors that the sums below leave out


def video_decode_bytes(config: VideoDecoderConfig, height: int, width: int, value_bytes: int) -> int:
    """Estimates video decoding's peak memory: a window of pixels, its overlap, and a batch of tiles."""
    tiles = len(tile_starts(height // CELL)) * len(tile_starts(width // CELL))
    tile = min(height, TILE_CELLS * CELL) * min(width, TILE_CELLS * CELL)
    tokens = min(tiles, TILES_AT_ONCE) * WINDOW_LATENTS * tile // CELL**2
    network = tokens * ((4 * config.mlp_width + config.width) * value_bytes + 2 * config.width * _FLOAT)
    window = GROUP_FRAMES + STILL_FRAMES
    pixels = (window + STILL_FRAMES + 1) * height * width + 2 * window * tile
    return round(_MARGIN * (network + 3 * _FLOAT * pixels))


def video_encode_bytes(config: VideoEncoderConfig, frames: int, dtype: torch.dtype = torch.float32) -> int:
    """Estimates the peak memory of encoding a video tile.

    That is six copies of the first level's features, one with two more frames. In float16 a copy of the weights
    comes on top. The padding kernel needs a quarter less in all.
    """
    copies = 6 * (1 if frames == 1 else GROUP_FRAMES) + 2
    features = copies * config.widths[0] * (TILE_CELLS * CELL) ** 2
    weights = 0 if dtype == torch.float32 else _encoder_weights(config)
    return round((_MARGIN * features + weights) * dtype.itemsize)


@cache
def _encoder_weights(config: VideoEncoderConfig) -> int:
    with without_weights():
        return sum(weight.numel() for weight in VideoEncoder(config).parameters())


def audio_bytes(config: AudioVaeConfig, latents: int) -> int:
    """Estimates the audio VAE's peak memory, in encoding: five copies of the first stage's features."""
    return round(_MARGIN * 5 * config.encoder_width * latents * SAMPLES_PER_LATENT * _FLOAT)


def replay_bytes(config: DiTConfig, rows: int, value_bytes: int) -> int:
    """Estimates the peak memory of a DiT forward and backward in training.

    That is every block's input, and all of one block's work and weights.
    """
    block = config.block
    inner = block.attention_width
    work = 6 * block.width + 8 * inner + 4 * block.mlp_width
    weights = block.matrix_weights + 3 * inner * block.width  # each group of heads copies its rows of QKV
    return (rows * (config.depth * block.width + work) + weights) * value_bytes
