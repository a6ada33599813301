"""`make demo-model`: trains the demo model again, on one core. The same command goes on where it stopped.

The diffusion model has 4 blocks of width 192, and trains for 14,000 steps on the small canvas and 5,400 on
both. `--start` runs only the latter, and the upscaler's 1,000. The VAEs are mostly set by construction, and the
text encoder gives each token a fixed random state. The background is finely woven because the health report
weighs seams against a picture's own detail.
"""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path

import torch

from comfyui_h3.h3.weights.demo import DEMO_MODEL

from .build import Steps, add_large_canvas, build

if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=Path, metavar="DIR", help="a demo model to teach only the large canvas")
    start = parser.parse_args().start
    torch.set_num_threads(1)  # more would add up in another order, and gain little at this size
    torch.set_flush_denormal(True)
    run = build if start is None else partial(add_large_canvas, start)
    run(DEMO_MODEL, Path("build/demo-model"), partial(print, flush=True), Steps())
