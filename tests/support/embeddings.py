"""Embedding files for the tiny text encoder."""

import torch
from safetensors.torch import save_file

from comfyui_h3.h3.weights import tiny_model

WIDTH = tiny_model.QWEN["text_config"]["hidden_size"]


def write_embedding(path, tokens=3, seed=0, width=WIDTH, key="qwen3vl_32b"):
    values = torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed)).bfloat16()
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: values}, path)
    return values.float()
