"""From noise to clean latents, with our own DiT."""

from collections.abc import Sequence

import torch

from ..checkpoints.parts import DiTPart
from ..devices import release_memory
from ..geometry import ClipShape
from ..latents import Condition, Latents
from ..models.dit import Text
from ..models.runtime import Runtime
from ..sampling import denoise, draw_noise
from ..schedule import Sigmas, sigma_schedule
from .context import Context


@torch.no_grad()
def sample(
    context: Context,
    part: DiTPart,
    text: Text,
    conditions: Sequence[Condition],
    shape: ClipShape,
    steps: int,
    seed: int,
) -> Latents:
    schedule = sigma_schedule(steps, part.shifts)
    noised, noise = draw_noise(seed, shape, conditions)
    release_memory(context.device)
    dit, runtime = part.load(context.device, context.dtype, context.watch("Loading the model")), Runtime()
    refined = Text(dit.refine_text(text.states.to(context.device, context.dtype), runtime), text.tags)

    def predict(latents: Latents, sigmas: Sigmas) -> Latents:
        return dit(latents, sigmas, refined, noised, runtime)

    progress = context.watch("Sampling")
    progress(0, steps)
    return denoise(predict, noise.to(context.device), schedule, lambda step: progress(step.done, steps)).to(
        "cpu"
    )
