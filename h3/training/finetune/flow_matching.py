"""The supervised loss and its timesteps, for fine-tuning and for the demo model alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...diffusion.latents import NO_MASKS, Condition, Latents, Masks
from ...diffusion.packing import CONDITION_TIMESTEP
from ...diffusion.sampling import draw_noise
from ...diffusion.schedule import Shifts, Sigmas, shifted
from ...models.dit.network import Text

_LEAST_GUIDED_LEVEL = 0.15  # below it the prompt hardly matters, and the correction is mostly noise

# The velocity of noisy latents, given a prompt's states, conditions and masks.
Velocity = Callable[[Latents, Sigmas, Text, Sequence[Condition], Masks], Latents]


class Example(NamedTuple):
    """A clean clip to learn from, with all that the model is told about it."""

    latents: Latents
    text: Text
    conditions: Sequence[Condition] = ()
    masks: Masks = NO_MASKS  # rows at 0 are shown clean, and not learned
    has_sound: bool = True


class Draw(NamedTuple):
    """The random choices in one training example's loss: its noise level and its noise's seed."""

    level: float  # from 0, clean, to 1, before the streams' shifts
    seed: int

    @classmethod
    def of(cls, generator: np.random.Generator, index: int = 0, count: int = 1) -> "Draw":
        """Draws a uniform noise level. A batch's `count` examples each take their own part of the range."""
        return cls((index + 1 - generator.random()) / count, int(generator.integers(2**63)))

    def sigmas(self, shifts: Shifts) -> Sigmas:
        return Sigmas(*(shifted(self.level, shift) for shift in shifts))


class Guidance(NamedTuple):
    """The guidance scale and empty prompt with which fine-tuning preserves H3's distilled guidance.

    The plain loss would train it away.
    """

    scale: float
    empty_prompt: Text


class Losses(NamedTuple):
    video: Tensor
    audio: Tensor


def flow_losses(
    velocity: Velocity, example: Example, draw: Draw, shifts: Shifts, guidance: Guidance | None = None
) -> Losses:
    """Returns the video's and the audio's mean squared error on the velocity, over the generated rows."""
    clean, masks, sigmas = example.latents, example.masks, draw.sigmas(shifts)
    conditions, noise = draw_noise(draw.seed, clean.clip_shape(), example.conditions)
    video_mask, audio_mask = (torch.ones(()) if mask is None else mask for mask in masks)
    noisy = Latents(
        torch.lerp(clean.video, noise.video, (sigmas.video * video_mask).clamp(min=1 - CONDITION_TIMESTEP)),
        torch.lerp(clean.audio, noise.audio, sigmas.audio * audio_mask),
    )
    targets = [data - drawn for data, drawn in zip(clean, noise, strict=True)]
    if guidance is not None and draw.level >= _LEAST_GUIDED_LEVEL:
        with torch.no_grad():
            unguided = velocity(noisy, sigmas, guidance.empty_prompt, conditions, masks).to("cpu")
        targets = [u + guidance.scale * (v - u) for u, v in zip(unguided, targets, strict=True)]

    predicted = velocity(noisy, sigmas, example.text, conditions, masks)
    weights = video_mask, audio_mask if example.has_sound else torch.zeros(())
    return Losses(*map(_mean_squared_error, predicted, targets, weights))


def _mean_squared_error(predicted: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    errors = (predicted.float() - target.to(predicted.device)).square()
    counted = (mask > 0).to(errors).expand_as(errors)
    return (errors * counted).sum() / counted.sum().clamp(min=1)
