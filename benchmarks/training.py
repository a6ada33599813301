"""Whether FlowGRPO learns: a reward's gain on fixed seeds, beside a control whose rewards are shuffled.

    python -m benchmarks.training [REWARD] [--seeds N]

The model is the tiny checkpoint, so this shows that the method works, and nothing about real weights. Its DiT
gets PyTorch's default weights: its own are made to be so sensitive that even the control wanders by 2 to 4 sd.
REWARD is `brightness`, `sharpness` or `motion`, taken on decoded frames, or `latent`, which the tests run too.
"""

import argparse
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
import torch

from comfyui_h3.h3.checkpoints.folders import CheckpointFolder
from comfyui_h3.h3.checkpoints.tiny import write_tiny
from comfyui_h3.h3.decoding import decode_frames, to_levels
from comfyui_h3.h3.keeping.store import Store
from comfyui_h3.h3.latents import Latents
from comfyui_h3.h3.models.dit import DiT
from comfyui_h3.h3.recipe import Recipe
from comfyui_h3.h3.stages.context import Context
from comfyui_h3.h3.training.iteration import Score, Trainer
from comfyui_h3.h3.training.learner import Learner
from comfyui_h3.h3.training.measures import motion, sharpness
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.training.plan import Draw, plan_iteration
from comfyui_h3.h3.training.policy import Policy
from comfyui_h3.h3.training.rewards import Clip
from comfyui_h3.h3.training.rollouts import Rollout, roll_out
from comfyui_h3.h3.training.rows import Row
from comfyui_h3.h3.training.settings import Settings

SETTINGS = Settings(iterations=15, groups=2, group_size=8, steps=2, rank=8, learning_rate=1e-2)
SIZE = {"width": 64, "height": 32, "frames": 5}
ROWS = [Row("", prompt) for prompt in ("A kite.", "A boat.", "Rain.", "A bell.")]
EVALUATION_CLIPS = 32
FRAME_ITERATIONS = 60  # a reward behind a random VAE is slower to learn
FRAME_REWARDS = {"brightness": lambda clip: clip.frames.mean() / 255, "sharpness": sharpness, "motion": motion}
CONTEXT = Context(torch.device("cpu"), torch.float32)

Scorer = Callable[[Sequence[Rollout]], list[Score]]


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


def frame_scores(networks: Networks, name: str) -> Scorer:
    """Leaves the sound undecoded, which would take most of the time."""
    vae, reward = networks.vaes[0].load(CONTEXT.device), FRAME_REWARDS[name]

    def score(latents: Latents) -> Score:
        frames = np.stack([to_levels(frame) for frame in decode_frames(vae.decode_window, latents.video)])
        return Score(reward(Clip("", {}, frames, np.zeros((2, 0), np.float32), latents)), {})

    return lambda rollouts: [score(rollout.latents) for rollout in rollouts]


def shuffled(judge: Scorer, seed: int) -> Scorer:
    order = random.Random(seed)
    return lambda rollouts: order.sample(judge(rollouts), len(rollouts))


def build_trainer(networks: Networks, settings: Settings, judge: Scorer, store: Store) -> Trainer:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        dit = DiT(networks.dit.config).requires_grad_(False)
    learner = Learner(dit, settings, CONTEXT.device)
    policy = Policy(dit, learner.adapter, Recipe(settings.steps), CONTEXT.device)
    prompts = [networks.encode(CONTEXT, policy, row, SIZE, store) for row in ROWS]
    return Trainer(policy, learner, settings, prompts.__getitem__, judge)


def gain(networks: Networks, settings: Settings, judge: Scorer, store: Store, is_control: bool = False) -> Gain:
    trainer = build_trainer(networks, settings, shuffled(judge, settings.seed) if is_control else judge, store)
    # Without a window these are plain Euler samples, from seeds that training never draws.
    draws = [Draw(0, seed, seed, seed % len(ROWS), seed, seed, range(0)) for seed in range(EVALUATION_CLIPS)]

    def evaluate() -> list[float]:
        return [
            score.total for score in judge(list(roll_out(trainer.policy, settings, draws, trainer.prompt_of)))
        ]

    before = evaluate()
    for iteration in range(1, settings.iterations + 1):
        trainer.iterate(plan_iteration(settings, iteration, len(ROWS)))
    return Gain(fmean(before), fmean(evaluate()), stdev(before))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reward", nargs="?", default="brightness", choices=[*FRAME_REWARDS, "latent"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_tiny(tiny := Path(scratch, "tiny"))
        networks, store = Networks.open(CheckpointFolder(tiny), False), Store(Path(scratch, "kept"), print)
        judge: Scorer = latent_scores
        settings = SETTINGS
        if options.reward != "latent":
            judge, settings = (
                frame_scores(networks, options.reward),
                replace(SETTINGS, iterations=FRAME_ITERATIONS),
            )
        print(f"{options.reward} on {EVALUATION_CLIPS} fixed seeds, over {settings.iterations} iterations")
        for seed in range(options.seeds):
            for name, is_control in ("trained", False), ("shuffled", True):
                result = gain(networks, replace(settings, seed=seed), judge, store, is_control)
                print(f"seed {seed}, {name:9}{result}", flush=True)


if __name__ == "__main__":
    main()
