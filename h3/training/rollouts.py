"""Sampling clips through the one denoise loop, and taking their noisy steps again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from ..latents import Condition, Latents
from ..sampling import State, Step, denoise, start
from ..schedule import Sigmas
from ..solvers import Move
from .noisy_steps import TRANSITIONS, Explorer, Jump, Transition
from .objective import joint
from .plan import Draw
from .policy import Policy, Prompt
from .settings import Settings


@dataclass(frozen=True, eq=False)
class Rollout:
    draw: Draw
    prompt: Prompt
    noised: Sequence[Condition]  # as every forward saw them
    trajectory: dict[int, list[Jump]]
    latents: Latents  # the finished clip

    def log_prob(self, step: int) -> Tensor:
        return joint(jump.log_prob for jump in self.trajectory[step])


def roll_out(
    policy: Policy, settings: Settings, draws: Iterable[Draw], prompt_of: Callable[[int], Prompt]
) -> Iterator[Rollout]:
    """Any of an iteration's draws, in any order: each gives the same rollout whatever came before it."""
    for (seed, row), members in groupby(draws, lambda draw: (draw.start_seed, draw.row)):
        group = _Group(policy, settings, prompt_of(row), seed)
        yield from map(group.roll_out, members)


class _Group:
    """Its clips start from the same noise, so the steps before the window are taken once for them all."""

    def __init__(self, policy: Policy, settings: Settings, prompt: Prompt, seed: int) -> None:
        self._policy, self._settings, self._prompt = policy, settings, prompt
        recipe = replace(policy.recipe, seed=seed)
        noise, self._noised, _ = start(recipe, Latents.empty(prompt.shape), prompt.conditions)
        self._lead_in = State(0, noise.to(policy.device))

    def roll_out(self, draw: Draw) -> Rollout:
        policy, prompt = self._policy, self._prompt

        def predict(latents: Latents, sigmas: Sigmas) -> Latents:
            # A GPU picks its kernels by whether a gradient is wanted, and the replay must round alike.
            with torch.set_grad_enabled(policy.schedule.index(sigmas) in draw.window):
                velocity = policy.velocity(latents, sigmas, prompt.text, self._noised)
            return Latents(*(stream.detach() for stream in velocity))

        def keep_lead_in(step: Step) -> None:
            if step.done == draw.window.start:
                self._lead_in = step.state

        explorer = Explorer(self._settings.noise, self._settings.noise_level, draw.window, draw.seed)
        latents = denoise(predict, self._lead_in, policy.schedule, keep_lead_in, explorer)
        return Rollout(draw, prompt, self._noised, explorer.trajectory, latents.to("cpu"))


def replay(
    policy: Policy, settings: Settings, rollout: Rollout, step: int, with_lora: bool = True
) -> list[Transition]:
    """Where the policy would now send each stream from the point that the rollout had reached."""
    before = Latents(*(jump.before for jump in rollout.trajectory[step])).to(policy.device)
    velocity = policy.velocity(before, policy.schedule[step], rollout.prompt.text, rollout.noised, with_lora)
    streams = zip(Latents._fields, zip(*policy.schedule, strict=True), before, velocity, strict=True)
    return [
        TRANSITIONS[settings.noise](Move(name, sigmas, step, x, v.float(), ()), settings.noise_level)
        for name, sigmas, x, v in streams
    ]
