"""How many floating-point operations the networks do, calculated from their sizes.

Only matrix products, convolutions and attention count, at two operations for each multiply-add.
"""

import math

import torch

from ..diffusion.geometry import (
    CELL,
    GROUP_FRAMES,
    SAMPLES_PER_LATENT,
    STILL_FRAMES,
    VIDEO_CHANNELS,
    VIDEO_ROW,
    Canvas,
)
from .dit.network import DiTConfig
from .upscaler import UpscalerConfig
from .vae import audio
from .vae.video import TILE_CELLS, tile_starts
from .vae.video_decoder import FRAMES_PER_CELL, WINDOW, VideoDecoderConfig
from .vae.video_encoder import SPACE_STRIDES, TIME_STRIDES, VideoEncoderConfig

_CUBE = 27  # the taps of a 3×3×3 convolution


def attention_flops(queries: int, keys: int, width: int) -> int:
    return 4 * queries * keys * width


def dit_flops(config: DiTConfig, rows: int) -> tuple[int, int]:
    """Returns one DiT forward's FLOPs in its linear layers, and in exact attention."""
    block = config.block
    weights = config.depth * block.matrix_weights + (1 + config.step_heads) * VIDEO_ROW * block.width
    return 2 * rows * weights, config.depth * attention_flops(rows, rows, block.attention_width)


def refiner_flops(config: DiTConfig, text_rows: int) -> int:
    """Returns the FLOPs of the DiT's text refiner, which runs once for all the steps."""
    block = config.block
    each = 2 * text_rows * block.matrix_weights + attention_flops(text_rows, text_rows, block.attention_width)
    return 2 * text_rows * config.text_dim * block.width + config.refiner_depth * each


def video_decode_flops(config: VideoDecoderConfig, latents: int, canvas: Canvas) -> int:
    """Returns the FLOPs of decoding so many video latents at once: a window, or Sol-H3-VAE's whole clip."""
    tiles, cells = _tiles(canvas.height, canvas.width)
    rows = keys = latents * cells + config.registers + 1
    if config.is_sol:  # which has no tiles, and attends within boxes
        tiles, rows = 1, latents * canvas.height * canvas.width // CELL**2
        keys = min(rows, math.prod(WINDOW))
    block = 2 * rows * config.width * (4 * config.width + 3 * config.mlp_width)
    block += attention_flops(rows, keys, config.width)
    pixels = 3 * CELL**2 * (1 if config.is_image else FRAMES_PER_CELL)
    return tiles * (config.depth * block + 2 * rows * config.width * (VIDEO_CHANNELS + pixels))


def video_encode_flops(
    config: VideoEncoderConfig, frames: int, height: int, width: int, dtype: torch.dtype
) -> int:
    """Returns the FLOPs of encoding a picture or a video, which goes a tile and a group of frames at a time."""
    tiles, cells = _tiles(height, width)
    last = GROUP_FRAMES
    if frames == 1:
        last = 1
    elif dtype == torch.float16:
        last = STILL_FRAMES
    per_pixel = (frames - 1) // GROUP_FRAMES * _group_flops(config, GROUP_FRAMES) + _group_flops(config, last)
    return round(tiles * cells * CELL**2 * per_pixel)


def _group_flops(config: VideoEncoderConfig, frames: int) -> float:
    """Returns the encoder's FLOPs on a group of frames, for each pixel of one frame."""
    before, area = config.widths[0], 1.0
    products: float = frames * _CUBE * 3 * before
    for level, width in enumerate(config.widths):
        for block in range(config.blocks_per_level):
            if (level, block) not in config.pruned:
                products += frames * area * _CUBE * width * (before + width)
            if before != width:
                products += frames * area * before * width
            before = width
        if SPACE_STRIDES[level] > 1:
            frames, area = math.ceil(frames / TIME_STRIDES[level]), area / SPACE_STRIDES[level] ** 2
            products += frames * area * _CUBE * width**2
    return 2 * (products + frames * area * _CUBE * before * 2 * VIDEO_CHANNELS)


def _tiles(height: int, width: int) -> tuple[int, int]:
    """Returns how many tiles the video VAE cuts a picture into, and how many latent cells each has."""
    sides = height // CELL, width // CELL
    count = math.prod(len(tile_starts(side)) for side in sides)
    return count, math.prod(min(side, TILE_CELLS) for side in sides)


def audio_encode_flops(config: audio.AudioVaeConfig, latents: int) -> int:
    """Returns the FLOPs of encoding both channels of a sound."""
    length, width = latents * SAMPLES_PER_LATENT, config.encoder_width
    products = length * 7 * width
    for stride in audio.STRIDES:  # three residual units of 7 + 1 taps, and the strided convolution
        products += length * width**2 * (3 * 8 + 4)
        length, width = length // stride, 2 * width
    products += latents * 3 * config.feature_width * (width + config.feature_width)
    return 2 * (2 * products + attention_flops(latents, latents, config.feature_width))


def audio_decode_flops(config: audio.AudioVaeConfig, latents: int) -> int:
    """Returns the FLOPs of decoding both channels of a sound."""
    length, width = latents, config.decoder_width
    products = length * 7 * config.feature_width * width
    convolutions = 2 * len(audio.DILATIONS)  # in each residual block, and each has two filters before it
    for rate, kernel in zip(audio.RATES, audio.UPSAMPLE_KERNELS, strict=True):
        products += length * kernel * width * (width // 2)
        length, width = length * rate, width // 2
        for taps in audio.RESIDUAL_KERNELS:
            products += length * convolutions * width * (taps * width + 2 * audio.FILTER_TAPS)
    return 2 * 2 * products


def upscale_flops(config: UpscalerConfig, latents: int, source: Canvas, target: Canvas) -> int:
    """Returns the FLOPs of enlarging so many video latents with the latent upscaler."""
    products = 0
    for canvas, blocks in (source, config.in_blocks), (target, config.out_blocks):
        per_cell = _CUBE * config.width * (VIDEO_CHANNELS + 2 * blocks * config.width)
        if config.temporal_kernel:
            per_cell += math.ceil(blocks / 2) * config.width * (config.temporal_kernel + config.width)
        products += latents * canvas.height * canvas.width // CELL**2 * per_cell
    return 2 * products
