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
    """A clip that was sampled for training, with all that is needed to replay its noisy steps."""

    plan: RolloutPlan
    prompt: Prompt
    noised: Sequence[Condition]  # as every forward saw them
    trajectory: dict[int, list[Jump]]
    latents: Latents  # the finished clip

    def log_prob(self, step: int) -> Tensor:
        return joint(jump.log_prob for jump in self.trajectory[step])


def roll_out(
    policy: Policy, settings: RewardSettings, plans: Iterable[RolloutPlan], prompt_of: Callable[[int], Prompt]
) -> Iterator[Rollout]:
    """Samples a training clip (a rollout) for each plan. The result does not depend on the plans before it."""
    lead_in: State

    def keep_lead_in(step: Step) -> None:
        nonlocal lead_in
        if step.done == plan.window.start:
            lead_in = step.state

    # A group's rollouts share their starting noise, and so all the steps before the window.
    for (seed, row), group in groupby(plans, lambda plan: (plan.start_seed, plan.row)):
        prompt = prompt_of(row)
        job, lead_in = _begin(policy, prompt, seed)
        for plan in group:
            explorer = Explorer(settings.noise, settings.noise_level, plan.window, plan.seed)
            denoiser = Denoiser(_PolicyEngine(policy, plan.window, keep_lead_in))
            latents = denoiser.run(job, lead_in, explorer).to("cpu")
            yield Rollout(plan, prompt, job.start.conditions, explorer.trajectory, latents)


def sample_plainly(policy: Policy, prompt: Prompt, seed: int) -> Latents:
    """Samples the clip that generation would make with the LoRA as it is now, without noisy steps."""
    denoiser = Denoiser(_PolicyEngine(policy, range(0), lambda step: None))
    return denoiser.run(*_begin(policy, prompt, seed)).to("cpu")


def _begin(policy: Policy, prompt: Prompt, seed: int) -> tuple[Job, State]:
    job = Job(replace(policy.sampler, seed=seed), prompt.text, prompt.conditions, Latents.empty(prompt.shape))
    return job, State(0, job.start.latents.to(policy.device))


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
