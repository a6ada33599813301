"""What overflows in the float16 decoder is decoded again in float32, with no second copy of its weights."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.models.runtime import torch_attention
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.models.working_memory import latent_decode_bytes
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.decoder import Decoder
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.pipeline.vaes import frame_decoder
from comfyui_h3.h3.weights.opening import open_video_vae
from comfyui_h3.harness import production
from comfyui_h3.harness.contenders import int8_video_vae
from comfyui_h3.harness.films import noise
from comfyui_h3.harness.gpu_timing import SMALL
from comfyui_h3.harness.meter import measure
from support.compare import assert_matches, distance, told
from support.kitchen import use_kernels
from support.light_vaes import light, sol, write_vae
from support.networks import CPU
from support.overflow import in_float16, overflowing

LATENT = noise(1, 24, 12, 2, 2)


def frames(part, latent=LATENT):
    notes = []
    decode = frame_decoder(Context(CPU, torch.float32, note=notes.append), part)
    return torch.stack(list(decode_frames(decode, latent))), notes


@pytest.mark.parametrize("kind", [dict, light, sol])
def test_an_overflow_gives_the_frames_of_float32_and_one_note(models, tmp_path, kind, monkeypatch):
    part = open_video_vae(write_vae(models, tmp_path / "vae.safetensors", kind, overflowing))
    expected, control = frames(part)[0], frames(part, LATENT.flip(-1))[0]
    in_float16(monkeypatch.setattr)
    assert part.load(CPU).decode_window(LATENT[:, :, :7]).isnan().any()
    found, notes = frames(part)
    assert_matches(found, expected, 1 / 255, control)
    assert len(notes) == 1 and told(notes, "overflowed in float16", "float32")


@pytest.mark.parametrize("kind", [dict, sol])
def test_only_what_overflows_is_decoded_again(models, tmp_path, kind, monkeypatch):
    part = open_video_vae(write_vae(models, tmp_path / "vae.safetensors", kind))
    calm = noise(1, 24, 32, 2, 2)
    loud = torch.cat([calm[:, :, :-1], 1e7 * calm[:, :, -1:]], dim=2)
    exact = frames(part, loud)[0]
    in_float16(monkeypatch.setattr)
    (found, notes), (half, no_notes) = frames(part, loud), frames(part, calm)
    assert torch.equal(found[:17], half[:17]) and not torch.equal(found[:17], exact[:17])
    assert found.shape == exact.shape and distance(found, exact) < 1 / 255
    assert len(notes) == 1 and no_notes == []


def test_a_damaged_latent_is_not_taken_for_an_overflow(models, tmp_path, monkeypatch):
    in_float16(monkeypatch.setattr)
    assert frames(open_video_vae(write_vae(models, tmp_path / "vae.safetensors")), LATENT * torch.nan)[1] == []


@pytest.mark.kitchen
@pytest.mark.parametrize("has_kernels", [False, True])
def test_the_int8_decoder_runs_again_with_exact_attention(has_kernels, monkeypatch):
    def attend(query, key, value):
        attended.append(query.dtype)
        return torch_attention(query, key, value)

    if has_kernels:
        use_kernels(monkeypatch)
    config = replace(SMALL.vae, decoder=replace(SMALL.vae.decoder, depth=1))
    vae, exact = (int8_video_vae(config, CPU, exact) for exact in (False, True))
    latent, attended, notes = 1e7 * LATENT[:, :, :7], [], []
    decoder = Decoder(
        config.decoder, CPU, torch.float16, lambda _: nullcontext(vae), lambda: attend, notes.append
    )
    with torch.no_grad():
        assert_matches(
            decoder.frames()(latent), exact.decode_window(latent), 0.01, exact.decode_window(-latent)
        )
    assert attended == [torch.float16] and told(notes, "overflowed")


@pytest.mark.parametrize("is_sol", [False, True])
def test_float32_takes_no_more_memory_than_is_asked_for(is_sol):
    config = replace(production.VIDEO_VAE.decoder, depth=3, is_sol=is_sol)
    with torch.device("meta"):
        vae = VideoVae(replace(production.VIDEO_VAE, decoder=config, has_encoder=False), torch.float16)
    latent = torch.empty(ClipShape(Canvas(512, 288), 22).video_latent, device="meta")
    peak = measure(lambda: vae.decode_window(latent, dtype=torch.float32)).peak_bytes
    assert 1 <= latent_decode_bytes(config, latent.shape, torch.float32, torch.float16) / peak <= 1.5
