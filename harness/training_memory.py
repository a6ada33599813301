"""The device memory of training at production size: one bfloat16 replay, forward and backward, on meta."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models.dit.block import Block
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.linears import Matrix, StreamedLinear
from comfyui_h3.h3.models.working_memory import replay_bytes
from comfyui_h3.h3.training import policy as policy_module
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.policy import Policy
from comfyui_h3.h3.training.settings import RewardSettings

from . import production
from .meter import FusedKernels, LiveStorages
from .production import PRUNED_DIT

SHAPES = [
    ClipShape(Canvas(416, 224), 5),
    ClipShape(Canvas(416, 224), 124),
    ClipShape(Canvas(512, 512), 39),
    ClipShape(Canvas(512, 512), 124),
    ClipShape(Canvas(768, 768), 124),
    production.CLIP,
]
_META = torch.device("meta")


def _learner(depth: int, rank: int) -> tuple[DiT, Learner]:
    with _META:
        dit = DiT(replace(PRUNED_DIT, depth=depth), dtype=torch.bfloat16).requires_grad_(False)
    return dit, Learner(dit, RewardSettings(rank=rank), _META)


def _read(size: torch.Size) -> Matrix:
    return Matrix(torch.empty(size, dtype=torch.bfloat16, device=_META), None)


def learner_bytes(rank: int) -> int:
    """A LoRA, its gradient and Adam's two moments."""
    return 4 * sum(weight.nbytes for weight in _learner(PRUNED_DIT.depth, rank)[1].weights.values())


def _in_ram(tensor: torch.Tensor) -> SimpleNamespace:
    """Holds no storage, since a meta tensor cannot be copied to the CPU."""
    shape, dtype = tensor.shape, tensor.dtype
    return SimpleNamespace(to=lambda device: torch.empty(shape, dtype=dtype, device=device))


def replay_peak(
    shape: ClipShape, depth: int = PRUNED_DIT.depth, offload: bool = False, rank: int = RewardSettings.rank
) -> int:
    """Beside the learner and resident weights. The adapted layers stream, which is the costlier case."""
    dit, learner = _learner(depth, rank)
    for name in learner.adapter:
        size = dit.get_submodule(name).weight.shape
        dit.set_submodule(name, StreamedLinear(size, partial(_read, size)))
    policy = Policy(dit, learner.adapter, SamplerSettings(), _META, offload=offload)
    latents, text = production.meta_inputs(shape)
    prompt, forward = policy.prompt(text, [], shape), Block.forward

    def fused(*inputs: object) -> torch.Tensor:
        with FusedKernels():  # here, because backward runs the blocks again outside any outer mode
            return forward(*inputs)

    with (
        patch.object(Block, "forward", fused),
        patch.object(policy_module, "_to_ram", _in_ram),
        LiveStorages() as live,
    ):
        sum(
            stream.mean() for stream in policy.velocity(latents, policy.schedule[1], prompt.text, [])
        ).backward()
    return live.peak_bytes


def reserved(shape: ClipShape, depth: int = PRUNED_DIT.depth) -> int:
    return replay_bytes(replace(PRUNED_DIT, depth=depth), shape.rows + production.TEXT_ROWS, 2)
