"""The draw order and the joint denoise loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch

from .errors import H3Error
from .geometry import AUDIO_CHANNELS, ClipShape
from .latents import Condition, Latents
from .packing import CONDITION_TIMESTEP, audio_from_rows
from .schedule import Sigmas, check_seed

# The velocity, clean minus noise, of both streams at their noise levels.
Predict = Callable[[Latents, Sigmas], Latents]


class Step(NamedTuple):
    done: int
    latents: Latents
    estimate: Latents  # the clean clip, as this step's forward saw it


def draw_noise(seed: int, shape: ClipShape, conditions: Sequence[Condition]) -> tuple[list[Condition], Latents]:
    """The conditions with their trace of noise, and the clip's starting noise, in the reference's order."""
    check_seed(seed)
    generator = torch.Generator("cpu").manual_seed(seed)

    def draw(size: Sequence[int]) -> torch.Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    noised = []
    for condition in sorted(conditions, key=lambda condition: condition.frame is None):  # as packed
        if condition.video is not None:
            clean = condition.video.to("cpu", torch.float32)
            condition = replace(condition, video=torch.lerp(draw(clean.shape), clean, CONDITION_TIMESTEP))
        noised.append(condition)
    video = draw(shape.video_latent)
    audio = audio_from_rows(draw((2 * shape.audio_latent[-1], AUDIO_CHANNELS)))
    return noised, Latents(video, audio)


def denoise(
    predict: Predict,
    latents: Latents,
    schedule: Sequence[Sigmas],
    on_step: Callable[[Step], None] = lambda step: None,
) -> Latents:
    """Euler steps in float32, each stream on its own schedule. Conditions live inside `predict`."""
    for done, (now, after) in enumerate(pairwise(schedule), start=1):
        velocity = predict(latents, now)
        _check_finite(velocity, done)
        estimate = _advance(latents, velocity, now, Sigmas(0, 0))
        latents = _advance(latents, velocity, now, after)
        on_step(Step(done, latents, estimate))
    return latents


def _advance(latents: Latents, velocity: Latents, now: Sigmas, after: Sigmas) -> Latents:
    streams = zip(latents, velocity, now, after, strict=True)
    return Latents(*(x + (sigma - sigma_next) * v.float() for x, v, sigma, sigma_next in streams))


def _check_finite(velocity: Latents, step: int) -> None:
    broken = [name for name, stream in velocity._asdict().items() if not stream.isfinite().all()]
    if broken:
        raise H3Error(
            f"Sampling stopped at step {step}: the model gave NaN or infinity for the {' and '.join(broken)}. "
            "Likely causes: float16 compute (H3 needs bfloat16 or float32), an approximate attention "
            "kernel, a LoRA that is too strong, or damaged weights."
        )
