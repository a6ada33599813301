"""One iteration of FlowGRPO: sample groups, score them, and move towards the better clips of each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.memory import is_out_of_memory, release_memory
from ...base.reporting import Progress, no_progress
from ...base.splitting import split_evenly
from ...diffusion.latents import Condition, Latents
from ...diffusion.sampling import State, Step
from ...diffusion.schedule import Sigmas
from ...diffusion.solvers import Move
from ...distributed.ranks import Ranks
from ...pipeline.sample.denoiser import Denoiser, Engine, Job, Loop
from ..checkpoint import Learner
from ..plan import RolloutPlan
from ..policy import Policy, Prompt
from ..settings import RewardSettings
from .objective import TRANSITIONS, Explorer, Jump, Transition, clipped_loss, group_advantages, joint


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
    """An adapter that lets the sampling loop run the model in training.

    Runs resume by iterations, so steps need no identity.
    """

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


class Score(NamedTuple):
    total: float
    parts: dict[str, float]  # each reward, before its weight


class Replayed(NamedTuple):
    loss: float
    log_ratio: float
    kl: float


class Outcome(NamedTuple):
    """The results of one GRPO iteration: all ranks' figures for each rollout, in the plans' order."""

    log_probs: list[list[float]]  # for each step of the window
    scores: list[Score]
    advantages: list[float]
    metrics: dict[str, float]


def runs_in_lockstep(settings: RewardSettings, ranks: int) -> bool:
    """Says whether all ranks make equally many forwards and backwards in each part of an iteration."""
    size, updates = settings.group_size, settings.updates
    paces = {
        (len({index // size for index in own}), *sorted(index % updates for index in own))
        for own in split_evenly(range(settings.rollouts), ranks)
    }
    return len(paces) == 1


@dataclass(frozen=True)
class Trainer:
    policy: Policy
    learner: Learner
    settings: RewardSettings
    prompt_of: Callable[[int], Prompt]  # by the dataset's row
    scorer: Callable[[Sequence[Rollout]], list[Score]]
    ranks: Ranks = field(default_factory=Ranks)

    def iterate(self, plans: Sequence[RolloutPlan], progress: Progress = no_progress) -> Outcome:
        settings = self.settings
        own = split_evenly(range(len(plans)), self.ranks.count)[self.ranks.rank]
        rollouts, work = [], 2 * len(own)
        for rollout in roll_out(self.policy, settings, plans[own.start : own.stop], self.prompt_of):
            rollouts.append(rollout)
            progress(len(rollouts), work)
        scores = [Score(*score) for score in self._of_all(self.scorer(rollouts))]
        advantages = group_advantages([score.total for score in scores], settings.group_size)

        updates: list[list[Replayed]] = []
        norms, done = [], len(own)
        for update in range(settings.updates):
            batch = range(update, settings.rollouts, settings.updates)  # some of every group
            replayed = []
            for index, rollout in zip(own, rollouts, strict=True):
                if index in batch:
                    replayed += self.add_gradient(rollout, advantages[index], 1 / len(batch))
                    done += 1
                    progress(done, work)
            updates.append([Replayed(*step) for step in self._of_all(replayed)])
            self.ranks.add_up(self.learner.gradients())
            norms.append(self.learner.step())
        log_probs = self._of_all([[r.log_prob(step).item() for step in r.plan.window] for r in rollouts])
        return Outcome(log_probs, scores, advantages, self._metrics(scores, advantages, updates, norms))

    def add_gradient(self, rollout: Rollout, advantage: float, fraction: float) -> list[Replayed]:
        """Adds one rollout's gradient, times its `fraction` of the batch, so that any split adds up."""
        policy, settings, replayed = self.policy, self.settings, []
        for step, jumps in rollout.trajectory.items():
            with torch.no_grad():
                plain = replay(policy, settings, rollout, step, with_lora=False) if settings.kl_weight else None
            with torch.enable_grad():
                now = replay(policy, settings, rollout, step)
                reached = (jump.after.to(policy.device) for jump in jumps)
                log_prob = joint(map(Transition.log_prob, now, reached))
                log_ratio = log_prob - rollout.log_prob(step).to(policy.device)
                loss, kl = clipped_loss(log_ratio, advantage, settings.clip_range), torch.zeros(())
                if plain is not None:
                    kl = joint(map(Transition.divergence, now, plain))
                    loss = loss + settings.kl_weight * kl
                # For each step, since one graph over the window would keep every step's activations.
                (loss * fraction / len(rollout.trajectory)).backward()
            replayed.append(Replayed(loss.item(), log_ratio.item(), kl.item()))
        return replayed

    def _of_all(self, own: Sequence[object]) -> list[Any]:
        return [value for split in self.ranks.gather(own) for value in split]

    def _metrics(
        self, scores: list[Score], advantages: list[float], updates: list[list[Replayed]], norms: list[float]
    ) -> dict[str, float]:
        totals = [score.total for score in scores]
        steps = [step for update in updates for step in update]
        return {
            "reward": fmean(totals),
            "reward_sd": pstdev(totals),
            **{f"reward/{name}": fmean(score.parts[name] for score in scores) for name in scores[0].parts},
            "advantage": fmean(map(abs, advantages)),
            "loss": fmean(step.loss for step in steps),
            **({"kl": fmean(step.kl for step in steps)} if self.settings.kl_weight else {}),
            "clipped": fmean(abs(step.log_ratio) > self.settings.clip_range for step in steps),
            "replay_error": max(abs(step.log_ratio) for step in updates[0]),
            "gradient_norm": fmean(norms),
        }
