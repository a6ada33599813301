"""What the official bfloat16 DiT keeps in memory on the command line. Calculated from its tensors' sizes."""

from types import SimpleNamespace

import torch

from comfyui_h3.h3.diffusion.packing import Clock
from comfyui_h3.h3.models.dit.block import AdaLN
from comfyui_h3.h3.weights.parts import DiTPart, layer_bytes
from comfyui_h3.h3.weights.residency import streamed_layers

from . import production

STEPS = 20


def figures() -> tuple[float, float]:
    """In GB: ours with room for everything, the AdaLN tables included, and the whole that the peers load."""
    part = DiTPart(SimpleNamespace(loaded_bytes=lambda name, like: like.nbytes), production.DIT)
    dit = part.build(torch.bfloat16)
    sizes = layer_bytes(dit, part.weights)
    streamed = streamed_layers(part, torch.bfloat16, budget=sum(sizes.values()))
    tables = sum(STEPS * len(Clock) * m.linear.bias.nbytes for m in dit.modules() if isinstance(m, AdaLN))
    kept = sum(size for name, size in sizes.items() if name not in streamed)
    return (kept + tables) / 1e9, sum(sizes.values()) / 1e9
