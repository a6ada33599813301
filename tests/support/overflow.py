"""A video VAE that overflows in float16, and a CPU that decodes in float16 as a card does."""

import torch

from comfyui_h3.h3.weights.parts import VideoVaePart


def overflowing(tensors):
    """The first block's MLP passes 65,504 on the way, though each weight fits float16."""
    (name,) = (name for name in tensors if name.endswith("blocks.0.ff.w1.weight"))
    gate = name.replace("ff.w1.weight", "scale2")
    return tensors | {name: (tensors[name] * 1024).half(), gate: tensors[gate].float() / 2**20}


def in_float16(set_attribute=setattr):
    set_attribute(VideoVaePart, "decoder_dtype", lambda part, device: torch.float16)


def in_float16_on_rank(rank):
    in_float16()
