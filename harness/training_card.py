"""A fine-tuning step with ComfyUI's default files at their full size, on a simulated CUDA card.

The card cannot run a backward pass, so that is counted on the meta device, and added to what the card holds.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from comfyui_h3.h3.diffusion.geometry import ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.finetune.flow_matching import Draw, Example, Guidance, flow_losses
from comfyui_h3.h3.training.networks import Extent, Networks, load_policy
from comfyui_h3.h3.training.settings import FinetuneSettings
from comfyui_h3.h3.weights.opening import open_audio_vae, open_dit, open_video_vae

from . import production
from .simulated_cuda import CUDA, simulated_card
from .sparse_files import DEFAULT_SET
from .training_memory import replay_peak


class Counted(NamedTuple):
    held_bytes: int  # the resident weights, and the LoRA with its gradient and optimiser
    peak_bytes: int  # those and the step's work
    notes: list[str]


def finetuning_step(
    models: Path, shape: ClipShape, gigabytes: float, depth: int = production.DIT.depth, rank: int = 16
) -> Counted:
    """Places the weights as a run does, then makes a guided forward and an optimiser's step."""
    dit_file, _, video_file, audio_file = (models / name for name in DEFAULT_SET.values())
    part, notes, settings = open_dit(dit_file), [], FinetuneSettings(rank=rank)
    part = replace(part, config=replace(part.config, depth=depth))
    networks = Networks(part, None, (open_video_vae(video_file), open_audio_vae(audio_file)))
    text, empty = (
        Text(torch.zeros(rows, part.config.text_dim), torch.full((rows,), Tag.TEXT))
        for rows in (production.TEXT_ROWS, 1)
    )

    def velocity(latents, sigmas, text, conditions, masks):
        return policy.velocity(
            latents.to(CUDA), sigmas, policy.prompt(text, conditions, shape).text, conditions
        )

    with simulated_card(gigabytes) as card:
        context = Context(CUDA, torch.bfloat16, note=notes.append)
        learner = Learner(part.build(context.dtype), settings, CUDA)
        extent = Extent(shape.rows + len(text.tags), shape)
        policy = load_policy(context, networks, learner.adapter, settings.sample_steps, extent, None)
        held, tally = card.live_bytes, card.count()
        with torch.enable_grad():
            example, guidance = Example(Latents.empty(shape), text), Guidance(settings.guidance, empty)
            flow_losses(velocity, example, Draw(0.5, 0), part.shifts, guidance)
        learner.step()
    return Counted(held, held + max(tally.peak_bytes, replay_peak(shape, depth, policy.offload, rank)), notes)
