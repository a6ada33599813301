"""benchmarks/gpu.py at toy sizes on the CPU, and the fast paths on a card where there is one."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from comfyui_h3.benchmarks import gpu_report, production
from comfyui_h3.benchmarks.contenders import Contenders, Request, block_flops
from comfyui_h3.benchmarks.meter import measure
from comfyui_h3.h3.checkpoints import tiny_model
from comfyui_h3.h3.devices import compute_dtype
from comfyui_h3.h3.geometry import ClipShape
from comfyui_h3.h3.memory import sampling_bytes
from comfyui_h3.h3.models import dit_block, kernels, video_vae
from comfyui_h3.h3.models.quantised import INT8, Format
from comfyui_h3.h3.models.runtime import Runtime
from support.compare import assert_matches

PACK = Path(__file__).parents[2]
CUDA = torch.device("cuda", 0)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.slow
def test_it_runs_from_a_bare_clone_without_peers_or_development_packages(tmp_path):
    clone = tmp_path / "H3-Pack main"
    for folder in "h3", "benchmarks":
        shutil.copytree(PACK / folder, clone / folder)
    shutil.copy(PACK / "__init__.py", clone)
    absent = ["comfyui_h3", "pytest", "diffusers", "matplotlib", "comfy_kitchen", "transformers"]
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
    script += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", script, clone / "benchmarks" / "gpu.py", "--device", "cpu"],
        env=os.environ | {"COMFYUI_PATH": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Peers: none found" in done.stdout and "Parity holds" in done.stdout
    assert done.stdout.count("% |") == 6  # alone, with a LoRA and in low memory, in bfloat16 and int8


def test_it_fails_on_a_wrong_kernel_and_keeps_to_its_time(monkeypatch, capsys):
    monkeypatch.setattr(gpu_report, "_find_peers", lambda device: [])
    monkeypatch.setattr(gpu_report, "_SECONDS", 0)
    monkeypatch.setattr(dit_block, "fuses_rotation", lambda *_: True)
    monkeypatch.setattr(dit_block, "norm_and_rotate_", lambda *_: None)
    assert gpu_report.main(["--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "Parity FAILED" in printed and printed.count("left out for time") == 6


def test_a_blocks_flops_are_the_counted_ones():
    with torch.device("meta"):
        block, x = dit_block.Block(production.DIT.block, torch.nn, torch.float32), torch.empty(999, 5376)
    counted = measure(lambda: block(x, [dit_block.Chunk(slice(None), 0)], Runtime()))
    assert block_flops(production.DIT, len(x)) == counted.flops


@needs_cuda
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_the_card_gives_the_float32_result(int8):
    contenders = Contenders(gpu_report.FULL.config, CUDA, compute_dtype(CUDA), int8)
    errors = gpu_report.parity(contenders, gpu_report.FULL, [])
    assert all(isinstance(error, float) and error <= gpu_report.TOLERANCE for error in errors.values()), errors


@needs_cuda
def test_the_card_takes_the_fused_kernels():
    if INT8 not in kernels.native_formats(CUDA):
        pytest.skip("needs comfy-kitchen, CUDA 13 and capability 7.5")
    assert kernels.fuses_rotation(CUDA, compute_dtype(CUDA), 128, 48)
    assert kernels.fuses_swiglu(CUDA, compute_dtype(CUDA), Format(INT8, 256))


@needs_cuda
@torch.no_grad()
def test_the_cards_peak_is_within_the_estimate():
    config, shape, dtype = gpu_report.FULL.config, ClipShape(production.CANVAS, 124), compute_dtype(CUDA)
    forward, request = Contenders(config, CUDA, dtype).ours(), Request.random(config, shape, 512, CUDA)
    forward(Request.random(config, production.SPECK, 512, CUDA))  # for the libraries' workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    forward(request)
    estimate = sampling_bytes(config.block, shape.rows + 512, dtype.itemsize)
    assert estimate / 1.3 <= torch.cuda.max_memory_allocated() - before <= estimate


@needs_cuda
@torch.no_grad()
def test_the_cards_batched_tiles_give_the_cpus_picture():
    config = tiny_model.VIDEO_VAE
    vae = video_vae.VideoVae(replace(config, decoder=replace(config.decoder, depth=1)))
    vae.load_state_dict(tiny_model.random_weights(vae.state_dict(), 0, "vae"))
    latent = torch.randn(1, 24, 7, 18, 30, generator=torch.Generator().manual_seed(0))
    expected = vae.decode_window(latent)
    ours, control = (vae.to(CUDA).decode_window(z.to(CUDA)).cpu() for z in (latent, latent.flip(-1)))
    assert_matches(ours, expected, 2e-3, control)  # convolutions there round to TF32
