"""The VAEs' sizes, read from the shapes of their weights and checked against all of them."""

import math
from itertools import product
from typing import Any

import torch

from ..base.errors import H3Error
from ..models import audio_decoder, audio_encoder, video_encoder
from ..models.audio_vae import AudioVae, AudioVaeConfig
from ..models.functional import LatentStatistics
from ..models.video_decoder import FRAMES_PER_CELL, VideoDecoderConfig
from ..models.video_encoder import VideoEncoderConfig
from ..models.video_vae import VideoVae, VideoVaeConfig
from . import released
from .configs import check_constants, check_settings_fit, expected_tensors, stated_depth, stated_fields
from .stored import Weights

# Settings that H3's geometry is built on. A checkpoint that changes one would load and come out wrong.
VIDEO_VAE_CONSTANTS: dict[str, Any] = {
    "spatial_downsample_factors": list(video_encoder.SPACE_STRIDES),
    "temporal_downsample_factors": list(video_encoder.TIME_STRIDES),
    "spatial_padding_mode": "reflect",
    "clip_length": 17,
    "token_drop": 3,
}
AUDIO_VAE_CONSTANTS: dict[str, Any] = {
    "encoder_rates": list(audio_encoder.STRIDES),
    "decoder_rates": list(audio_decoder.RATES),
    "resblock_dilation_sizes": [list(audio_decoder.DILATIONS)] * len(audio_decoder.RESIDUAL_KERNELS),
    "sampling_rate": 32_000,
}

_STATISTICS = ("latents_mean", "latents_std")
_VAE_EXTRAS = r"^(latents_mean|latents_std|decoder\.mask_token)$"
_MOST_BLOCKS_PER_LEVEL = 8


def video_vae_config(weights: Weights, is_sol: bool = False) -> VideoVaeConfig:
    check_constants(weights, VIDEO_VAE_CONSTANTS)
    has_encoder = weights.path.is_dir() or any(name.startswith("encoder.") for name in weights.files.tensors)
    encoder = _video_encoder(weights) if has_encoder else released.VIDEO_ENCODER
    width, mlp_width = weights.shape("decoder.transformer_blocks.0.ff.w2.weight", ndim=2)
    decoder = VideoDecoderConfig(
        width=width,
        depth=stated_depth(weights, "decoder.transformer_blocks.{}.scale1", "decoder_num_layers"),
        mlp_width=mlp_width,
        registers=weights.shape("decoder.register_tokens", ndim=3)[1],
        is_sol=is_sol,
        **stated_fields(
            weights,
            head_dim="decoder_attention_head_dim",
            rope_theta="decoder_rope_theta",
            rope_fraction="decoder_rope_dim_ratio",
            norm_eps="decoder_norm_eps",
        ),
    )
    check_settings_fit(
        weights, not width % decoder.head_dim and not math.gcd(*encoder.widths) % encoder.norm_groups
    )
    statistics = _statistics(weights, released.VIDEO_STATISTICS)
    config = VideoVaeConfig(
        encoder, decoder, statistics, has_encoder, None if is_sol else _still_frame(weights)
    )
    weights.verify(expected_tensors(VideoVae, config), _VAE_EXTRAS + ("" if has_encoder else r"|^quant_conv\."))
    return config


def light_variant(config: VideoVaeConfig) -> str | None:
    """Names the light or special variant that a video VAE is, or returns None for the full VAE."""
    decoder = config.decoder
    if decoder.is_sol:
        return "Sol-H3-VAE"
    is_shallow = decoder.width == released.VIDEO_DECODER_WIDTH and decoder.depth < released.VIDEO_DECODER_DEPTH
    if is_shallow or config.encoder.pruned:
        return "LightVAE"
    if config.still_frame is not None:
        return "tuned for stills"
    return None if config.has_encoder else "a decoder alone"


def audio_vae_config(weights: Weights) -> AudioVaeConfig:
    check_constants(weights, AUDIO_VAE_CONSTANTS)
    config = AudioVaeConfig(
        encoder_width=weights.shape("encoder.block.0.bias", ndim=1)[0],
        feature_width=weights.shape("dec_in_proj.bias", ndim=1)[0],
        decoder_width=weights.shape("decoder.conv_pre.bias", ndim=1)[0],
        statistics=_statistics(weights, released.AUDIO_STATISTICS),
        **stated_fields(weights, heads="num_attention_heads"),
    )
    check_settings_fit(weights, not config.feature_width % config.heads)
    weights.verify(expected_tensors(AudioVae, config), _VAE_EXTRAS)
    return config


def _video_encoder(weights: Weights) -> VideoEncoderConfig:
    """Reads the video encoder's sizes from its weights.

    LightVAE's lacks some residual blocks, all but their shortcuts. An official folder has all.
    """

    def has(level: int, block: int, *layers: str) -> bool:
        return any(f"encoder.down.{level}.block.{block}.{layer}.weight" in weights for layer in layers)

    levels = range(len(video_encoder.SPACE_STRIDES))
    widths = [weights.shape("encoder.conv_in.bias", ndim=1)[0]]
    for level in levels:
        layer = next((layer for layer in ("conv2", "nin_shortcut") if has(level, 0, layer)), None)
        name = f"encoder.down.{level}.block.0.{layer}.bias"
        widths.append(widths[-1] if layer is None else weights.shape(name, ndim=1)[0])
    places = product(levels, range(_MOST_BLOCKS_PER_LEVEL))
    kept = [place for place in places if has(*place, "norm1", "conv1", "norm2", "conv2")]
    blocks = 1 + max((block for _, block in kept), default=0)
    pruned = tuple(place for place in product(levels, range(blocks)) if place not in kept)
    return VideoEncoderConfig(
        widths=tuple(widths[1:]),
        blocks_per_level=blocks,
        pruned=() if weights.path.is_dir() else pruned,
        **stated_fields(weights, norm_groups="norm_num_groups", norm_eps="norm_eps"),
    )


def _still_frame(weights: Weights) -> int | None:
    metadata = weights.files.metadata
    if metadata.get("h3_t1_direct") != "true":
        return None
    frame = metadata.get("h3_t1_output_slice", str(FRAMES_PER_CELL - 1))
    if frame not in map(str, range(FRAMES_PER_CELL)):
        raise H3Error(f"{weights.path} sets h3_t1_output_slice to {frame:.20}; it must be 0 to 3.")
    return int(frame)


def _statistics(weights: Weights, official: LatentStatistics) -> LatentStatistics:
    """Reads a VAE's latent statistics: from its tensors, else a folder's config, else the released model's."""
    mean: Any
    std: Any
    if all(name in weights for name in _STATISTICS):
        tensors = [weights.read(name) for name in _STATISTICS]
        rounded = (
            torch.tensor(exact).to(tensor.dtype) for exact, tensor in zip(official, tensors, strict=True)
        )
        if all(map(torch.equal, tensors, rounded)):
            return official  # which the float16 file has rounded
        mean, std = (tensor.tolist() for tensor in tensors)
    elif weights.path.is_dir():
        mean, std = (weights.settings.get(name) for name in _STATISTICS)
    else:
        return official
    channels = len(official.mean)
    if not (_are_numbers(mean, channels) and _are_numbers(std, channels) and min(std) > 0):
        raise H3Error(f"{weights.path} lacks its {channels} latents_mean and latents_std. Download it again.")
    return LatentStatistics(tuple(mean), tuple(std))


def _are_numbers(values: Any, count: int) -> bool:
    is_list = isinstance(values, list) and len(values) == count
    return is_list and all(isinstance(value, int | float) and math.isfinite(value) for value in values)
