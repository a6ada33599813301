"""Each stage of the open 2K recipe at 2560×1440, with files of full size, on the simulated card."""

import sys

import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import Canvas
from comfyui_h3.h3.models import upscaler_slabs
from comfyui_h3.h3.models.dit.chunking import Chunking
from comfyui_h3.h3.models.upscaler import UpscalerConfig
from comfyui_h3.h3.models.working_memory import usual_chunking
from comfyui_h3.h3.pipeline.encode.upscaling import upscale, upscaling_bytes
from comfyui_h3.h3.weights.upscaler import open_upscaler
from comfyui_h3.harness import production, two_k
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from support.kitchen import needs_newest
from support.upscalers import write_upscaler

needs_card = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)
PUBLISHED_LORA_BYTES = 12_452_449_080


@needs_card
@needs_newest
@pytest.mark.slow
def test_a_step_with_the_12_gb_lora_fits_a_16_gb_card_and_32_gb_of_ram(tmp_path):
    peak = two_k.sampling_peak(tmp_path, "exact")
    assert (tmp_path / "lora.safetensors").stat().st_size == pytest.approx(PUBLISHED_LORA_BYTES, rel=1e-6)
    assert 8 < peak.card_gb <= two_k.MOST_CARD_GB and 10 < peak.ram_gb <= two_k.MOST_RAM_GB


@needs_card
@needs_newest
@pytest.mark.slow
def test_the_vaes_fit(tmp_path):
    """One whole group is encoded and two windows are decoded, which reach the peak. `make bench` runs all."""
    assert 1 < two_k.encoding_peak(tmp_path, frames=22).card_gb <= two_k.MOST_CARD_GB
    assert 5 < two_k.decoding_peak(tmp_path, latent_frames=12).card_gb <= two_k.MOST_CARD_GB


@needs_card
@pytest.mark.slow
def test_the_upscaler_fits_in_what_it_asks_for(tmp_path):
    peak, part = two_k.upscaling_peak(tmp_path), open_upscaler(tmp_path / "upscaler.safetensors")
    asked = upscaling_bytes(part, 37, production.CLIP_2K.canvas, torch.bfloat16) / 1e9
    assert 0.8 * asked < peak.card_gb <= asked <= two_k.MOST_CARD_GB


@needs_card
@pytest.mark.slow
def test_features_beyond_the_limit_wait_in_ram_so_the_cards_memory_is_bounded(tmp_path, monkeypatch):
    config, canvas = UpscalerConfig(width=64, in_blocks=1, out_blocks=1), Canvas(1024, 1024)
    part = open_upscaler(write_upscaler(tmp_path / "up.safetensors", config))

    def peak(frames):
        with simulated_card() as card:
            upscale(part, torch.zeros(1, 24, frames, 32, 32), canvas, CUDA, torch.bfloat16)
        assert card.tally.peak_bytes <= upscaling_bytes(part, frames, canvas, torch.bfloat16)
        return card.tally.peak_bytes

    on_the_card = peak(107)
    monkeypatch.setattr(upscaler_slabs, "MOST_FEATURE_BYTES", 1 << 20)
    assert peak(107) == pytest.approx(peak(52), rel=0.01) and peak(107) < on_the_card / 2


def test_no_chunking_makes_a_product_that_int32_cannot_index():
    """At 74,899 rows, the MLP's first product reaches 2³¹ values."""
    block = production.DIT.block
    assert usual_chunking(74_898).wider(74_898, block)[-1] == Chunking(74_898, 56)
    assert usual_chunking(74_899).wider(74_899, block)[-1] == Chunking(37_450, 28)
    rows = production.CLIP_2K.rows + production.TEXT_ROWS
    assert usual_chunking(rows).wider(rows, block)[-1] == Chunking(rows // 2, 28)
