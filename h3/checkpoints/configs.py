"""Each network's sizes, read from the shapes of its weights and checked against all of them."""

from typing import Any

import torch

from ..errors import H3Error
from ..geometry import AUDIO_CHANNELS, VIDEO_CHANNELS
from ..models import audio_decoder, audio_encoder, video_encoder
from ..models.audio_vae import AudioVae, AudioVaeConfig
from ..models.dit import DiT, DiTConfig
from ..models.dit_block import BlockConfig
from ..models.functional import LatentStatistics
from ..models.video_decoder import VideoDecoderConfig
from ..models.video_encoder import VideoEncoderConfig
from ..models.video_vae import VideoVae, VideoVaeConfig
from .weights import Weights

# Settings that H3's geometry is built on. A checkpoint that changes one would load and come out wrong.
DIT_CONSTANTS: dict[str, Any] = {"patch_size": [1, 2, 2]}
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


def dit_config(weights: Weights) -> DiTConfig:
    _check_constants(weights, DIT_CONSTANTS)
    (head_dim,) = weights.shape("blocks.0.attn.q_norm.weight")
    width, inner = weights.shape("blocks.0.attn.out_proj.weight")
    block = BlockConfig(
        width=width,
        heads=inner // head_dim,
        head_dim=head_dim,
        mlp_width=weights.shape("blocks.0.mlp.fc2.weight")[1],
        **_given(weights, norm_eps="norm_eps", qk_norm_eps="qk_norm_eps"),
    )
    time_hidden_dim, time_input_dim = weights.shape("time_embedder.proj_in.weight")
    config = DiTConfig(
        block=block,
        depth=_depth(weights, "blocks.{}.norm1.weight", "num_layers"),
        refiner_depth=_depth(weights, "token_refiner.blocks.{}.norm1.weight", "num_refiner_layers"),
        text_dim=weights.shape("condition_proj.weight")[1],
        time_input_dim=time_input_dim,
        time_hidden_dim=time_hidden_dim,
        time_dim=weights.shape("blocks.0.adaln_proj.linear.weight")[1],
        **_given(
            weights,
            rope_frequencies="rope_freq_dim",
            rope_theta="rope_theta",
            final_norm_eps="final_norm_eps",
        ),
    )
    with torch.device("meta"):
        weights.verify(DiT(config).state_dict())
    return config


def video_vae_config(weights: Weights) -> VideoVaeConfig:
    _check_constants(weights, VIDEO_VAE_CONSTANTS)
    levels = range(len(video_encoder.SPACE_STRIDES))
    encoder = VideoEncoderConfig(
        widths=tuple(weights.shape(f"encoder.down.{level}.block.0.conv2.bias")[0] for level in levels),
        blocks_per_level=weights.depth("encoder.down.0.block.{}.conv1.weight"),
        **_given(weights, norm_groups="norm_num_groups", norm_eps="norm_eps"),
    )
    width, mlp_width = weights.shape("decoder.transformer_blocks.0.ff.w2.weight")
    decoder = VideoDecoderConfig(
        width=width,
        depth=_depth(weights, "decoder.transformer_blocks.{}.scale1", "decoder_num_layers"),
        mlp_width=mlp_width,
        registers=weights.shape("decoder.register_tokens")[1],
        **_given(
            weights,
            head_dim="decoder_attention_head_dim",
            rope_theta="decoder_rope_theta",
            rope_share="decoder_rope_dim_ratio",
            norm_eps="decoder_norm_eps",
        ),
    )
    config = VideoVaeConfig(encoder, decoder, _statistics(weights, VIDEO_CHANNELS))
    with torch.device("meta"):
        weights.verify(VideoVae(config).state_dict())
    return config


def audio_vae_config(weights: Weights) -> AudioVaeConfig:
    _check_constants(weights, AUDIO_VAE_CONSTANTS)
    config = AudioVaeConfig(
        encoder_width=weights.shape("encoder.block.0.bias")[0],
        feature_width=weights.shape("dec_in_proj.bias")[0],
        decoder_width=weights.shape("decoder.conv_pre.bias")[0],
        statistics=_statistics(weights, AUDIO_CHANNELS),
        **_given(weights, heads="num_attention_heads"),
    )
    with torch.device("meta"):
        weights.verify(AudioVae(config).state_dict())
    return config


def _given(weights: Weights, **fields: str) -> dict[str, Any]:
    """Our config's fields that the checkpoint sets; the others keep the released model's values."""
    return {field: weights.settings[key] for field, key in fields.items() if key in weights.settings}


def _depth(weights: Weights, pattern: str, setting: str) -> int:
    """The stated depth comes first, so that missing last blocks are noticed."""
    return weights.settings.get(setting) or weights.depth(pattern)


def _check_constants(weights: Weights, constants: dict[str, Any]) -> None:
    for key, value in constants.items():
        if weights.settings.get(key, value) != value:
            raise H3Error(
                f"{weights.path} sets {key} to {weights.settings[key]}, where H3 has {value}. "
                "It is a variant that H3 Pack does not implement."
            )


def _statistics(weights: Weights, channels: int) -> LatentStatistics:
    mean, std = (tuple(weights.settings.get(key) or ()) for key in ("latents_mean", "latents_std"))
    if not len(mean) == len(std) == channels:
        raise H3Error(f"{weights.path} lacks its {channels} latents_mean and latents_std. Download it again.")
    return LatentStatistics(mean, std)
