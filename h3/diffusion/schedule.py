"""The sampling schedule: the noise levels of the video and audio streams at each step."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..base.errors import H3Error

DEFAULT_STEPS = 20
MAX_STEPS = 1000
MAX_SEED = 2**64 - 1
DEFAULT_SPACING = "model"
_COSINE_SHIFT = 2 / 3  # the model's shifts of 12 and 3 then act as 8 and 2


class Sigmas(NamedTuple):
    """The video's and the audio's noise level: 1 is pure noise, 0 is clean. The DiT's timestep is 1 − σ."""

    video: float
    audio: float


class Shifts(NamedTuple):
    video: float = 12.0
    audio: float = 3.0


def check_steps(steps: int) -> None:
    if not 1 <= steps <= MAX_STEPS:
        raise H3Error(f"{steps} steps is out of range: use 1 to {MAX_STEPS}; {DEFAULT_STEPS} is usual.")


def check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise H3Error(f"A seed of {seed} is out of range: use 0 to {MAX_SEED}.")


def shifted(level: float, shift: float) -> float:
    return 1.0 if level == 1 else shift * level / (shift * level + 1 - level)  # rounding would miss pure noise


def _cosine(done: float) -> float:
    return shifted((1 + math.cos(math.pi * done)) / 2, _COSINE_SHIFT)


# From the fraction of the steps done to the fraction of the way left, before the streams' shifts.
# Both streams take the same fraction, so any spacing keeps to the pairs of levels the model was trained on.
SPACINGS: dict[str, Callable[[float], float]] = {DEFAULT_SPACING: lambda done: 1 - done, "cosine": _cosine}


def sigma_schedule(
    steps: int, shifts: Shifts, spacing: str = DEFAULT_SPACING, denoise: float = 1.0
) -> list[Sigmas]:
    """Returns the `steps` + 1 noise levels of a sampling run, over the last `denoise` of the way."""
    check_steps(steps)
    remaining = [denoise * SPACINGS[spacing](step / steps) for step in range(steps + 1)]
    return [Sigmas(*(shifted(level, shift) for shift in shifts)) for level in remaining]
