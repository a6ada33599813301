"""A small FlowGRPO run, and its reward's gain on fixed seeds beside a control with shuffled rewards."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch

from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.sampler_settings import SamplerSettings
from comfyui_h3.h3.models.dit import DiT
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.training.iteration import Score, Trainer
from comfyui_h3.h3.training.learner import Learner
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.training.plan import Draw, plan_iteration
from comfyui_h3.h3.training.policy import Policy
from comfyui_h3.h3.training.rollouts import Rollout, roll_out
from comfyui_h3.h3.training.rows import Row
from comfyui_h3.h3.training.settings import Settings

SETTINGS = Settings(iterations=15, groups=2, group_size=8, steps=2, rank=8, learning_rate=1e-2)
SIZE = {"width": 64, "height": 32, "frames": 5}
ROWS = [Row("", prompt) for prompt in ("A kite.", "A boat.", "Rain.", "A bell.")]
EVALUATION_CLIPS = 32
CONTEXT = Context(torch.device("cpu"), torch.float32)

Scoring = Callable[[Sequence[Rollout]], list[Score]]


class Gain(NamedTuple):
    before: float
    after: float
    sd: float  # of the evaluation clips' rewards before training

    @property
    def in_sd(self) -> float:
        return (self.after - self.before) / self.sd

    def __str__(self) -> str:
        return f"{self.before:.4f} → {self.after:.4f} ({self.in_sd:+.1f} sd)"


def latent_reward(latents: Latents) -> float:
    return (latents.video[:, :3].mean() + latents.audio[:, :4].mean()).item()


def latent_scores(rollouts: Sequence[Rollout]) -> list[Score]:
    return [Score(latent_reward(rollout.latents), {}) for rollout in rollouts]


def shuffled(scorer: Scoring, seed: int) -> Scoring:
    order = random.Random(seed)
    return lambda rollouts: order.sample(scorer(rollouts), len(rollouts))


def build_trainer(networks: Networks, settings: Settings, scorer: Scoring, store: Store) -> Trainer:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        dit = DiT(networks.dit.config).requires_grad_(False)
    learner = Learner(dit, settings, CONTEXT.device)
    policy = Policy(dit, learner.adapter, SamplerSettings(settings.steps), CONTEXT.device)
    prompts = [networks.encode(CONTEXT, policy, row, SIZE, store) for row in ROWS]
    return Trainer(policy, learner, settings, prompts.__getitem__, scorer)


def gain(
    networks: Networks, settings: Settings, scorer: Scoring, store: Store, is_control: bool = False
) -> Gain:
    trainer = build_trainer(
        networks, settings, shuffled(scorer, settings.seed) if is_control else scorer, store
    )
    # Without a window these are plain Euler samples, from seeds that training never draws.
    draws = [Draw(0, seed, seed, seed % len(ROWS), seed, seed, range(0)) for seed in range(EVALUATION_CLIPS)]

    def evaluate() -> list[float]:
        return [
            score.total for score in scorer(list(roll_out(trainer.policy, settings, draws, trainer.prompt_of)))
        ]

    before = evaluate()
    for iteration in range(1, settings.iterations + 1):
        trainer.iterate(plan_iteration(settings, iteration, len(ROWS)))
    return Gain(fmean(before), fmean(evaluate()), stdev(before))
