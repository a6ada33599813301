"""Memory and FLOPs at the released model's sizes, counted on the meta device."""

import math
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from comfyui_h3.h3.diffusion.latents import Masks
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.request.qwen_inputs import QwenInputs
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.stored import Weights
from comfyui_h3.h3.weights.tensor_files import StoredTensor
from comfyui_h3.harness import activations, production, resident_weights
from comfyui_h3.harness.meter import measure
from comfyui_h3.harness.sparse_files import read_manifest
from support.command import h3
from support.training import write_media


@pytest.fixture(scope="module")
def ours():
    return activations.ours()


def test_the_meter_counts_what_is_new_while_it_lives():
    given = torch.empty(100, 10, device="meta")

    def work():
        given.T.mul_(2)
        view = (given + 1)[:1]  # keeps all 4,000 bytes alive
        for _ in range(3):
            given @ given.T
        return view

    assert measure(work) == (4_000 + 40_000, 3 * 2 * 100 * 10 * 100)


def test_the_meter_counts_attention_as_fused():
    x = torch.empty(1, 2, 4096, 64, device="meta")
    cost = measure(lambda: F.scaled_dot_product_attention(x, x, x))
    assert x.nbytes <= cost.peak_bytes < 1.05 * x.nbytes
    assert cost.flops == 4 * 2 * 4096**2 * 64


def test_dit_activations_meet_the_target(ours):
    unbounded = activations.ours(runtime=Runtime(chunk_rows=10**6, group_heads=56))
    assert activations.kib_per_row(ours) <= 44 < activations.kib_per_row(unbounded) / 2
    assert ours.flops == unbounded.flops


def test_the_softest_masks_stay_within_the_targets():
    shapes = production.CLIP.video_latent, production.CLIP.audio_latent
    ramps = (torch.linspace(-0.1, 1, shape[-1]).expand(1, 1, *shape[2:]) for shape in shapes)
    masks = Masks(*ramps).widened()
    assert all(len(mask.unique()) > 30 for mask in masks)
    assert activations.kib_per_row(activations.ours(masks=masks)) <= 44
    assert activations.kib_per_row(activations.ours(runtime=Runtime(low_memory=True), masks=masks)) <= 34


def test_low_memory_mode_meets_its_target_with_the_same_work(ours):
    spared = activations.ours(runtime=Runtime(low_memory=True))
    assert activations.kib_per_row(spared) <= 34 < activations.kib_per_row(ours)
    assert spared.flops == ours.flops


def test_resident_weights_meet_the_target():
    kept, whole = resident_weights.figures()
    assert whole == pytest.approx(66.3, abs=0.05)
    assert 0.5 * whole < kept <= 0.63 * whole


def test_the_text_encoder_reads_each_weight_once_and_none_past_layer_50(tiny, monkeypatch):
    names, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda stored: names.append(stored.name) or read(stored))
    part = CheckpointFolder(tiny).text_encoder()
    # `read` is bound as a default argument, so the files are watched from there too.
    for method in "read", "plain", "quantised_tensors":
        monkeypatch.setattr(getattr(type(part.weights), method), "__defaults__", (StoredTensor.read,))
    part.encoder.encode(QwenInputs(torch.arange(3), torch.ones(3), {}), torch.device("cpu"), torch.float32)
    layered = [name for name in names if ".layers." in name]
    assert len(layered) == len(set(layered))
    assert {int(re.search(r"layers\.(\d+)", name)[1]) for name in layered} == set(range(50))
    assert any(".layers.50." in name for name in part.weights.files.tensors)


def test_the_dit_does_diffusers_work_in_a_third_of_its_memory(ours):
    theirs = activations.diffusers()
    assert ours.flops == pytest.approx(theirs.flops, rel=1e-3)
    assert ours.peak_bytes < theirs.peak_bytes / 3


def test_decoding_holds_one_window_however_long_the_clip():
    height, width = production.CANVAS.height, production.CANVAS.width

    def peak(shape):
        latent = torch.empty(shape.video_latent, device="meta")
        frames = decode_frames(lambda window: window.new_empty(22, height, width, 3), latent)
        return measure(lambda: sum(1 for _ in frames)).peak_bytes

    frame_bytes = height * width * 3 * 4
    assert 22 * frame_bytes < peak(production.CLIP) == peak(production.LONG_CLIP) < 35 * frame_bytes


@pytest.mark.parametrize(
    ("manifest", "network", "config"),
    [
        ("dit_diffusers", DiT, production.DIT),
        ("video_vae_diffusers", VideoVae, production.VIDEO_VAE),
        ("audio_vae_diffusers", AudioVae, production.AUDIO_VAE),
    ],
)
def test_the_production_sizes_are_the_released_ones(shared, manifest, network, config):
    listed = read_manifest(shared, manifest)
    with torch.device("meta"):
        count = sum(tensor.numel() for tensor in network(config).state_dict().values())
    assert count == sum(math.prod(shape) for name, (_, shape) in listed.items() if "weight_g" not in name)


def test_each_half_of_a_vae_is_read_only_for_its_own_work(tiny, tmp_path, monkeypatch):
    reads, read = Counter(), Weights.plain
    monkeypatch.setattr(Weights, "plain", lambda *given: reads.update([given[1]]) or read(*given))
    clip = "--width=64", "--height=32", "--frames=5", "--steps=1", f"--output={tmp_path / 'a.mp4'}"
    media = write_media(tmp_path) / "media"
    guides = "--guide", media / "first.png", 0, "--guide", media / "tone.wav", 0
    h3("generate", f"--model={tiny}", "--prompt=A kite.", *clip, *guides)
    firsts = "encoder.conv_in", "decoder.x_embedder", "encoder.block.0", "decoder.conv_pre"
    assert [reads[f"{layer}.weight"] for layer in firsts] == [1, 1, 1, 1]
