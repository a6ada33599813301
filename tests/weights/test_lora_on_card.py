"""Each kind of LoRA on a full-size int8 block, on the simulated card."""

import sys

import pytest
import torch

from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, open_stack
from comfyui_h3.harness import traffic
from comfyui_h3.harness.contenders import BESIDE, Contenders
from comfyui_h3.harness.sparse_files import write_sparse
from support.kitchen import needs_newest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)


def shapes_of(kind, outputs, inputs):
    pair = {"lora_up.weight": [outputs, 64], "lora_down.weight": [64, inputs]}
    if "loha" in kind:
        rank = 64 if kind == "wide loha" else 32
        return {
            f"hada_w{n}_{ab}": [outputs, rank] if ab == "a" else [rank, inputs] for n in "12" for ab in "ab"
        }
    return {
        "lokr": {"lokr_w1": [8, 8], "lokr_w2": [outputs // 8, inputs // 8]},
        "dora": pair | {"dora_scale": [outputs, 1]},
        "column dora": pair | {"dora_scale": [1, inputs]},
        "diff": {"diff": [outputs, inputs]},
        "set": {"set_weight": [outputs, inputs]},
    }[kind]


@needs_newest
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lokr", "loha", "wide loha", "dora", "column dora", "diff", "set"])
def test_working_memory_stays_within_the_targets(kind, tmp_path, monkeypatch):
    def lora(contenders):
        with torch.device("meta"):
            base = Base.of(DiT(contenders.config))
        manifest = {
            f"{layer}.{role}": ["BF16", shape]
            for layer, size in base.shapes.items()
            if layer.startswith("blocks.") and "adaln" not in layer
            for role, shape in shapes_of(kind, *size).items()
        }
        write_sparse(manifest, path := tmp_path / f"{contenders.config.depth}.safetensors")
        return open_stack([LoraChoice(path, 0.8)], base).load()[0]

    monkeypatch.setattr(Contenders, "lora", lora)
    for low_memory, most in (False, 48), (True, 36):
        assert traffic.block_cost("sparse", lora=BESIDE, low_memory=low_memory).kib_per_row <= most
