"""What the solvers, sparse attention and int8 cost in accuracy, on the demo model's latents.

python -m benchmarks.demo_accuracy [--clips N]

Each figure is a median relative error. Solvers are compared with 200 Euler steps on clips of 39 frames. int8
weights and sparse attention are compared with the exact model on half as many clips, of 107 frames at 20 steps.
Sparse attention is comfy-kitchen's reference, forced on at 740 rows with padded heads.
"""

import argparse
from pathlib import Path

from comfyui_h3.h3.diffusion.schedule import SPACINGS, SamplerSettings
from comfyui_h3.h3.diffusion.solvers import ODE_SOLVERS
from comfyui_h3.h3.weights.demo import DEMO_MODEL, FRAMES
from comfyui_h3.harness.demo_accuracy import Sampler, errors, sparse
from comfyui_h3.harness.demo_checks import SHORT

REFERENCE_STEPS = 200
FORWARDS = 8, 10, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--model", type=Path, default=DEMO_MODEL)
    options = parser.parse_args()

    def cell(clips: list, references: list) -> str:
        return "{:.4f} / {:.4f}".format(*errors(clips, references))

    sampler = Sampler(options.model, options.clips, SHORT)
    reference = sampler.sample(SamplerSettings(REFERENCE_STEPS))
    print(
        f"Video / audio error against {REFERENCE_STEPS} Euler steps at {SHORT} frames, by {FORWARDS} forwards"
    )
    for solver in ODE_SOLVERS:
        for spacing in SPACINGS:
            runs = (
                sampler.sample(SamplerSettings(steps, solver=solver, spacing=spacing)) for steps in FORWARDS
            )
            print(f"{solver}, {spacing}:", " | ".join(cell(run, reference) for run in runs), flush=True)

    sampler, usual = Sampler(options.model, options.clips // 2, FRAMES), SamplerSettings()
    exact = sampler.sample(usual)
    print(f"Against the exact model at {FRAMES} frames, both by {usual.steps} Euler steps")
    cases = {
        "int8 weights": sampler.int8(False),
        "int8 weights and inputs": sampler.int8(True),
        "sparse": sparse,
    }
    for name, runtime_at in cases.items():
        print(f"{name}: {cell(sampler.sample(usual, runtime_at), exact)}", flush=True)


if __name__ == "__main__":
    main()
