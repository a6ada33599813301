"""Sampling a small job straight through the local engine, with all that it says."""

import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import plan, sample
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, open_stack
from comfyui_h3.h3.weights.opening import open_dit

from .loras import noise
from .networks import CPU

SHAPE = ClipShape(Canvas(96, 64), 5)


def sampled(dit, loras=(), *, seed=0, steps=3, tokens=5, **options):
    """The latents, and the notes and log lines."""
    part, said = open_dit(dit), []
    stack = open_stack([LoraChoice(path) for path in loras], Base.of(part.build(torch.float32)))
    text = Text(noise("text", tokens, part.config.text_dim), torch.full((tokens,), Tag.TEXT))
    sampler = SamplerSettings.among(options | {"steps": steps, "seed": seed})
    context = {name: value for name, value in options.items() if name not in vars(sampler)}
    job = Job(sampler, text, [], Latents.empty(SHAPE))
    context = Context(CPU, torch.float32, note=said.append, log=said.append, **context)
    paths = plan(context, part, job, stack)
    return sample(context, part, job, stack, paths), said
