"""The tiny model: H3's whole architecture at toy widths, with random weights that react to every input.

Default initialisation would hide faults, since a changed condition barely moves its output.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..diffusion.geometry import AUDIO_CHANNELS, VIDEO_CHANNELS
from ..models.dit.block import BlockConfig
from ..models.dit.network import DiTConfig
from ..models.functional import LatentStatistics
from ..models.text_encoder.encoder import DEPTH
from ..models.vae.audio import AudioVaeConfig
from ..models.vae.video import VideoVaeConfig
from ..models.vae.video_decoder import VideoDecoderConfig
from ..models.vae.video_encoder import VideoEncoderConfig
from ..request.qwen_inputs import H3_TOKENS

_TEXT_WIDTH = 32
_BYTES = 256
QWEN_TOKENS = ("<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
SPECIAL_IDS = {token: _BYTES + index for index, token in enumerate(QWEN_TOKENS + H3_TOKENS)}


def _statistics(channels: int) -> LatentStatistics:
    return LatentStatistics(
        tuple(round(0.5 * math.sin(2 * channel), 3) for channel in range(channels)),
        tuple(round(1.3 + 0.5 * math.cos(3 * channel), 3) for channel in range(channels)),
    )


DIT = DiTConfig(
    BlockConfig(width=64, heads=4, head_dim=32, mlp_width=192),
    depth=2,
    refiner_depth=1,
    text_dim=_TEXT_WIDTH,
    time_input_dim=24,
    time_hidden_dim=56,
    time_dim=16,
    rope_frequencies=4,
)
VIDEO_VAE = VideoVaeConfig(
    VideoEncoderConfig(widths=(8, 8, 16, 16, 24, 32), blocks_per_level=2, norm_groups=4),
    VideoDecoderConfig(width=32, depth=2, mlp_width=128, head_dim=16),
    _statistics(VIDEO_CHANNELS),
)
AUDIO_VAE = AudioVaeConfig(
    encoder_width=2, feature_width=128, decoder_width=128, statistics=_statistics(AUDIO_CHANNELS), heads=2
)
QWEN: dict[str, Any] = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "tie_word_embeddings": False,
    "vision_start_token_id": SPECIAL_IDS["<|vision_start|>"],
    "vision_end_token_id": SPECIAL_IDS["<|vision_end|>"],
    "image_token_id": SPECIAL_IDS["<|image_pad|>"],
    "video_token_id": SPECIAL_IDS["<|video_pad|>"],
    "text_config": {
        "model_type": "qwen3_vl_text",
        "vocab_size": _BYTES + len(SPECIAL_IDS),
        "hidden_size": _TEXT_WIDTH,
        "intermediate_size": 16,
        "num_hidden_layers": DEPTH + 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_theta": 5_000_000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]},
    },
    "vision_config": {
        "model_type": "qwen3_vl",
        "depth": 3,
        "deepstack_visual_indexes": [0, 1],
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_heads": 2,
        "num_position_embeddings": 64,
        "out_hidden_size": _TEXT_WIDTH,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    },
}


def random_weights(shapes: Mapping[str, Tensor], seed: int, part: str) -> dict[str, Tensor]:
    """Draws random weights of these shapes, each from its own generator, so none depends on the others."""
    weights = {}
    for name, like in shapes.items():
        generator = np.random.default_rng([seed, zlib.crc32(f"{part}/{name}".encode())])
        mean, spread = _distribution(name, like)
        weights[name] = torch.from_numpy(generator.normal(mean, spread, like.shape).astype(np.float32))
    return weights


def _distribution(name: str, like: Tensor) -> tuple[float, float]:
    layer, _, kind = name.rpartition(".")
    if kind == "zero_k_bias":
        return 0, 0
    if kind == "filter":
        return 1 / like.numel(), 0.02
    if kind in ("scale1", "scale2"):
        return 0.5, 0.1
    if kind == "alpha" and name.startswith("encoder."):
        return 1, 0.2
    if kind == "bias" and "adaln_proj" in layer:
        return 0, 0.7
    if kind == "register_tokens" or layer.endswith(("embed_tokens", "pos_embed")):
        return 0, 1
    if kind != "weight":
        return 0, 0.1
    if like.ndim == 1:
        # Sharp attention in the DiT makes every row matter to the others.
        return (2, 0.2) if layer.endswith((".attn.q_norm", ".attn.k_norm")) else (1, 0.1)
    # Small branches keep the deep stacks from growing, and the sound from clipping.
    is_quiet = layer.endswith(("o_proj", "down_proj", "conv_post", ".block.3")) or ".convs2." in layer
    return 0, (0.3 if is_quiet else 1) / math.sqrt(like[0].numel())
