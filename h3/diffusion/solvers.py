"""Solvers: how one stream goes from its noise level to the next, given this forward's velocity."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # the command line reads the solvers' names before it imports torch
    from torch import Tensor

# All that a solver keeps between the steps of one stream. It is saved with them, so a resume is exact.
History = tuple["Tensor", ...]

_ORDER = 3  # velocities that a prediction rests on


class Move(NamedTuple):
    """The input to one solver step, for video or for audio. Its float32 tensors are never written to."""

    stream: str  # "video" or "audio"
    sigmas: Sequence[float]  # the stream's whole schedule
    step: int  # this move goes from sigmas[step] to sigmas[step + 1]
    latent: "Tensor"
    velocity: "Tensor"
    history: History
    noise: "Tensor | None" = None  # fresh at each step, for a solver that takes any
    mask: "Tensor | None" = None  # each row's share of the stream's noise level, where not all have the whole

    @property
    def sigma(self) -> float:
        return self.sigmas[self.step]

    @property
    def estimate(self) -> "Tensor":
        """The fully denoised latent, as the model predicts it at this step."""
        return self.latent + self.sigma * self.velocity


# Gives the stream's next latent and its next history.
Solver = Callable[[Move], tuple["Tensor", History]]


def euler(move: Move) -> tuple["Tensor", History]:
    return move.latent + (move.sigma - move.sigmas[move.step + 1]) * move.velocity, ()


def adams(move: Move) -> tuple["Tensor", History]:
    """Takes a variable-step Adams-Bashforth step, corrected by Adams-Moulton for free at the next forward."""
    sigmas, step = move.sigmas, move.step
    velocities = (move.velocity, *move.history)  # the newest first
    levels = [sigmas[step - age] for age in range(len(velocities))]
    latent = move.latent
    if move.history:
        # Take the last step again, now that the velocity at its end is known.
        predicted = _travel(velocities[1:], levels[1:], sigmas[step - 1], sigmas[step])
        latent = latent + (_travel(velocities, levels, sigmas[step - 1], sigmas[step]) - predicted)
    # No forward follows the last step to correct it, and the velocity bends most near σ = 0.
    if step == len(sigmas) - 2:
        return euler(move._replace(latent=latent))
    history = velocities[:_ORDER]
    return latent + _travel(history, levels[:_ORDER], sigmas[step], sigmas[step + 1]), history


def renoise(move: Move) -> tuple["Tensor", History]:
    """Jumps to the clean estimate, and adds fresh noise up to the next level, as ComfyUI's `lcm` does."""
    assert move.noise is not None
    level = move.sigmas[move.step + 1]
    return move.estimate.lerp(move.noise, level if move.mask is None else level * move.mask), ()


def ending_in_estimate(solver: Solver) -> Solver:
    """Wraps a solver for a run that stops early, so that its last step gives the picture's clean estimate."""

    def move_or_estimate(move: Move) -> tuple["Tensor", History]:
        if move.stream == "video" and move.step == len(move.sigmas) - 2:
            return move.estimate, ()
        return solver(move)

    return move_or_estimate


def _travel(velocities: History, levels: Sequence[float], start: float, end: float) -> "Tensor":
    """Computes a multistep solver's move between two noise levels, from a polynomial through velocities."""

    def weight(level: float) -> float:
        first, middle, last = (
            math.prod((sigma - other) / (level - other) for other in levels if other != level)
            for sigma in (start, (start + end) / 2, end)
        )
        return (start - end) * (first + 4 * middle + last) / 6  # Simpson's rule, exact up to cubics

    terms = (weight(level) * velocity for level, velocity in zip(levels, velocities, strict=True))
    return sum(terms, start=next(terms))


EULER, RENOISE = "euler", "renoise"
ODE_SOLVERS: dict[str, Solver] = {EULER: euler, "adams": adams}  # which add no noise, and aim at one clip
SOLVERS = ODE_SOLVERS | {RENOISE: renoise}
