"""A training aid that shows the demo's DiT an object that strays from its path, and asks for the path.

So small a network places the object in each frame alone, and its later steps then keep those mistakes. The
plain loss hardly minds, since the clips that it noises have none.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from comfyui_h3.h3.diffusion.latents import Condition, Latents, Masks
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.training.finetune.flow_matching import Velocity

_FARTHEST = 0.35  # of the room, under pure noise. Later steps see less, so that the last can be sharp
_FRAMES_BETWEEN_TURNS = 4, 60


def wandering(path: Tensor, level: float, generator: np.random.Generator) -> Tensor:
    """Adds smooth random detours, whose mean is 0, to an object's path."""
    turns = 2 + int(len(path) / np.exp(generator.uniform(*np.log(_FRAMES_BETWEEN_TURNS))))
    at, spread = np.linspace(0, turns - 1, len(path)), _FARTHEST * level * generator.random()
    detours = np.stack([np.interp(at, range(turns), generator.normal(0, spread, turns)) for _ in "xy"], axis=1)
    return (path + torch.from_numpy(detours - detours.mean(0)).float()).clamp(0, 1)


def misled(velocity: Velocity, mistake: Latents) -> Velocity:
    """Wraps a velocity function to see the clip plus a mistake, and be scored on where its step would end."""

    def run(
        noisy: Latents, sigmas: Sigmas, text: Text, conditions: Sequence[Condition], masks: Masks
    ) -> Latents:
        offsets = [
            (1 - sigma) * wrong * (1 if mask is None else mask)
            for wrong, sigma, mask in zip(mistake, sigmas, masks, strict=True)
        ]
        predicted = velocity(Latents(*map(torch.add, noisy, offsets)), sigmas, text, conditions, masks)
        return Latents(
            *(v + offset / sigma for v, offset, sigma in zip(predicted, offsets, sigmas, strict=True))
        )

    return run
