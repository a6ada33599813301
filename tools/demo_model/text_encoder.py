"""The demo's text encoder: Qwen3-VL's architecture, whose layers are 0 and so pass each token's state on."""

import copy
from typing import Any

import torch
from torch import Tensor

from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.weights.tiny_model import QWEN

from .vocabulary import TEXT_WIDTH, Vocabulary


def qwen_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    settings, ids = copy.deepcopy(QWEN), vocabulary.special_ids
    tokens = {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "image": "image_pad",
        "video": "video_pad",
    }
    settings |= {f"{name}_token_id": ids[f"<|{token}|>"] for name, token in tokens.items()}
    narrow = {"intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    settings["text_config"] |= narrow | {"vocab_size": max(ids.values()) + 1, "hidden_size": TEXT_WIDTH}
    settings["vision_config"]["out_hidden_size"] = TEXT_WIDTH
    return settings


def qwen_weights(vocabulary: Vocabulary) -> dict[str, Tensor]:
    """Builds the weights of the demo's text encoder.

    A picture's tokens all get one state, so a keyframe acts through the VAE alone.
    """
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    with without_weights():
        network = Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(qwen_settings(vocabulary)))
    weights = {name: torch.zeros(like.shape).bfloat16() for name, like in network.state_dict().items()}
    states = vocabulary.states()
    weights["model.language_model.embed_tokens.weight"] = states
    weights["model.visual.merger.linear_fc2.bias"] = states[vocabulary.special_ids["<|image_pad|>"]].clone()
    return weights
