"""Both VAEs, both ways, against diffusers'."""

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition

from comfyui_h3.h3.models.vae import audio
from comfyui_h3.h3.models.vae.video import VideoVae, tile_starts
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.films import noise, random_latents
from comfyui_h3.harness.pictures import picture
from support import networks
from support.compare import assert_matches, outside_crossings
from support.reference import pipeline

PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def channels(values, like):
    return torch.tensor(values).view(-1, *[1] * (like.ndim - 2))


def restored(vae, latent):
    return latent * channels(vae.config.latents_std, latent) + channels(vae.config.latents_mean, latent)


def levels(width, height, frames, seed=0):
    return torch.from_numpy(np.stack([picture(width, height, seed + frame) for frame in range(frames)]))


def decoded(vae, latent):
    return torch.stack(list(decode_frames(vae.decode_window, latent)))


def test_tiles_start_where_diffusers_starts_them(tiny):
    assert [16 * start for start in tile_starts(768 // 16)] == [0, 160, 336, 512]
    for side in range(32, 8192 + 1, 32):
        assert [16 * start for start in tile_starts(side // 16)] == pipeline(tiny).vae._split_tiles(
            side, 256, 64
        )[0]


@pytest.mark.parametrize(("width", "height", "frames"), [(288, 288, 1), (32, 288, 5), (64, 32, 22)])
def test_video_posterior(tiny, width, height, frames):
    source, vae = levels(width, height, frames), networks.video_vae(tiny)
    pixels = source.movedim(-1, 0)[None] / 255
    normalised = (pixels - channels(PIXEL_MEAN, pixels)) / channels(PIXEL_STD, pixels)
    expected = pipeline(tiny).vae.encode(normalised).latent_dist

    control = vae.posterior(source.roll(1, dims=2), networks.CPU)
    assert_matches(vae.posterior(source, networks.CPU), (expected.mean, expected.logvar), TOLERANCE, control)


@pytest.mark.parametrize("as_floats", [False, True])
def test_a_condition_is_the_references_sample(tiny, as_floats):
    source, vae = levels(96, 64, 1), networks.video_vae(tiny)
    expected = encode_vae_condition(pipeline(tiny).vae, source.movedim(-1, 0)[None], PIXEL_MEAN, PIXEL_STD)
    latent = vae.encode(source / 255 if as_floats else source, networks.CPU)

    mean = vae.config.statistics.normalise(vae.posterior(source, networks.CPU)[0])
    assert_matches(latent, expected, 2**-10 * expected.abs().max().item(), mean)  # one step of float16
    assert (latent == expected).float().mean() > 0.98, "without that rounding, hardly any would be equal"


@pytest.mark.parametrize(("width", "height", "frames"), [(32, 480, 22), (448, 448, 22), (96, 64, 56)])
def test_video_decode(tiny, width, height, frames):
    latent, theirs = random_latents(width, height, frames).video, pipeline(tiny).vae
    pixels = theirs.decode(restored(theirs, latent)).sample
    expected = (
        (pixels * channels(PIXEL_STD, pixels) + channels(PIXEL_MEAN, pixels)).clamp(0, 1)[0].movedim(0, -1)
    )

    vae = networks.video_vae(tiny)
    ours, theirs, control = map(
        outside_crossings, (decoded(vae, latent), expected, decoded(vae, latent.flip(2)))
    )
    assert_matches(ours, theirs, TOLERANCE, control)


def test_float16_decoding_keeps_norms_and_encoder_in_float32(tiny):
    exact = networks.video_vae(tiny)
    half = VideoVae(exact.config, dtype=torch.float16)
    half.load_state_dict(exact.state_dict())
    for name, weight in half.state_dict().items():
        is_matmul = name.startswith("decoder.") and "norm" not in name and "scale" not in name
        assert weight.dtype == (torch.float16 if is_matmul else torch.float32), name

    latent = random_latents().video
    frames = decoded(half, latent)
    assert frames.dtype == torch.float32
    assert_matches(frames, decoded(exact, latent), 1 / 255, decoded(half, latent.flip(2)))


@pytest.mark.parametrize("samples", [8000, 8001, 300])
def test_audio_encode(tiny, samples):
    sound, theirs, vae = 0.3 * noise(2, samples), pipeline(tiny).audio_vae, networks.audio_vae(tiny)
    expected = theirs.encode(sound[:, None]).latent_dist.mode().transpose(0, 1)[None]
    ours, swapped = (restored(theirs, vae.encode(source)) for source in (sound, sound.flip(0)))
    assert_matches(ours, expected, TOLERANCE, swapped)


def test_audio_decode(tiny):
    latent, theirs, vae = random_latents(frames=5).audio, pipeline(tiny).audio_vae, networks.audio_vae(tiny)
    expected = theirs.decode(restored(theirs, latent)[0].transpose(0, 1)).sample[:, 0]
    assert_matches(vae.decode(latent), expected, 1e-4 * expected.abs().max().item(), vae.decode(latent.flip(2)))


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(("length", "sizes"), [(92, [92]), (93, [83] * 2), (133, [88] * 4)])
def test_long_sound_decodes_in_equal_windows_to_the_wholes_result(tiny, monkeypatch, length, sizes):
    vae = CheckpointFolder(tiny).audio_vae().load(torch.device("cpu"))
    latent = torch.randn(1, 32, 2, length, generator=torch.Generator().manual_seed(0))
    whole, seen = vae.decode(latent), []
    vae.decoder.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[-1]))
    monkeypatch.setattr(audio, "_WINDOW", 20)
    windowed = vae.decode(latent)
    assert seen == sizes * 2  # left and right
    monkeypatch.setattr(audio, "REACH", 2)
    assert_matches(windowed, whole, 1e-5, control=vae.decode(latent))
