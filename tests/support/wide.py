"""A small DiT of the widths that comfy-kitchen's kernels need: heads of 128, and rows in groups of 256."""

from dataclasses import replace

from safetensors.torch import save_file

from comfyui_h3.h3.models.dit.block import BlockConfig
from comfyui_h3.h3.models.functional import frequency_ladder
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.h3.weights.configs import ROPE_TENSOR

from .loras import random_dit, random_lora, write_lora


def wide_config(heads=4, depth=2):
    return replace(tiny_model.DIT, block=BlockConfig(256, heads, 128, 768), depth=depth, rope_frequencies=16)


def write_wide(path, *changes, **sizes):
    """It fits the tiny text encoder and VAEs. `changes` are those of `model_files.rewrite`."""
    tensors = random_dit(wide_config(**sizes)).state_dict() | {ROPE_TENSOR: frequency_ladder(16, 10_000)}
    for change in changes:
        tensors = change(tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return path


def write_wide_lora(path, **sizes):
    """On all four matrices of each block."""
    lora = random_lora(random_dit(wide_config(**sizes)))
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_lora(path, {n: p for n, p in lora.items() if n.startswith("blocks.") and "adaln" not in n})
