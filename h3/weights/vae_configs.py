"""The VAEs' sizes, read from the shapes of their weights and checked against all of them."""

import math
from itertools import product
from typing import Any

import torch

from ..base.errors import H3Error
from ..models.functional import LatentStatistics
from ..models.vae import audio_decoder, audio_encoder, video_encoder
from ..models.vae.audio import AudioVae, AudioVaeConfig
from ..models.vae.video import VideoVae, VideoVaeConfig
from ..models.vae.video_decoder import FRAMES_PER_CELL, VideoDecoderConfig
from ..models.vae.video_encoder import VideoEncoderConfig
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
    encoder = _video_encoder(weights) if has_encoder else VIDEO_ENCODER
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
    statistics = _statistics(weights, VIDEO_STATISTICS)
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
    is_shallow = decoder.width == VIDEO_DECODER_WIDTH and decoder.depth < VIDEO_DECODER_DEPTH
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
        statistics=_statistics(weights, AUDIO_STATISTICS),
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


FIRST_H3_TOKEN = 151_669  # the id of <d>
TEXT_WIDTH = 5120

QWEN: dict[str, Any] = {
    "vision_start_token_id": 151_652,
    "vision_end_token_id": 151_653,
    "image_token_id": 151_655,
    "video_token_id": 151_656,
    "tie_word_embeddings": False,
    "text_config": {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262_144,
        "rope_theta": 5_000_000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {"deepstack_visual_indexes": [8, 16, 24], "num_heads": 16, "spatial_merge_size": 2},
}

VIDEO_ENCODER = VideoEncoderConfig(widths=(128, 256, 256, 512, 512, 1024), blocks_per_level=2)
VIDEO_DECODER_WIDTH, VIDEO_DECODER_DEPTH = 2048, 36

# fmt: off
VIDEO_STATISTICS = LatentStatistics(
    (
        0.85809034, -0.96065915, 1.066164, -0.50903255, -0.2727582, -1.3675414, -0.2553255, -0.26907554,
        -0.5376841, -0.04640973, 0.66573703, 0.19690128, -0.5460608, -0.4035342, -0.23683025, 0.25928453,
        -0.30133945, 0.21134199, -1.1206849, 0.35819334, -0.042251438, 0.260483, 0.22864093, 0.7056032,
    ),
    (
        1.2223774, 1.2767264, 1.6831775, 1.7549455, 1.5636216, 2.1941435, 0.9653138, 1.0569886,
        0.8419489, 0.7729953, 1.8955938, 0.94684184, 0.79968095, 0.449889, 0.71974, 0.6936293,
        2.961095, 2.76942, 3.0496185, 2.1088054, 3.2762263, 3.1627357, 2.2816813, 2.6127844,
    ),
)
AUDIO_STATISTICS = LatentStatistics(
    (
        -0.020211687, 0.38764665, -0.043982796, -0.28591514, 0.08179686, -0.3578264, 0.04062381, -0.015525345,
        -0.22336248, 0.18210068, 0.2941779, -0.07901168, -0.056815073, -0.36990282, -0.31616315, 0.5905951,
        -0.05213957, 0.01367316, -0.03691648, 0.09732661, -0.33946624, -0.30685678, -0.24504599, -0.034698524,
        0.028680323, -0.2121778, -0.16782631, 0.3221288, -0.12230559, 0.43566048, -0.05025992, 0.39792582,
    ),
    (
        1.6895524, 2.7626374, 1.7945344, 1.6801682, 1.6390227, 2.7788298, 1.765909, 1.6199758,
        2.6336524, 1.8539357, 2.5056498, 1.8110192, 1.9579657, 1.6685498, 1.492247, 3.2986703,
        1.9491805, 1.8720003, 1.833408, 1.648807, 1.6176958, 1.913145, 1.5695245, 1.694366,
        1.8318421, 1.5540638, 1.9344931, 1.5991982, 1.718046, 1.6307219, 1.8661226, 1.5613768,
    ),
)
# fmt: on
