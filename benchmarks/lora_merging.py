"""How much of a LoRA survives merging into int8, and what the merge adds to the weight's error.

One random 4096 × 5376 weight and a rank-64 update, on the CPU with comfy-kitchen's own fallbacks.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from comfyui_h3.h3.models.kitchen import noise
from comfyui_h3.h3.models.quant.quantised import INT8, Quantised, WeightFormat
from comfyui_h3.h3.weights.lora.adapter import Update
from comfyui_h3.h3.weights.lora.applying import Merger

SHAPE, RANK = (4096, 5376), 64
SIZES = 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.1  # of the update, over the weight's


def requantised(weight: Tensor, seed: int = 0) -> Quantised:
    from comfy_kitchen.backends import eager

    return Quantised(WeightFormat(INT8, 256), *eager.quantize_int8_convrot_weight(weight, 256, seed))


def change(update: Update) -> Tensor:
    return update.scale * update.up @ update.down


WAYS: dict[str, Callable[[Quantised, Update], Quantised]] = {
    "To the nearest": lambda weight, update: requantised(weight.dequantise(torch.float32) + change(update)),
    "At random, in bfloat16": lambda weight, update: requantised(
        weight.dequantise(torch.bfloat16) + change(update).bfloat16(), seed=1
    ),
    "H3 Pack": lambda weight, update: Merger(weight, [update])(),
}


def main() -> None:
    original = 0.02 * noise(*SHAPE)
    weight = requantised(original)
    before = weight.dequantise(torch.float32)
    print(f"The weight's own error is {(before - original).norm() / original.norm():.2%}.")
    print("Each cell: the share of the update that arrives, and the merged weight's error.\n")
    print(f"| Update | {' | '.join(WAYS)} |\n{'|---' * (len(WAYS) + 1)}|")
    for size in SIZES:
        update = Update(noise(RANK, SHAPE[1], seed=1), noise(SHAPE[0], RANK, seed=2), 0.02 * size / RANK**0.5)
        wanted, cells = change(update).double(), []
        for merge in WAYS.values():
            after = merge(weight, update).dequantise(torch.float32).double()
            fraction = ((after - before) * wanted).sum() / wanted.square().sum()
            cells.append(f"{fraction:.2f}, {(after - original - wanted).norm() / original.norm():.2%}")
        print(f"| {size:.2%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
