"""The steps and shifts that a model and its LoRAs were distilled for."""

from collections.abc import Iterator
from functools import reduce

from ..diffusion.sampler_settings import SamplerSettings
from ..diffusion.schedule import DEFAULT_STEPS, Shifts
from ..diffusion.step_heads import head_notes, steps_for_heads
from ..weights.fast_h3 import FastH3
from ..weights.lora.stack import LoraStack
from ..weights.parts import DiTPart
from .denoiser import Job


def usual_sampling(part: DiTPart, loras: LoraStack) -> tuple[int, Shifts]:
    """Returns the default steps and shifts: a turbo LoRA's, or else the model's own."""
    return loras.turbo or (usual_steps(part.fast_h3, step_heads(part, loras)), part.shifts)


def usual_steps(fast_h3: FastH3 | None, heads: int) -> int:
    if heads > 1:
        return steps_for_heads(heads)
    return DEFAULT_STEPS if fast_h3 is None else fast_h3.steps


def step_heads(part: DiTPart, loras: LoraStack) -> int:
    return reduce(lambda count, lora: lora.heads_after(count), loras.loras, part.config.step_heads)


def distillation_notes(fast_h3: FastH3 | None, heads: int, job: Job) -> Iterator[str]:
    """Yields notes on what a distilled model was made for, and where this job departs from that."""
    if fast_h3 is not None:
        yield f"The model is {fast_h3}.{_departure(fast_h3, job.sampler)}"
    yield from head_notes(heads, job.sampler, job.masks)


def _departure(fast_h3: FastH3, sampler: SamplerSettings) -> str:
    if sampler.shifts == fast_h3.shifts:
        return ""
    return (
        f" This render has shifts {sampler.shifts.video:g} / {sampler.shifts.audio:g}, from a turbo LoRA, "
        "a node that sets them, or a loader other than H3 Loader."
    )
