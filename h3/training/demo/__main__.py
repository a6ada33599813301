"""`make demo-model`: trains the demo model again, on one core. The same command goes on where it stopped."""

import argparse
import sys
from pathlib import Path

import torch

from ...weights.demo import DEMO_MODEL
from .build import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEMO_MODEL, help="default: the model in the pack")
    parser.add_argument("--work", type=Path, default=Path("build/demo-model"), help="default: %(default)s")
    options = parser.parse_args()
    torch.set_num_threads(1)  # more would add up in another order, and gain little at this size
    torch.set_flush_denormal(True)
    build(options.out, options.work, lambda line: print(line, file=sys.stderr, flush=True))


if __name__ == "__main__":
    main()
