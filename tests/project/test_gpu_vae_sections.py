"""The GPU report's sections on the video VAE and on widening, rehearsed without a card."""

import math
import sys

import pytest
import torch

from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.harness import gpu_vae
from comfyui_h3.harness.gpu_timing import SMALL, Bench
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from support.kitchen import needs_newest, use_kernels


def bench_on(device):
    return Bench(SMALL, torch.device(device), torch.bfloat16, math.inf)


@needs_newest
@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build")
@pytest.mark.parametrize(
    ("table", "cases"),
    [
        pytest.param(gpu_vae.encoder_table, 3, marks=pytest.mark.slow),
        (gpu_vae.decoder_table, 2),
        (gpu_vae.widening_table, 4),
    ],
)
def test_every_case_runs_on_the_simulated_card(table, cases):
    with simulated_card():
        _, *rows = table(bench := bench_on(CUDA))
    assert bench.failures == [] and len(rows) == cases


@needs_newest
def test_a_kernel_that_is_off_by_one_code_fails_the_report(monkeypatch):
    use_kernels(monkeypatch)
    list(gpu_vae.widening_table(bench := bench_on("cpu")))
    assert bench.failures == []
    sound = kernels._in_one_pass
    monkeypatch.setattr(kernels, "_in_one_pass", lambda weight: sound(weight) | 1)
    list(gpu_vae.widening_table(bench))
    assert any("widened w6a8_int8 is off by" in failure for failure in bench.failures)
