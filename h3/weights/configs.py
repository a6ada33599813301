"""Each network's sizes, read from the shapes of its weights and checked against all of them."""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import H3Error
from ..diffusion.geometry import AUDIO_CHANNELS, PATCH, VIDEO_CHANNELS
from ..models import audio_decoder, audio_encoder, video_encoder
from ..models.audio_vae import AudioVae, AudioVaeConfig
from ..models.dit import DiT, DiTConfig
from ..models.dit_block import BlockConfig
from ..models.empty import without_weights
from ..models.functional import LatentStatistics
from ..models.video_decoder import VideoDecoderConfig
from ..models.video_encoder import VideoEncoderConfig
from ..models.video_vae import VideoVae, VideoVaeConfig
from . import released
from .settings import positive
from .stored import Weights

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
ROPE_TENSOR = "rope.inv_freq"  # we compute it

_STATISTICS = ("latents_mean", "latents_std")
_VAE_EXTRAS = r"^(latents_mean|latents_std|decoder\.mask_token)$"
_COUNTS = {"rope_frequencies", "norm_groups", "head_dim", "heads"}


def dit_config(weights: Weights) -> DiTConfig:
    _refuse_variants(weights)
    _check_constants(weights, DIT_CONSTANTS)
    (head_dim,) = weights.shape("blocks.0.attn.q_norm.weight", ndim=1)
    width, inner = weights.shape("blocks.0.attn.out_proj.weight", ndim=2)
    block = BlockConfig(
        width=width,
        heads=inner // head_dim,
        head_dim=head_dim,
        mlp_width=weights.shape("blocks.0.mlp.fc2.weight", ndim=2)[1],
        **_given(weights, norm_eps="norm_eps", qk_norm_eps="qk_norm_eps"),
    )
    time_table_rows = time_hidden_dim = time_input_dim = 0
    if "adaln_t_table" in weights:
        time_table_rows = weights.shape("adaln_t_table", ndim=2)[0]
    else:
        time_hidden_dim, time_input_dim = weights.shape("time_embedder.proj_in.weight", ndim=2)
    stated = _given(
        weights, rope_frequencies="rope_freq_dim", rope_theta="rope_theta", final_norm_eps="final_norm_eps"
    )
    if ROPE_TENSOR in weights:
        stated["rope_frequencies"] = weights.shape(ROPE_TENSOR, ndim=1)[0]
    config = DiTConfig(
        block=block,
        depth=_depth(weights, "blocks.{}.norm1.weight", "num_layers"),
        refiner_depth=_depth(weights, "token_refiner.blocks.{}.norm1.weight", "num_refiner_layers"),
        text_dim=weights.shape("condition_proj.weight", ndim=2)[1],
        time_input_dim=time_input_dim,
        time_hidden_dim=time_hidden_dim,
        time_dim=weights.shape("blocks.0.adaln_proj.linear.weight", ndim=2)[1],
        time_table_rows=time_table_rows,
        **stated,
    )
    _check_settings_fit(weights, 6 * config.rope_frequencies <= head_dim)
    weights.verify(_expected_tensors(DiT, config), f"^{ROPE_TENSOR}$")
    return config


def video_vae_config(weights: Weights) -> VideoVaeConfig:
    _check_constants(weights, VIDEO_VAE_CONSTANTS)
    levels = range(len(video_encoder.SPACE_STRIDES))
    encoder = VideoEncoderConfig(
        widths=tuple(weights.shape(f"encoder.down.{level}.block.0.conv2.bias", ndim=1)[0] for level in levels),
        blocks_per_level=weights.depth("encoder.down.0.block.{}.conv1.weight"),
        **_given(weights, norm_groups="norm_num_groups", norm_eps="norm_eps"),
    )
    width, mlp_width = weights.shape("decoder.transformer_blocks.0.ff.w2.weight", ndim=2)
    decoder = VideoDecoderConfig(
        width=width,
        depth=_depth(weights, "decoder.transformer_blocks.{}.scale1", "decoder_num_layers"),
        mlp_width=mlp_width,
        registers=weights.shape("decoder.register_tokens", ndim=3)[1],
        **_given(
            weights,
            head_dim="decoder_attention_head_dim",
            rope_theta="decoder_rope_theta",
            rope_fraction="decoder_rope_dim_ratio",
            norm_eps="decoder_norm_eps",
        ),
    )
    _check_settings_fit(
        weights, not width % decoder.head_dim and not math.gcd(*encoder.widths) % encoder.norm_groups
    )
    config = VideoVaeConfig(encoder, decoder, _statistics(weights, released.VIDEO_STATISTICS))
    weights.verify(_expected_tensors(VideoVae, config), _VAE_EXTRAS)
    return config


def audio_vae_config(weights: Weights) -> AudioVaeConfig:
    _check_constants(weights, AUDIO_VAE_CONSTANTS)
    config = AudioVaeConfig(
        encoder_width=weights.shape("encoder.block.0.bias", ndim=1)[0],
        feature_width=weights.shape("dec_in_proj.bias", ndim=1)[0],
        decoder_width=weights.shape("decoder.conv_pre.bias", ndim=1)[0],
        statistics=_statistics(weights, released.AUDIO_STATISTICS),
        **_given(weights, heads="num_attention_heads"),
    )
    _check_settings_fit(weights, not config.feature_width % config.heads)
    weights.verify(_expected_tensors(AudioVae, config), _VAE_EXTRAS)
    return config


@lru_cache(maxsize=8)
def _expected_tensors(network: Callable[[Any], nn.Module], config: Hashable) -> dict[str, Tensor]:
    with without_weights():
        return network(config).state_dict()


def _refuse_variants(weights: Weights) -> None:
    names = weights.files.tensors
    heads = {
        "final_layer.video_out.weight": VIDEO_CHANNELS * PATCH**2,
        "final_layer.audio_out.weight": AUDIO_CHANNELS,
    }
    if not any("audio" in name for name in names):
        variant = "H3-Image, which has no audio stream"
    elif any(".to_gate_compress" in name for name in names):
        variant = "FastH3, which needs its own sparse attention"
    elif "time_embedder.table" in names:
        variant = "a pruned H3 in diffusers' layout"
    elif any(name in weights and weights.shape(name, ndim=2)[0] > rows for name, rows in heads.items()):
        variant = "a distilled H3 with output heads for each step"
    else:
        return
    raise H3Error(
        f"{weights.path} is {variant}. H3 Pack does not implement it. "
        "Use an FL2VA or Ref2VA model from MiniMaxAI/MiniMax-H3 or Comfy-Org/MiniMax-H3."
    )


def _check_settings_fit(weights: Weights, fit: bool) -> None:
    if not fit:
        raise H3Error(f"The settings of {weights.path} do not fit its tensors. Restore its own config.json.")


def _given(weights: Weights, **fields: str) -> dict[str, Any]:
    """Our config's fields that the checkpoint sets; the others keep the released model's values."""
    return {
        field: positive(weights.path, key, weights.settings[key], whole=field in _COUNTS)
        for field, key in fields.items()
        if key in weights.settings
    }


def _depth(weights: Weights, pattern: str, setting: str) -> int:
    """The stated depth comes first, so that missing last blocks are noticed."""
    if setting in weights.settings:
        return min(
            positive(weights.path, setting, weights.settings[setting], whole=True), weights.depth(pattern) + 1
        )
    return weights.depth(pattern)


def _check_constants(weights: Weights, constants: dict[str, Any]) -> None:
    for key, value in constants.items():
        if weights.settings.get(key, value) != value:
            raise H3Error(
                f"{weights.path} sets {key} to {weights.settings[key]}, where H3 has {value}. "
                "It is a variant that H3 Pack does not implement."
            )


def _statistics(weights: Weights, official: LatentStatistics) -> LatentStatistics:
    """A folder's are in its config. A single file's are tensors, or else the released model's."""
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
