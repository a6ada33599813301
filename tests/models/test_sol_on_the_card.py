"""Sol-H3-VAE at its real width: its memory on the meta device, and its kernels on the simulated card."""

import sys
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.models.vae.video_decoder import clip_decode_bytes
from comfyui_h3.h3.weights.opening import open_video_vae
from comfyui_h3.harness import production
from comfyui_h3.harness.meter import measure
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import read_manifest, write_sparse


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (ClipShape(Canvas(512, 288), 39), torch.float16),
        (ClipShape(Canvas(512, 288), 39), torch.float32),
        pytest.param(ClipShape(production.CANVAS, 124), torch.float16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_estimate_is_just_above_the_peak(shape, dtype):
    decoder = replace(production.VIDEO_VAE.decoder, depth=2, is_sol=True)
    with torch.device("meta"):
        vae = VideoVae(replace(production.VIDEO_VAE, decoder=decoder, has_encoder=False), dtype=dtype)
    latent = torch.empty(shape.video_latent, device="meta")
    peak = measure(lambda: sum(1 for _ in vae.decode_groups(latent))).peak_bytes
    assert 1 <= clip_decode_bytes(decoder, latent.shape, dtype.itemsize) / peak <= 1.3


@pytest.mark.kitchen
@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs CUDA and sparse files")
@pytest.mark.parametrize("ending", ["int8_convrot", "fp16"])
def test_a_clip_is_decoded_on_the_card(shared, tmp_path, ending):
    manifest = {
        name.replace("transformer_blocks", "blocks"): entry
        for name, entry in read_manifest(shared, f"video_vae_comfy_{ending}").items()
        if "transformer_blocks" not in name or name.split(".")[2] in ("0", "1")
    }
    write_sparse(manifest, tmp_path / "sol.safetensors")
    with simulated_card(12) as card, torch.no_grad():
        vae = open_video_vae(tmp_path / "sol.safetensors").load(CUDA, without="encoder")
        groups = list(vae.decode_groups(torch.zeros(1, 24, 7, 10, 18).to(CUDA)))
        assert kitchen.failed_trials() == []
    assert [group.shape for group in groups] == [(17, 160, 288, 3), (5, 160, 288, 3)]
    assert {(group.dtype, group.device.type) for group in groups} == {(torch.float32, "cuda")}
    is_fused = ending != "fp16" and not kitchen.lacking("sol_attn")
    assert (card.tally.calls["cutlass_int8_dequant_residual"] > 8) == is_fused
