"""Prints the device memory of training at production size.

    python -m benchmarks.training_memory [--card GB] [--shapes N ...]

With `--card`, ComfyUI's default files are placed on a simulated card, which needs their tensor lists.
"""

import argparse
import tempfile
from pathlib import Path

from comfyui_h3.harness import production
from comfyui_h3.harness.sparse_files import write_default_set
from comfyui_h3.harness.training_card import finetuning_step
from comfyui_h3.harness.training_memory import SHAPES, learner_bytes, replay_peak, reserved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=float, metavar="GB", help="the memory that the card has free")
    parser.add_argument("--shapes", type=int, nargs="+", default=range(len(SHAPES)), help="by their index")
    parser.add_argument("--shared", type=Path, default=Path(__file__).resolve().parents[2] / "shared")
    options = parser.parse_args()
    shapes = [SHAPES[index] for index in options.shapes]
    for rank in 16, 32:
        print(f"LoRA of rank {rank}, with gradient and optimiser: {learner_bytes(rank) / 1e9:.1f} GB")
    if options.card:
        with tempfile.TemporaryDirectory() as models:
            write_default_set(options.shared, Path(models))
            for shape in shapes:
                held, peak, notes = finetuning_step(Path(models), shape, options.card)
                print(f"{shape}: {held / 1e9:.1f} GB held, {peak / 1e9:.1f} at the peak.", *notes, flush=True)
        return
    print(f"{'':34}{'rows':>8}{'step GB':>9}{'offloaded':>11}{'reserved':>10}")
    for shape in shapes:
        sizes = replay_peak(shape), replay_peak(shape, offload=True), reserved(shape)
        rows = shape.rows + production.TEXT_ROWS
        print(f"{shape!s:34}{rows:8,}", *(f"{size / 1e9:9.1f}" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
