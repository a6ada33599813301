"""H3-Image's single files at their full size, and an edit with them on the simulated card.

Their tensor lists are H3's real ones, changed as ComfyUI builds H3-Image: no layers for sound, six heads in
`video_out`, and a decoder of 24 layers and width 1024 behind a 2D convolution.
"""

import re
import sys
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Condition, Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import PICTURE_RECIPE, SamplerSettings
from comfyui_h3.h3.models import kitchen, working_memory
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import plan, sample
from comfyui_h3.h3.pipeline.vaes import frame_decoder
from comfyui_h3.h3.weights.lora.stack import LoraStack
from comfyui_h3.h3.weights.opening import open_dit, open_video_vae
from comfyui_h3.harness import production
from comfyui_h3.harness.meter import measure
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import read_manifest, write_requantised, write_sparse
from support.compare import told
from support.kitchen import needs_newest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="NTFS would fill in the sparse files")
DIT = "diffusion_models/minimax_h3_image_pruned_int8_convrot.safetensors"
VAE = "vae/minimax_h3_image_vae_fp16.safetensors"
PUBLISHED_BYTES = 20_979_314_802  # of the int8 file
DECODER = replace(
    production.VIDEO_VAE.decoder, width=1024, depth=24, mlp_width=4096, rope_fraction=0.5, is_image=True
)
GB = 10**9


def dit_manifest(shared, name="dit_comfy_pruned_int8_convrot"):
    manifest = {key: entry for key, entry in read_manifest(shared, name).items() if "audio" not in key}
    for key in "final_layer.video_out.weight", "final_layer.video_out.bias":
        dtype, (rows, *rest) = manifest[key]
        manifest[key] = dtype, [6 * rows, *rest]
    return manifest


def vae_manifest(shared):
    manifest = {}
    for key, (dtype, shape) in read_manifest(shared, "video_vae_comfy_fp16").items():
        block = re.match(r"decoder\.transformer_blocks\.(\d+)", key)
        if key.startswith("latents_") or (block and int(block[1]) >= 24):
            continue
        is_halved = key.startswith("decoder.")
        manifest[key] = dtype, [side // 2 if is_halved and side >= 2048 else side for side in shape]
    changed = {
        "decoder.proj_out.weight": [768, 1024],
        "decoder.proj_out.bias": [768],
        "post_quant_conv.weight": [24, 24, 1, 1],
    }
    return manifest | {key: ("F16", shape) for key, shape in changed.items()}


@pytest.fixture
def models(shared, tmp_path):
    write_sparse(dit_manifest(shared), tmp_path / DIT)
    write_sparse(vae_manifest(shared), tmp_path / VAE)
    return tmp_path


def test_the_single_files_map_onto_the_full_size_networks(models, shared):
    write_requantised(dit_manifest(shared), "asym_w4a8_int8", models / "w4a8.safetensors")
    write_sparse(dit_manifest(shared, "dit_comfy_pruned_bf16"), models / "bf16.safetensors")
    expected = replace(production.PRUNED_DIT, time_input_dim=0, time_hidden_dim=0, step_heads=6, is_image=True)
    for name in DIT, "w4a8.safetensors", "bf16.safetensors":
        assert open_dit(models / name).config == expected
    assert (models / DIT).stat().st_size == pytest.approx(PUBLISHED_BYTES, abs=1e5)
    config = open_video_vae(models / VAE).config
    assert (config.encoder, config.decoder) == (production.VIDEO_VAE.encoder, DECODER)


@pytest.mark.slow
def test_the_decoders_own_memory_does_not_grow_with_the_picture():
    with torch.device("meta"):
        config = replace(production.VIDEO_VAE, decoder=replace(DECODER, depth=1), still_frame=0)
        vae = VideoVae(config, torch.float16)
    beside_pixels = []
    for side in 1024, 2048:
        latent = torch.empty(1, 24, 1, side // 16, side // 16, device="meta")
        peak = measure(lambda: vae.decode_still(latent)).peak_bytes  # noqa: B023
        assert peak <= working_memory.video_decode_bytes(DECODER, side, side, 2)
        beside_pixels.append(peak - 12 * side**2)
    assert beside_pixels[1] <= 1.1 * beside_pixels[0]


@needs_newest
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build")
def test_a_2048_edit_with_two_references_fits_12_gb_within_48_kib_a_row(models, monkeypatch):
    """Its last step, and the decoding of a few tiles. The others repeat those, and take minutes to simulate."""

    def watch(stage):
        return lambda *_: tallies.append(card.count()) if stage == "Sampling" else None

    monkeypatch.setattr(memory, "_free_ram", lambda: 40 * GB)
    monkeypatch.setattr(tuning, "can_tune", lambda device: False)  # which would use any room that is left
    text_rows = 2 * 32**2 + 64  # with Qwen's view of each reference
    text = Text(torch.zeros(text_rows, 5120), torch.full((text_rows,), Tag.TEXT))
    references = [Condition.sampled(torch.ones(4, 24, 1, 128, 128), 0) for _ in range(2)]
    given = Latents.empty(ClipShape(Canvas(2048, 2048), 1))
    job = Job(SamplerSettings.of({}, PICTURE_RECIPE), text, references, given, first=5)
    part, loras, said, tallies = open_dit(models / DIT), LoraStack(), [], []
    with simulated_card(12) as card:
        context = Context(CUDA, torch.bfloat16, watch, said.append, log=said.append)
        sample(context, part, job, loras, plan(context, part, job, loras))
        pixels = frame_decoder(context, open_video_vae(models / VAE))(torch.zeros(1, 24, 1, 28, 28))
        assert kitchen.failed_trials() == [] and pixels.shape == (1, 448, 448, 3)
    assert told(said, "In use: fused int8 linears", "in RAM") and not told(said, "low-memory")
    passing = 2 * production.DIT.block.matrix_weights  # streamed weights, which are no working memory
    assert job.rows == 14_400 and 16 <= (tallies[0].peak_bytes - passing) / job.rows / 1024 <= 48
