"""H3-Image's single files at their full size, and an edit with them on the simulated card.

Their tensor lists are H3's real ones, changed as ComfyUI builds H3-Image: no layers for sound, six heads in
`video_out`, and a decoder of 24 layers and width 1024 behind a 2D convolution.
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_map

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.base import memory
from comfyui_h3.h3.base.reporting import Reporter
from comfyui_h3.h3.models import kitchen, working_memory
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.models.vae.video_decoder import VideoDecoder
from comfyui_h3.h3.models.vae.video_encoder import VideoEncoder
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.weights.opening import open_dit, open_text_encoder, open_video_vae
from comfyui_h3.harness import production
from comfyui_h3.harness.meter import measure
from comfyui_h3.harness.pictures import picture
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import DEFAULT_SET, read_manifest, write_requantised, write_sparse
from support.compare import told
from support.kitchen import needs_newest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="NTFS would fill in the sparse files")
DIT = "diffusion_models/minimax_h3_image_pruned_int8_convrot.safetensors"
VAE = "vae/minimax_h3_image_vae_fp16.safetensors"
PUBLISHED_BYTES = {DIT: 20_979_314_802, VAE: 1_168_505_312}
DECODER = replace(
    production.VIDEO_VAE.decoder, width=1024, depth=24, mlp_width=4096, rope_fraction=0.5, is_image=True
)
QWEN = "text_encoder_comfy_nvfp4_awq"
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
    for name, size in PUBLISHED_BYTES.items():
        assert (models / name).stat().st_size == pytest.approx(size, abs=1e5)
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


def replaying(network, card, calls, kind=lambda tile, *more: tile.shape):
    """A forward that runs once for each kind of call. The others only take the memory that it took.

    The card has no numbers, so they would do just the same, for minutes. `calls` gets each one's kind.
    """
    forward, known = network.forward, {}

    def maker_of(tensor):
        return partial(torch.empty, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def replay(module, *given):
        calls.append(key := kind(*given))
        if key not in known:
            before = card.live_bytes
            with patch.multiple(card, tally=card.tally, start_bytes=card.start_bytes):
                own = card.count()
                result = tree_map(maker_of, forward(module, *given))
            assert card.live_bytes == before  # or each call would add to it
            known[key] = own.peak_bytes, result
        peak_bytes, result = known[key]
        torch.empty(peak_bytes, dtype=torch.uint8, device=CUDA)
        return tree_map(lambda make: make(), result)

    return patch.object(network, "forward", replay)


@needs_newest
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build")
def test_a_2048_edit_with_two_references_fits_12_gb_within_48_kib_a_row(models, shared, monkeypatch):
    """From the prompt and two pictures of that size to the file. The first step and the last run in full."""

    def listen(event):
        if event.kind != "progress":
            said.append(event.text)
        elif event.text == "Sampling":
            tallies.append(card.count())

    monkeypatch.setattr(memory, "_free_ram", lambda: 40 * GB)
    monkeypatch.setattr(tuning, "can_tune", lambda device: False)  # which would use any room that is left
    write_sparse(read_manifest(shared, QWEN), qwen := models / DEFAULT_SET[QWEN])
    open_text_encoder(qwen, shared / "tokenizer")  # transformers cannot be imported under the card
    references = [picture(2048, 2048, seed) for seed in (1, 2)]
    said, tallies, encoded, sampled, decoded = [], [], [], [], []
    with (
        simulated_card(12) as card,  # which raises when it is full
        replaying(VideoEncoder, card, encoded),
        replaying(DiT, card, sampled, lambda latents, sigmas, *more: sigmas.video < 0.3),
        replaying(VideoDecoder, card, decoded),
    ):
        reading = card.tally
        pipe = H3Pipeline.from_pretrained(models, tokenizer=shared / "tokenizer", device="cuda:0")
        made = pipe.generate("Put <Picture 2> on <Picture 1>.", references=references, callback=listen)
        made.save(models / "edit.png")
        pipe.unload()
        assert kitchen.failed_trials() == []

    with Image.open(models / "edit.png") as image:
        assert image.size == (2048, 2048)
    assert reading.calls["dequantize_nvfp4"] >= 7 * 50 and reading.calls["sdpa"] >= 2 * 27 + 50
    assert (len(encoded), sum(shape[0] for shape in decoded)) == (2 * 11**2, 11**2)
    assert sampled == [False] * 5 + [True]
    assert told(said, "In use: fused int8 linears", "in RAM") and not told(said, "low-memory")
    rows = 3 * 64**2 + 2 * 32**2  # with Qwen's view of each reference, and without the prompt's few words
    passing = 2 * production.DIT.block.matrix_weights  # streamed weights, which are no working memory
    for step in tallies[:6]:
        assert 16 <= (step.peak_bytes - passing) / rows / 1024 <= 48


@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build")
def test_an_idle_pipeline_gives_the_card_to_the_one_that_needs_it(tiny):
    """As when a picture from one pipeline starts a clip on another."""

    def load(pipe, size):
        def network():
            return torch.nn.ParameterList([torch.empty(size // 4, device=CUDA)])

        pipe._components.context.networks.fetch("dit", size, size, network)

    with simulated_card(12) as card:
        pictures, clips = (H3Pipeline.from_pretrained(tiny, device="cuda:0") for _ in range(2))
        load(pictures, 8 * GB)
        load(clips, 1 * GB)
        assert card.live_bytes == 9 * GB  # both fit
        with pictures._components.working(Reporter()), ThreadPoolExecutor() as pool:
            pool.submit(clips._components.context.networks.make_room, 9 * GB, "dit").result()
        assert card.live_bytes == 9 * GB  # it is at work
        load(clips, 9 * GB)
        assert card.live_bytes == 9 * GB and not pictures._components.context.networks.all_resident_bytes()
