"""The sizes of the networks, read from the shapes of their weights and checked against all of them."""

import math
import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..base.reporting import H3Error
from ..diffusion.geometry import VIDEO_ROW
from ..diffusion.schedule import PICTURE_GRID, PICTURE_RECIPE
from ..models.dit.block import BlockConfig
from ..models.dit.network import DiT, DiTConfig
from ..models.functional import LatentStatistics
from ..models.linears import without_weights
from ..models.upscaler import Upscaler, UpscalerConfig
from ..models.vae import audio, video_encoder
from ..models.vae.audio import AudioVae, AudioVaeConfig
from ..models.vae.video import VIDEO_STATISTICS, VideoVae, VideoVaeConfig
from ..models.vae.video_decoder import FRAMES_PER_CELL, VideoDecoderConfig
from ..models.vae.video_encoder import VideoEncoderConfig
from .detection import has_image_tensors
from .header_limits import MAX_BLOCKS, check_limit
from .settings import positive
from .stored import Weights

# Settings that H3's geometry is built on. A checkpoint that changes one would load and come out wrong.
DIT_CONSTANTS: dict[str, Any] = {"patch_size": [1, 2, 2]}
_ENCODER_CONSTANTS: dict[str, Any] = {
    "spatial_downsample_factors": list(video_encoder.SPACE_STRIDES),
    "temporal_downsample_factors": list(video_encoder.TIME_STRIDES),
    "spatial_padding_mode": "reflect",
}
VIDEO_VAE_CONSTANTS = _ENCODER_CONSTANTS | {"clip_length": 17, "token_drop": 3}
AUDIO_VAE_CONSTANTS: dict[str, Any] = {
    "encoder_rates": list(audio.STRIDES),
    "decoder_rates": list(audio.RATES),
    "resblock_dilation_sizes": [list(audio.DILATIONS)] * len(audio.RESIDUAL_KERNELS),
    "sampling_rate": 32_000,
}
ROPE_TENSOR = "rope.inv_freq"  # we compute it

_STATISTICS = ("latents_mean", "latents_std")
_VAE_EXTRAS = r"^(latents_mean|latents_std|decoder\.mask_token)$"
_MOST_BLOCKS_PER_LEVEL = 8
_COUNTS = {"rope_frequencies", "norm_groups", "head_dim", "heads"}

# The released VAEs' values, for files that leave them out.
VIDEO_ENCODER = VideoEncoderConfig(widths=(128, 256, 256, 512, 512, 1024), blocks_per_level=2)
VIDEO_DECODER_WIDTH, VIDEO_DECODER_DEPTH = 2048, 36
# fmt: off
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
        has_sparse_gate=any(".to_gate_compress." in name for name in weights.files.tensors),
        **_stated_fields(weights, norm_eps="norm_eps", qk_norm_eps="qk_norm_eps"),
    )
    time_table_rows = time_hidden_dim = time_input_dim = 0
    if "adaln_t_table" in weights:
        time_table_rows = weights.shape("adaln_t_table", ndim=2)[0]
    else:
        time_hidden_dim, time_input_dim = weights.shape("time_embedder.proj_in.weight", ndim=2)
    stated = _stated_fields(
        weights, rope_frequencies="rope_freq_dim", rope_theta="rope_theta", final_norm_eps="final_norm_eps"
    )
    if ROPE_TENSOR in weights:
        stated["rope_frequencies"] = weights.shape(ROPE_TENSOR, ndim=1)[0]
    config = DiTConfig(
        block=block,
        depth=_stated_depth(weights, "blocks.{}.norm1.weight", "num_layers"),
        refiner_depth=_stated_depth(weights, "token_refiner.blocks.{}.norm1.weight", "num_refiner_layers"),
        text_dim=weights.shape("condition_proj.weight", ndim=2)[1],
        time_input_dim=time_input_dim,
        time_hidden_dim=time_hidden_dim,
        time_dim=weights.shape("blocks.0.adaln_proj.linear.weight", ndim=2)[1],
        time_table_rows=time_table_rows,
        step_heads=max(1, weights.shape("final_layer.video_out.weight", ndim=2)[0] // VIDEO_ROW),
        is_image=has_image_tensors(weights.files),
        **stated,
    )
    if config.is_image:
        _check_picture_heads(weights, config.step_heads)
    _check_settings_fit(weights, 6 * config.rope_frequencies <= head_dim)
    _verify(weights, DiT, config, f"^{ROPE_TENSOR}$")
    return config


def video_vae_config(weights: Weights, is_sol: bool = False) -> VideoVaeConfig:
    is_image = has_image_tensors(weights.files)
    _check_constants(weights, _ENCODER_CONSTANTS if is_image else VIDEO_VAE_CONSTANTS)
    has_encoder = weights.path.is_dir() or any(name.startswith("encoder.") for name in weights.files.tensors)
    encoder = _video_encoder(weights) if has_encoder else VIDEO_ENCODER
    width, mlp_width = weights.shape("decoder.transformer_blocks.0.ff.w2.weight", ndim=2)
    decoder = VideoDecoderConfig(
        width=width,
        depth=_stated_depth(weights, "decoder.transformer_blocks.{}.scale1", "decoder_num_layers"),
        mlp_width=mlp_width,
        registers=weights.shape("decoder.register_tokens", ndim=3)[1],
        is_sol=is_sol,
        **_stated_fields(
            weights,
            head_dim="decoder_attention_head_dim",
            rope_theta="decoder_rope_theta",
            rope_fraction="decoder_rope_dim_ratio",
            norm_eps="decoder_norm_eps",
        ),
    )
    if is_image:
        stated = _stated_fields(weights, rope_fraction="decoder_rope_dim_ratio")
        decoder = replace(decoder, is_image=True, rope_fraction=stated.get("rope_fraction", 0.5))
    _check_settings_fit(weights, width % decoder.head_dim == 0 and decoder.rope_fraction <= 1)
    _check_settings_fit(weights, math.gcd(*encoder.widths) % encoder.norm_groups == 0)
    statistics = _statistics(weights, VIDEO_STATISTICS)
    still_frame = None if is_sol else _still_frame(weights)
    config = VideoVaeConfig(encoder, decoder, statistics, has_encoder, 0 if is_image else still_frame)
    unused = _VAE_EXTRAS if has_encoder else rf"{_VAE_EXTRAS}|^quant_conv\."
    _verify(weights, VideoVae, config, unused)
    return config


def light_variant(config: VideoVaeConfig) -> str | None:
    """Names the light or special variant that a video VAE is, or returns None for the full VAE."""
    decoder = config.decoder
    if decoder.is_image:
        return "H3-Image"
    if decoder.is_sol:
        return "Sol-H3-VAE"
    is_shallow = decoder.width == VIDEO_DECODER_WIDTH and decoder.depth < VIDEO_DECODER_DEPTH
    if is_shallow or config.encoder.pruned:
        return "LightVAE"
    if config.still_frame is not None:
        return "tuned for stills"
    return None if config.has_encoder else "a decoder alone"


def audio_vae_config(weights: Weights) -> AudioVaeConfig:
    _check_constants(weights, AUDIO_VAE_CONSTANTS)
    config = AudioVaeConfig(
        encoder_width=weights.shape("encoder.block.0.bias", ndim=1)[0],
        feature_width=weights.shape("dec_in_proj.bias", ndim=1)[0],
        decoder_width=weights.shape("decoder.conv_pre.bias", ndim=1)[0],
        statistics=_statistics(weights, AUDIO_STATISTICS),
        **_stated_fields(weights, heads="num_attention_heads"),
    )
    _check_settings_fit(weights, config.feature_width % config.heads == 0)
    _verify(weights, AudioVae, config, _VAE_EXTRAS)
    return config


def upscaler_config(weights: Weights) -> UpscalerConfig:
    def residual_blocks(stage: str) -> int:
        pattern = re.compile(rf"{stage}\.\d+\.out_norm\.weight")
        count = sum(bool(pattern.fullmatch(name)) for name in weights.files.tensors)
        check_limit(weights.path, count, MAX_BLOCKS, "blocks in a network")
        return count

    temporal = next((name for name in weights.files.tensors if name.endswith(".dwconv.weight")), None)
    config = UpscalerConfig(
        width=weights.shape("conv_in.weight", ndim=5)[0],
        in_blocks=residual_blocks("in_blocks"),
        out_blocks=residual_blocks("out_blocks"),
        # An even kernel would change the clip's length, so it is left to fail the check of shapes.
        temporal_kernel=weights.shape(temporal, ndim=5)[2] | 1 if temporal else 0,
        embedding_width=weights.shape("embed.0.weight", ndim=2)[0],
    )
    _verify(weights, Upscaler, config, "$^")
    return config


def _video_encoder(weights: Weights) -> VideoEncoderConfig:
    """Reads the video encoder's sizes from its weights.

    LightVAE's lacks some residual blocks, all but their shortcuts. An official folder has all.
    """

    def has(level: int, block: int, *layers: str) -> bool:
        return any(f"encoder.down.{level}.block.{block}.{layer}.weight" in weights for layer in layers)

    levels = range(len(video_encoder.SPACE_STRIDES))
    (width,) = weights.shape("encoder.conv_in.bias", ndim=1)
    widths = []
    for level in levels:
        if layers := [layer for layer in ("conv2", "nin_shortcut") if has(level, 0, layer)]:
            (width,) = weights.shape(f"encoder.down.{level}.block.0.{layers[0]}.bias", ndim=1)
        widths.append(width)
    places = product(levels, range(_MOST_BLOCKS_PER_LEVEL))
    kept = [place for place in places if has(*place, "norm1", "conv1", "norm2", "conv2")]
    blocks = 1 + max((block for _, block in kept), default=0)
    pruned = tuple(place for place in product(levels, range(blocks)) if place not in kept)
    return VideoEncoderConfig(
        widths=tuple(widths),
        blocks_per_level=blocks,
        pruned=() if weights.path.is_dir() else pruned,
        **_stated_fields(weights, norm_groups="norm_num_groups", norm_eps="norm_eps"),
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
    channels = len(official.mean)
    lacking = H3Error(f"{weights.path} lacks its {channels} latents_mean and latents_std. Download it again.")
    if all(name in weights for name in _STATISTICS):
        if any(weights.shape(name) != (channels,) for name in _STATISTICS):
            raise lacking
        tensors = [weights.read(name) for name in _STATISTICS]
        rounded = [torch.tensor(exact).to(like.dtype) for exact, like in zip(official, tensors, strict=True)]
        if all(map(torch.equal, tensors, rounded)):
            return official  # which the float16 file has rounded
        mean, std = (tensor.tolist() for tensor in tensors)
    elif weights.path.is_dir():
        mean, std = (weights.settings.get(name) for name in _STATISTICS)
    else:
        return official
    if not (_are_numbers(mean, channels) and _are_numbers(std, channels) and min(std) > 0):
        raise lacking
    return LatentStatistics(tuple(mean), tuple(std))


def _are_numbers(values: Any, count: int) -> bool:
    is_list = isinstance(values, list) and len(values) == count
    return is_list and all(isinstance(value, int | float) and abs(value) < 1e30 for value in values)


def _verify(weights: Weights, network: Callable[[Any], nn.Module], config: Hashable, unused: str) -> None:
    """Checks all of a file's tensors against the network that a few of their shapes describe."""
    try:
        expected = _expected_tensors(network, config)
    except (RuntimeError, ValueError):  # PyTorch's, for a layer with no channels or too many
        raise H3Error(
            f"The shapes in {weights.path} make no network. The file is damaged, or is another model."
        ) from None
    weights.verify(expected, unused)


@lru_cache(maxsize=8)
def _expected_tensors(network: Callable[[Any], nn.Module], config: Hashable) -> dict[str, Tensor]:
    with without_weights():
        return network(config).state_dict()


def _refuse_variants(weights: Weights) -> None:
    if "time_embedder.table" in weights.files.tensors:
        raise H3Error(
            f"{weights.path} is a pruned H3 in diffusers' layout. H3 Pack does not implement it. "
            "Use an FL2VA or Ref2VA model from MiniMaxAI/MiniMax-H3 or Comfy-Org/MiniMax-H3."
        )


def _check_picture_heads(weights: Weights, heads: int) -> None:
    """Refuses an H3-Image whose output heads were made for other steps than the released model's."""
    stated = weights.settings.get("pdd_sigmas", list(PICTURE_GRID))
    is_usual = _are_numbers(stated, len(PICTURE_GRID)) and math.dist(stated, PICTURE_GRID) < 1e-4
    if heads != PICTURE_RECIPE.steps or not is_usual:
        raise H3Error(
            f"{weights.path} has no sound, as H3-Image, but not its {PICTURE_RECIPE.steps} steps' heads. Use "
            "transformer_diffusers/ of MiniMaxAI/MiniMax-H3-Image, or a file of Comfy-Org/MiniMax-H3-Image."
        )


def _check_settings_fit(weights: Weights, fit: bool) -> None:
    if not fit:
        raise H3Error(f"The settings of {weights.path} do not fit its tensors. Restore its own config.json.")


def _stated_fields(weights: Weights, **fields: str) -> dict[str, Any]:
    """Reads a network's config fields from its checkpoint's settings. Those absent keep the released values."""
    return {
        field: positive(weights.path, key, weights.settings[key], whole=field in _COUNTS)
        for field, key in fields.items()
        if key in weights.settings
    }


def _stated_depth(weights: Weights, pattern: str, setting: str) -> int:
    """Returns a network's number of blocks. A stated depth comes first, so missing last blocks are noticed."""
    depth = weights.depth(pattern)
    if setting not in weights.settings:
        return depth
    return min(positive(weights.path, setting, weights.settings[setting], whole=True), depth + 1)


def _check_constants(weights: Weights, constants: dict[str, Any]) -> None:
    for key, value in constants.items():
        if weights.settings.get(key, value) != value:
            raise H3Error(
                f"{weights.path} sets {key} to {weights.settings[key]}, where H3 has {value}. "
                "It is a variant that H3 Pack does not implement."
            )
