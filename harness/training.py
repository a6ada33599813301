"""A small FlowGRPO run, and its reward's gain on fixed seeds beside a control with shuffled rewards."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
import torch

from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames, to_levels
from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.data.prompts import Row
from comfyui_h3.h3.training.grpo.iteration import Rollout, Score, Trainer, roll_out
from comfyui_h3.h3.training.grpo.rewards import DecodedClip
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.training.plan import RolloutPlan, plan_iteration
from comfyui_h3.h3.training.policy import Policy
from comfyui_h3.h3.training.settings import RewardSettings
from comfyui_h3.h3.weights.demo import HEIGHT, WIDTH, DemoScene

EVALUATION_CLIPS = 32
CONTEXT = Context(torch.device("cpu"), torch.float32)

Scoring = Callable[[Sequence[Rollout]], list[Score]]


class Problem(NamedTuple):
    rows: list[Row]
    size: dict[str, int]
    settings: RewardSettings
    has_own_weights: bool


# The tiny checkpoint's own weights are made so sensitive that even the control would wander by 2 to 4 sd.
TINY = Problem(
    [Row("", prompt) for prompt in ("A kite.", "A boat.", "Rain.", "A bell.")],
    {"width": 64, "height": 32, "frames": 5},
    RewardSettings(iterations=15, groups=2, group_size=8, steps=2, rank=8, learning_rate=1e-2),
    has_own_weights=False,
)
# One prompt, so that the standard deviation is the seeds', which is all that a LoRA can act on.
DEMO = Problem(
    [Row("", DemoScene("green", "ball", "right").prompt())],
    {"width": WIDTH, "height": HEIGHT, "frames": 5},
    RewardSettings(iterations=14, groups=2, learning_rate=1.5e-3),
    has_own_weights=True,
)


class Gain(NamedTuple):
    before: float
    after: float
    sd: float  # of the evaluation clips' rewards before training

    @property
    def in_sd(self) -> float:
        return (self.after - self.before) / self.sd

    def __str__(self) -> str:
        return f"{self.before:.4g} → {self.after:.4g} ({self.in_sd:+.1f} sd)"


def latent_reward(latents: Latents) -> float:
    return (latents.video[:, :3].mean() + latents.audio[:, :4].mean()).item()


def latent_scores(rollouts: Sequence[Rollout]) -> list[Score]:
    return [Score(latent_reward(rollout.latents), {}) for rollout in rollouts]


def height(clip: DecodedClip) -> float:
    """Of the demo's object, from 0 to 1. Unlike sharpness, it gains nothing from damage to the picture."""
    rows = (clip.frames.max(3) > 128).sum((0, 2))
    return float(np.average(np.linspace(1, 0, len(rows)), weights=rows)) if rows.any() else 0.0


def shuffled(scorer: Scoring, seed: int) -> Scoring:
    order = random.Random(seed)
    return lambda rollouts: order.sample(scorer(rollouts), len(rollouts))


def build_trainer(networks: Networks, problem: Problem, scorer: Scoring, store: Store) -> Trainer:
    settings = problem.settings
    if problem.has_own_weights:
        dit = networks.dit.load(CONTEXT.device, CONTEXT.dtype)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            dit = DiT(networks.dit.config).requires_grad_(False)
    learner = Learner(dit, settings, CONTEXT.device)
    policy = Policy(dit, learner.adapter, SamplerSettings(settings.steps), CONTEXT.device)
    prompts = [networks.encode(CONTEXT, policy, row, problem.size, store) for row in problem.rows]
    return Trainer(policy, learner, settings, prompts.__getitem__, scorer)


def gain(networks: Networks, problem: Problem, scorer: Scoring, store: Store, is_control: bool = False) -> Gain:
    settings, rows = problem.settings, len(problem.rows)
    trainer = build_trainer(networks, problem, shuffled(scorer, settings.seed) if is_control else scorer, store)
    # Without a window these are plain Euler samples, from seeds that training never draws.
    plans = [RolloutPlan(0, seed, seed, seed % rows, seed, seed, range(0)) for seed in range(EVALUATION_CLIPS)]

    def evaluate() -> list[float]:
        return [
            score.total for score in scorer(list(roll_out(trainer.policy, settings, plans, trainer.prompt_of)))
        ]

    before = evaluate()
    for iteration in range(1, settings.iterations + 1):
        trainer.iterate(plan_iteration(settings, iteration, rows))
    return Gain(fmean(before), fmean(evaluate()), stdev(before))


def frame_scores(networks: Networks, reward: Callable[[DecodedClip], float]) -> Scoring:
    """Leaves the sound undecoded, which would take most of the time."""
    vae = networks.vaes[0].load(CONTEXT.device)

    def score(latents: Latents) -> Score:
        frames = np.stack([to_levels(frame) for frame in decode_frames(vae.decode_window, latents.video)])
        return Score(reward(DecodedClip("", {}, frames, np.zeros((2, 0), np.float32), latents)), {})

    return lambda rollouts: [score(rollout.latents) for rollout in rollouts]
