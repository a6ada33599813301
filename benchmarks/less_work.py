"""Prints the FLOPs of low resolution first and of drafts, at full size and over all networks.

The pipeline runs on the simulated card in exact attention, on the rehearsal's files with the 8-step turbo LoRA
and the upscaler, and a prompt of 512 tokens. A repeated layer runs once for each shape.
"""

import tempfile
from pathlib import Path

from comfyui_h3.h3.models import kitchen
from comfyui_h3.harness.render_flops import full_size_flops, less_work_counts, network_table
from comfyui_h3.harness.traffic import table

SHARED = Path(__file__).resolve().parents[2] / "shared"


def main() -> None:
    if not (SHARED / "checkpoints/manifests").is_dir():
        print(f"The counts of whole renders need the real files' manifests, which are not in {SHARED}.")
    elif obstacle := kitchen.lacking("sol_attn"):
        print(f"The counts of whole renders need a current comfy-kitchen, and {obstacle}.")
    else:
        with tempfile.TemporaryDirectory() as models:
            flops = full_size_flops(SHARED, Path(models))
        print(*network_table(flops), "", *table(less_work_counts(flops)), sep="\n")


if __name__ == "__main__":
    main()
