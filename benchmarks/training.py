"""Whether FlowGRPO learns: a reward's gain on fixed seeds, beside a control whose rewards are shuffled.

    python -m benchmarks.training [REWARD] [--seeds N] [--set NAME=VALUE ...] [--only trained|shuffled]

`sharpness`, `motion` and the object's `height` are taken on the demo model's decoded frames. `latent` is a
mean of the latents of a tiny random model.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.training.grpo.built_in import motion, sharpness
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.weights.demo import DEMO_MODEL
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.tiny import ensure_tiny
from comfyui_h3.harness.training import DEMO, EVALUATION_CLIPS, TINY, frame_scores, gain, height, latent_scores

FRAME_REWARDS = {"sharpness": sharpness, "motion": motion, "height": height}
RUNS = "trained", "shuffled"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reward", nargs="?", default="sharpness", choices=[*FRAME_REWARDS, "latent"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="such as learning_rate=0.01")
    parser.add_argument("--only", choices=RUNS)
    parser.add_argument("--model", type=Path, default=DEMO_MODEL)
    options = parser.parse_args()
    changes = {name: json.loads(value) for name, value in (text.split("=") for text in options.set)}
    with tempfile.TemporaryDirectory() as scratch:
        is_latent, store = options.reward == "latent", Store(Path(scratch, "kept"), print)
        model, problem = (ensure_tiny(Path(scratch, "tiny")), TINY) if is_latent else (options.model, DEMO)
        networks = Networks.open(CheckpointFolder(model), False)
        scorer = latent_scores if is_latent else frame_scores(networks, FRAME_REWARDS[options.reward])
        print(
            f"{options.reward} on {EVALUATION_CLIPS} fixed seeds, with {replace(problem.settings, **changes)}"
        )
        for seed in range(options.seeds):
            seeded = problem._replace(settings=replace(problem.settings, seed=seed, **changes))
            for name in [options.only] if options.only else RUNS:
                print(
                    f"seed {seed}, {name:9}{gain(networks, seeded, scorer, store, name == 'shuffled')}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
