"""Each weight format at full size on the simulated CUDA card: its kernels, and the working memory."""

import sys
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.quant import quantised
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import plan, sample
from comfyui_h3.h3.weights.lora.stack import LoraStack
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.parts import network_bytes
from comfyui_h3.harness import production
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import read_manifest, write_requantised, write_sparse_gguf

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)
GB = 10**9
MOST_KIB_PER_ROW = 48
ROWS = production.CLIP.rows + production.TEXT_ROWS
# The card's compute capability, and what only this format's product calls.
FORMATS = {
    "w6a8_int8": ((8, 9), "cutlass_int8_dequant"),
    "w5a8_int8": ((8, 9), "cutlass_int8_dequant"),
    "w3a8_int8": ((8, 9), "cutlass_int8_dequant"),
    "asym_w4a8_int8": ((8, 9), "cutlass_int8_dequant"),
    "convrot_w4a4": ((8, 9), "quantize_int4_rowwise_convrot64"),
    "mxfp8": ((12, 0), "scaled_mm_mxfp8"),
    "float8_e5m2": ((8, 9), None),
    "Q4_K": ((8, 9), None),
}


@pytest.fixture(autouse=True)
def _larger_slabs(monkeypatch):
    """Quicker to simulate, and no kinder to the memory."""
    monkeypatch.setattr(quantised, "_SLAB", 1 << 25)


def full_size(shared, folder, name, manifest="dit_comfy_pruned_bf16"):
    if name.startswith("Q"):
        pytest.importorskip("gguf")
        write_sparse_gguf(read_manifest(shared, manifest), name, path := folder / "dit.gguf")
    else:
        write_requantised(
            read_manifest(shared, "dit_comfy_pruned_int8_convrot"), name, path := folder / "dit.sft"
        )
    return open_dit(path)


def one_step(card, part):
    text = Text(torch.zeros(production.TEXT_ROWS, 5120), torch.full((production.TEXT_ROWS,), Tag.TEXT))
    job, tallies = Job(SamplerSettings(1), text, [], Latents.empty(production.CLIP)), []

    def watch(stage):
        return lambda *_: tallies.append(card.count()) if stage == "Sampling" else None

    context, loras = Context(CUDA, torch.bfloat16, watch), LoraStack(())
    sample(context, part, job, loras, plan(context, part, job, loras))
    assert kitchen.failed_trials() == []
    return tallies[0]


@pytest.mark.kitchen
@pytest.mark.parametrize("name", FORMATS)
def test_a_block_runs_on_its_kernel_within_the_memory_target(shared, tmp_path, name):
    (capability, kernel), part = FORMATS[name], full_size(shared, tmp_path, name)
    with simulated_card(capability=capability) as card:
        tally = one_step(card, replace(part, config=replace(part.config, depth=1, refiner_depth=0)))
    products = {each for _, each in FORMATS.values() if tally.calls[each] > 7}
    assert products == ({kernel} if kernel and kitchen.version() else set())
    widenings = tally.calls["dequant_int4_grouped_to_int8_e4m3"]
    # Once for each matrix, and its trial.
    came_with = "vsa2_attn" if name in ("w3a8_int8", "w5a8_int8") else "sol_attn"
    assert widenings == (4 + 1 if "a8_int8" in name and not kitchen.lacking(came_with) else 0)
    assert tally.peak_bytes / ROWS / 1024 <= MOST_KIB_PER_ROW


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_whole_step_on_a_12_gb_card(shared, tmp_path, name, monkeypatch):
    monkeypatch.setattr(memory, "_free_ram", lambda: int(0.8 * 16 * GB))
    monkeypatch.setattr(tuning, "can_tune", lambda device: False)  # whose checks would run some blocks twice
    with simulated_card(12, FORMATS[name][0]) as card:
        tally = one_step(card, full_size(shared, tmp_path, name))
    assert tally.calls["sdpa"] == 50 * 7 and tally.exposed_bytes < 0.02 * tally.hidden_bytes


def test_adaln_weights_stay_quantised_though_their_rows_are_not_whole_blocks(shared, tmp_path):
    part = full_size(shared, tmp_path, "Q4_K", "dit_comfy_bf16")
    assert (
        network_bytes(part.build(torch.bfloat16), part.weights)
        < 1.01 * part.weights.path.stat().st_size
        < 20 * GB
    )
