"""The noise levels of the two streams."""

from typing import NamedTuple

from .errors import H3Error

DEFAULT_STEPS = 20
MAX_STEPS = 1000
MAX_SEED = 2**64 - 1


class Sigmas(NamedTuple):
    """Each stream's noise level: 1 is pure noise, 0 is clean. The DiT's timestep is 1 − σ."""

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


def sigma_schedule(steps: int, shifts: Shifts) -> list[Sigmas]:
    """The `steps` + 1 levels that `steps` forwards pass through, from noise to clean."""
    check_steps(steps)
    remaining = [1 - step / steps for step in range(steps + 1)]
    return [Sigmas(*(k * q / (k * q + 1 - q) for k in shifts)) for q in remaining]
