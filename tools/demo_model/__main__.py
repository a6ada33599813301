"""`make demo-model`: trains the demo model again, on one core. The same command goes on where it stopped."""

from functools import partial
from pathlib import Path

import torch

from comfyui_h3.h3.weights.demo import DEMO_MODEL

from .build import build

if __name__ == "__main__":
    torch.set_num_threads(1)  # more would add up in another order, and gain little at this size
    torch.set_flush_denormal(True)
    build(DEMO_MODEL, Path("build/demo-model"), partial(print, flush=True))
