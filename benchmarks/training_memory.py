"""Prints the device memory of training at production size."""

from comfyui_h3.h3.training.settings import Settings
from comfyui_h3.harness import production
from comfyui_h3.harness.training_memory import SHAPES, learner_bytes, replay_peak, reserved


def main() -> None:
    print(f"LoRA of rank {Settings().rank}, with gradient and optimiser: {learner_bytes() / 1e9:.1f} GB")
    print(f"{'':34}{'rows':>8}{'replay GB':>11}{'reserved GB':>13}")
    for shape in SHAPES:
        rows = shape.rows + production.TEXT_ROWS
        print(f"{shape!s:34}{rows:8,}{replay_peak(shape) / 1e9:11.1f}{reserved(shape) / 1e9:13.1f}", flush=True)


if __name__ == "__main__":
    main()
