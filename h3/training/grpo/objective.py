"""GRPO's mathematics: sampling steps that add noise, their log-probabilities, advantages and the loss."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...diffusion.latents import Latents
from ...diffusion.solvers import History, Move, euler
from ..plan import derive_seed

_SPREAD_FLOOR = 1e-4
_MAX_ADVANTAGE = 5


class Transition(NamedTuple):
    """The Gaussian from which a noisy step draws one stream's next latent: `mean` + `spread` · N(0, I)."""

    mean: Tensor
    spread: float
    is_scaled: bool  # CPS leaves its log-probability unscaled, which weighs all steps alike

    def log_prob(self, reached: Tensor) -> Tensor:
        """Returns the log-probability that the step reaches a given latent, as a mean over the elements."""
        miss = (reached - self.mean).square().mean()
        if not self.is_scaled:
            return -miss
        return -miss / (2 * self.spread**2) - math.log(self.spread * math.sqrt(2 * math.pi))

    def divergence(self, other: "Transition") -> Tensor:
        return (self.mean - other.mean).square().mean() / (2 * self.spread**2)


def cps(move: Move, level: float) -> Transition:
    """Returns the Gaussian of a coefficients-preserving sampling (CPS) step, for exploration in training.

    Fresh noise replaces some predicted noise, at the same total.
    """
    sigma, angle = move.sigmas[move.step + 1], level * math.pi / 2
    clean = move.latent + move.sigma * move.velocity
    mean = (1 - sigma) * clean + sigma * math.cos(angle) * _predicted_noise(move)
    return Transition(mean, sigma * math.sin(angle), is_scaled=False)


def sde(move: Move, level: float) -> Transition:
    """Returns the Gaussian of an Euler-Maruyama step of the SDE that has the flow's marginals."""
    stride = move.sigma - move.sigmas[move.step + 1]
    # The diffusion is infinite at pure noise, so the first step borrows the second level.
    variance = level**2 * move.sigma / (1 - min(move.sigma, move.sigmas[1])) * stride
    mean = euler(move)[0] - variance / (2 * move.sigma) * _predicted_noise(move)
    return Transition(mean, math.sqrt(variance), is_scaled=True)


def _predicted_noise(move: Move) -> Tensor:
    return move.latent - (1 - move.sigma) * move.velocity


TRANSITIONS = {"cps": cps, "sde": sde}


class Jump(NamedTuple):
    """A record of one stream's noisy step, in float32 on the CPU: its start, end and log-probability."""

    before: Tensor
    after: Tensor
    log_prob: Tensor


@dataclass
class Explorer:
    """A solver for reward training, which adds noise and records its steps in a window, and else is Euler."""

    noise: str
    level: float
    window: range
    seed: int
    trajectory: dict[int, list[Jump]] = field(default_factory=dict)  # by step, and then by stream

    def __call__(self, move: Move) -> tuple[Tensor, History]:
        if move.step not in self.window:
            return euler(move)
        transition = TRANSITIONS[self.noise](move, self.level)
        generator = torch.Generator("cpu").manual_seed(derive_seed(self.seed, move.stream, move.step))
        fresh = torch.randn(move.latent.shape, generator=generator).to(move.latent.device)
        after = transition.mean + transition.spread * fresh
        jump = Jump(move.latent.cpu(), after.cpu(), transition.log_prob(after).cpu())
        # A step that is retried replaces what it had recorded.
        self.trajectory.setdefault(move.step, [])[Latents._fields.index(move.stream) :] = [jump]
        return after, ()


def group_advantages(scores: Sequence[float], group_size: int) -> list[float]:
    """Returns how far each score is above its group's mean, in standard deviations of all the scores."""
    groups = torch.tensor(scores, dtype=torch.float64).view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(correction=0) + _SPREAD_FLOOR)
    return advantages.clamp(-_MAX_ADVANTAGE, _MAX_ADVANTAGE).flatten().tolist()


def joint(streams: Iterable[Tensor]) -> Tensor:
    """Averages a value over picture and sound, so both count alike. By size, the sound would be under 4%."""
    return torch.stack(list(streams)).mean()


def clipped_loss(log_ratio: Tensor, advantage: float, clip_range: float) -> Tensor:
    ratio = log_ratio.exp()
    return torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip_range, 1 + clip_range))
