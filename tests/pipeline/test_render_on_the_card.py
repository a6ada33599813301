"""ComfyUI's default files at their full size, from a prompt and a video to frames, on the simulated card."""

import sys

import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.base import memory
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.weights.opening import open_text_encoder
from comfyui_h3.harness import production
from comfyui_h3.harness.media_files import footage, tone, write_video
from comfyui_h3.harness.simulated_cuda import simulated_card
from comfyui_h3.harness.sparse_files import DEFAULT_SET, read_manifest, write_sparse
from support.compare import told
from support.kitchen import needs_newest

pytestmark = [
    pytest.mark.slow,
    needs_newest,
    pytest.mark.skipif(
        sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
    ),
]
_, QWEN, *_ = DEFAULT_SET.values()
GB = 10**9


@pytest.fixture
def models(shared, tmp_path):
    """With the DiT that takes references, which has the same tensors as the other."""
    for manifest, relative in DEFAULT_SET.items():
        write_sparse(read_manifest(shared, manifest), tmp_path / relative.replace("fl2va", "ref2va"))
    write_sparse(read_manifest(shared, "lora_lightx2v_comfy"), tmp_path / "loras/turbo.safetensors")
    return tmp_path


def test_a_16_gb_card_goes_the_tuned_way_from_a_video_reference_to_frames(models, shared, monkeypatch):
    write_video(video := models / "dance.mp4", footage(48, 448, 256), sound=tone(2))
    monkeypatch.setattr(memory, "_free_ram", lambda: 40 * GB)
    open_text_encoder(models / QWEN, shared / "tokenizer")  # transformers cannot be imported under the card
    events = []
    with simulated_card(16) as card:
        pipe = H3Pipeline.from_pretrained(
            models, loras=["turbo.safetensors"], tokenizer=shared / "tokenizer", device="cuda:0"
        )
        clip = pipe.generate("She dances as in <Video 1>.", references=[video], steps=1, callback=events.append)
        sampling, decoding = card.tally, card.count()
        shapes = [frame.shape for frame in clip.frames()]
        pipe.unload()
        assert kitchen.failed_trials() == []

    assert shapes == [(production.CANVAS.height, production.CANVAS.width, 3)] * production.CLIP.frames
    said = [event.text for event in events if event.kind != "progress"]
    assert told(said, "applied 208 of 208 modules") and not told(said, "low-memory")
    # This card's clock runs on the bytes that are moved, so the widest chunking that fits is the fastest.
    assert told(
        said, "In use: fused int8 linears, exact", "28 heads at a time (the fastest of 2 that were timed)"
    )
    assert sampling.calls["dequantize_nvfp4"] >= 7 * 50 and sampling.calls["group_norm_silu_pad3d"] > 1000
    assert decoding.calls["cutlass_int8_dequant_residual"] >= 7 * 2 * 36
