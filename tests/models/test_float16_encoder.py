"""The video encoder in float16: its numbers on the CPU, and its kernels and memory on the simulated card."""

import sys

import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.vae import video_encoder
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.models.vae.video_encoder import encoding_dtype
from comfyui_h3.h3.models.working_memory import video_encode_bytes
from comfyui_h3.h3.pipeline import vaes
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.opening import open_video_vae
from comfyui_h3.harness import production
from comfyui_h3.harness.films import noise
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.stock_encoder import stock_encoder
from comfyui_h3.harness.vae_traffic import random_encoder, vae_counts
from support import networks
from support.compare import told
from support.kitchen import use_kernels
from support.model_files import VIDEO_VAE, rewrite
from support.networks import CPU

KERNEL = "group_norm_silu_pad3d"
TOLERANCE = 0.005  # of the result's length
needs_kernel = pytest.mark.skipif(bool(kitchen.lacking(KERNEL)), reason="needs a later comfy-kitchen")
on_the_card = pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build")


def levels(frames, height=32, width=32):
    return (128 + 50 * noise(frames, height, width, 3)).clamp(0, 255).to(torch.uint8)


def assert_near(found, exact, control):
    assert found.dtype == torch.float32 and found.shape == exact.shape
    assert 0 < (found - exact).norm() <= TOLERANCE * exact.norm() < (control - exact).norm() / 50


def assert_near_float32(vae, frames):
    found, control = (vae.posterior(shown, CPU, torch.float16)[0] for shown in (frames, 255 - frames))
    assert_near(found, vae.posterior(frames, CPU)[0], control)


@pytest.mark.parametrize("frames", [2, 5, 17, 22, 26])
def test_float16_gives_the_float32_latents_from_five_frames_of_the_last_group(tiny, frames):
    assert_near_float32(networks.video_vae(tiny), levels(frames))


@needs_kernel
def test_the_padding_kernel_gives_them_too(tiny, monkeypatch):
    calls = use_kernels(monkeypatch)
    assert_near_float32(networks.video_vae(tiny), levels(5, width=48))
    assert calls["padding"] == 2 * (6 * 4 + 4 + 1) + 2 and kitchen.failed_trials() == []  # and its trial


@needs_kernel
def test_the_baseline_gives_them_too():
    vae, frames = random_encoder(tiny_model.VIDEO_VAE, CPU), levels(22)
    encode = stock_encoder(vae, CPU)
    assert_near(encode(frames), vae.posterior(frames, CPU)[0], encode(255 - frames))


@needs_kernel
def test_a_kernel_that_pads_with_zeros_is_not_used(tiny, monkeypatch):
    use_kernels(monkeypatch)
    own = getattr(pytest.importorskip("comfy_kitchen"), KERNEL)
    monkeypatch.setattr(f"comfy_kitchen.{KERNEL}", lambda *given, **named: own(*given, **named, zero_pad=True))
    assert_near_float32(networks.video_vae(tiny), levels(5))
    assert told(kitchen.failed_trials(), "norm and padding")


@pytest.mark.parametrize("layer", ["conv_in", "down.2.block.1.conv1", "down.3.downsample.conv"])
def test_an_overflow_is_noticed_and_the_video_is_encoded_in_float32(models, tmp_path, layer, monkeypatch):
    def louder(tensors):
        """Each weight still fits float16."""
        weight = tensors[name := f"encoder.{layer}.weight"].float()
        return tensors | {name: weight * 60_000 / weight.abs().max()}

    part = open_video_vae(rewrite(models / VIDEO_VAE, tmp_path / "vae.safetensors", louder))
    notes, frames = [], levels(5)
    monkeypatch.setattr(vaes, "encoding_dtype", lambda device, frames: torch.float16)
    latent = vaes.frame_encoder(Context(CPU, torch.float32, note=notes.append), part)(frames)
    assert latent.isfinite().all() and torch.equal(latent, part.load(CPU).encode(frames, CPU))
    assert told(notes, "overflowed in float16", "float32")


def test_a_cpu_encodes_in_float32():
    assert encoding_dtype(CPU, 22) == torch.float32


@on_the_card
def test_a_card_encodes_video_in_float16_and_a_picture_in_float32(tiny, monkeypatch):
    seen, encode = [], VideoVae.encode
    monkeypatch.setattr(VideoVae, "encode", lambda *given: seen.append(given[3]) or encode(*given))
    with simulated_card():
        encoder = vaes.frame_encoder(Context(CUDA, torch.bfloat16), CheckpointFolder(tiny).video_vae())
        assert [encoder(levels(frames)).shape[2] for frames in (1, 22)] == [1, 7]
    assert seen == [torch.float32, torch.float16]


@on_the_card
def test_a_card_whose_float16_convolution_fails_its_trial_encodes_in_float32(monkeypatch):
    def convolve(x, *others):
        if x.dtype == torch.float16:
            raise RuntimeError("no engine for this computation")

    with simulated_card():
        monkeypatch.setattr(video_encoder.F, "conv3d", convolve)
        assert encoding_dtype(CUDA, 22) == torch.float32
        assert told(kitchen.failed_trials(), "PyTorch", "float16 convolution")


@on_the_card
@pytest.mark.kitchen
def test_the_estimate_is_above_the_cards_peak():
    with simulated_card() as card:
        vae = random_encoder(production.VIDEO_VAE, CUDA)
        dtype, tally = encoding_dtype(CUDA, 22), card.count()
        vae.posterior(levels(22, 256, 256), CUDA, dtype)
        assert kitchen.failed_trials() == []
    has_kernel = not kitchen.lacking(KERNEL)
    assert tally.calls[KERNEL] == 2 * 29 * has_kernel
    room = video_encode_bytes(vae.config.encoder, 22, dtype) / tally.peak_bytes
    assert 1 <= (0.75 * room if has_kernel else room) <= 1.3


@on_the_card
@needs_kernel
def test_it_moves_less_than_stocks_calls():
    half, exact = vae_counts(ClipShape(Canvas(256, 256), 124))
    assert half.is_met and half.limit == half.stock < exact.ours / 2
