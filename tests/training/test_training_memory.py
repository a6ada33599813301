"""Training at production width fits the card that it is given."""

import sys

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.harness import production
from comfyui_h3.harness.sparse_files import write_default_set
from comfyui_h3.harness.training_card import finetuning_step
from comfyui_h3.harness.training_memory import replay_peak
from support.kitchen import needs_newest

CLIP = ClipShape(Canvas(512, 512), 39)


def test_offloading_takes_the_blocks_inputs_off_the_device():
    one_input = (CLIP.rows + production.TEXT_ROWS) * production.DIT.block.width * 2
    saved = replay_peak(CLIP, depth=4) - replay_peak(CLIP, depth=4, offload=True)
    assert saved >= 3 * one_input  # which is what placement counts on


@needs_newest
@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)
def test_a_rank_16_fine_tune_at_full_size_fits_14_gb(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_free_ram", lambda: 12 * 10**9)
    write_default_set(shared, tmp_path)
    held, peak, (note,) = finetuning_step(tmp_path, CLIP, gigabytes=14)
    assert 4e9 < held < peak <= 14e9
    assert "come from RAM" in note and "are read from the file" in note
