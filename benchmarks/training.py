"""Whether FlowGRPO learns: a reward's gain on fixed seeds, beside a control whose rewards are shuffled.

    python -m benchmarks.training [REWARD] [--seeds N]

The model is the tiny checkpoint, so this shows that the method works, and nothing about real weights. Its DiT
gets PyTorch's default weights: its own are made to be so sensitive that even the control wanders by 2 to 4 sd.
REWARD is `brightness`, `sharpness` or `motion`, taken on decoded frames, or `latent`, which the tests run too.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.pipeline.decoding import decode_frames, to_levels
from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.training.iteration import Score
from comfyui_h3.h3.training.measures import motion, sharpness
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.training.rewards import DecodedClip
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.tiny import write_tiny
from comfyui_h3.harness.training import CONTEXT, EVALUATION_CLIPS, SETTINGS, Scoring, gain, latent_scores

FRAME_ITERATIONS = 60  # a reward behind a random VAE is slower to learn
FRAME_REWARDS = {"brightness": lambda clip: clip.frames.mean() / 255, "sharpness": sharpness, "motion": motion}


def frame_scores(networks: Networks, name: str) -> Scoring:
    """Leaves the sound undecoded, which would take most of the time."""
    vae, reward = networks.vaes[0].load(CONTEXT.device), FRAME_REWARDS[name]

    def score(latents: Latents) -> Score:
        frames = np.stack([to_levels(frame) for frame in decode_frames(vae.decode_window, latents.video)])
        return Score(reward(DecodedClip("", {}, frames, np.zeros((2, 0), np.float32), latents)), {})

    return lambda rollouts: [score(rollout.latents) for rollout in rollouts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reward", nargs="?", default="brightness", choices=[*FRAME_REWARDS, "latent"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_tiny(tiny := Path(scratch, "tiny"))
        networks, store = Networks.open(CheckpointFolder(tiny), False), Store(Path(scratch, "kept"), print)
        scorer: Scoring = latent_scores
        settings = SETTINGS
        if options.reward != "latent":
            scorer, settings = (
                frame_scores(networks, options.reward),
                replace(SETTINGS, iterations=FRAME_ITERATIONS),
            )
        print(f"{options.reward} on {EVALUATION_CLIPS} fixed seeds, over {settings.iterations} iterations")
        for seed in range(options.seeds):
            for name, is_control in ("trained", False), ("shuffled", True):
                result = gain(networks, replace(settings, seed=seed), scorer, store, is_control)
                print(f"seed {seed}, {name:9}{result}", flush=True)


if __name__ == "__main__":
    main()
