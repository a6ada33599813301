"""Sampling training's clips through the one denoiser, and replaying their noisy steps for the gradient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from ...base.memory import is_out_of_memory, release_memory
from ...diffusion.latents import Condition, Latents
from ...diffusion.sampling import State, Step
from ...diffusion.schedule import Sigmas
from ...diffusion.solvers import Move
from ...pipeline.sample.denoiser import Denoiser, Engine, Job, Loop
from ..plan import RolloutPlan
from ..policy import Policy, Prompt
from ..settings import RewardSettings
from .objective import TRANSITIONS, Explorer, Jump, Transition, joint


@dataclass(frozen=True, eq=False)
class Rollout:
    draw: RolloutPlan
    prompt: Prompt
    noised: Sequence[Condition]  # as every forward saw them
    trajectory: dict[int, list[Jump]]
    latents: Latents  # the finished clip

    def log_prob(self, step: int) -> Tensor:
        return joint(jump.log_prob for jump in self.trajectory[step])


def roll_out(
    policy: Policy, settings: RewardSettings, draws: Iterable[RolloutPlan], prompt_of: Callable[[int], Prompt]
) -> Iterator[Rollout]:
    """Samples a training clip (a rollout) for each draw. The result does not depend on the draws before it."""
    for (seed, row), members in groupby(draws, lambda draw: (draw.start_seed, draw.row)):
        group = _Group(policy, settings, prompt_of(row), seed)
        yield from map(group.roll_out, members)


def sample_plainly(policy: Policy, prompt: Prompt, seed: int) -> Latents:
    """Samples the clip that generation would make with the LoRA as it is now, without noisy steps."""
    job = Job(replace(policy.sampler, seed=seed), prompt.text, prompt.conditions, Latents.empty(prompt.shape))
    denoiser = Denoiser(_PolicyEngine(policy, range(0), lambda step: None))
    return denoiser.run(job, State(0, job.start.latents.to(policy.device))).to("cpu")


class _Group:
    """A sampler of one group's rollouts, which share their starting noise and all steps before the window."""

    def __init__(self, policy: Policy, settings: RewardSettings, prompt: Prompt, seed: int) -> None:
        self._policy, self._settings, self._prompt = policy, settings, prompt
        self._job = Job(
            replace(policy.sampler, seed=seed), prompt.text, prompt.conditions, Latents.empty(prompt.shape)
        )
        self._lead_in = State(0, self._job.start.latents.to(policy.device))

    def roll_out(self, draw: RolloutPlan) -> Rollout:
        def keep_lead_in(step: Step) -> None:
            if step.done == draw.window.start:
                self._lead_in = step.state

        explorer = Explorer(self._settings.noise, self._settings.noise_level, draw.window, draw.seed)
        denoiser = Denoiser(_PolicyEngine(self._policy, draw.window, keep_lead_in))
        latents = denoiser.run(self._job, self._lead_in, explorer)
        return Rollout(draw, self._prompt, self._job.start.conditions, explorer.trajectory, latents.to("cpu"))


@dataclass
class _PolicyEngine(Engine):
    """The DiT in training as the denoiser's `Engine`. Runs resume by iterations, so steps need no identity."""

    policy: Policy
    window: range
    on_step: Callable[[Step], None]

    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        def predict(latents: Latents, sigmas: Sigmas) -> Latents:
            # The replay must round alike, and kernels differ with the gradient and with low-memory mode.
            is_replayed = self.policy.schedule.index(sigmas) in self.window
            with torch.set_grad_enabled(is_replayed):
                velocity = self.policy.velocity(
                    latents, sigmas, job.text, job.start.conditions, low_memory=low_memory and not is_replayed
                )
            return Latents(*(stream.detach() for stream in velocity))

        return loop(predict, self.on_step)

    def is_out_of_memory(self, error: Exception) -> bool:
        return self.policy.is_alone and is_out_of_memory(error)

    def release(self) -> None:
        release_memory(self.policy.device)


def replay(
    policy: Policy, settings: RewardSettings, rollout: Rollout, step: int, with_lora: bool = True
) -> list[Transition]:
    """Replays one step of a rollout with the current weights, and returns each stream's transition."""
    before = Latents(*(jump.before for jump in rollout.trajectory[step])).to(policy.device)
    velocity = policy.velocity(before, policy.schedule[step], rollout.prompt.text, rollout.noised, with_lora)
    streams = zip(Latents._fields, zip(*policy.schedule, strict=True), before, velocity, strict=True)
    return [
        TRANSITIONS[settings.noise](Move(name, sigmas, step, x, v.float(), ()), settings.noise_level)
        for name, sigmas, x, v in streams
    ]
