"""`h3 generate` against diffusers' whole pipeline, for the same seed."""

import av
import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_h3.h3.pipeline.deliver.decoding import film_frames, film_sound
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.films import random_film
from comfyui_h3.harness.pictures import picture
from support import networks
from support.command import h3
from support.compare import assert_matches, distance, outside_crossings
from support.reference import pipeline, run_reference

PROMPT = "A kite. <d>[English] Look!</d> 风筝"
SEED, STEPS = 7, 2
LATENT_TOLERANCE = 1e-4
KEYFRAME_TOLERANCE = 5e-4  # a keyframe's latent is rounded through float16, which can flip


@pytest.fixture
def generate(tiny, tmp_path):
    def run(width, height, frames, prompt=PROMPT, output="out.png", **keyframes):
        flags = ["--width", width, "--height", height, "--frames", frames, "--allow-untrained-length"]
        for name, flag in ("image", "--first-frame"), ("last_image", "--last-frame"):
            if name in keyframes:
                keyframes[name].save(tmp_path / f"{name}.png")
                flags += [flag, tmp_path / f"{name}.png"]
        latents = tmp_path / "out.safetensors"
        flags += ["--seed", SEED, "--steps", STEPS, "--save-latents", latents, "-o", tmp_path / output]
        h3("generate", "--model", tiny, "--prompt", prompt, *flags)
        return load_film(latents)

    return run


@pytest.fixture
def reference(tiny, monkeypatch):
    # Its least length is a check on the request only, and short clips spare most of the time.
    monkeypatch.setattr(type(pipeline(tiny)), "min_duration", 0)

    def run(width, height, frames, **keyframes):
        size = {"width": width, "height": height, "num_frames": frames}
        return run_reference(tiny, steps=STEPS, seed=SEED, prompt=PROMPT, **size, **keyframes)

    return run


def frames_of(tiny, film):
    return torch.stack(list(film_frames(networks.video_vae(tiny).decode_window, film)))


def assert_sound_matches(tiny, film, expected):
    ours = film_sound(networks.audio_vae(tiny).decode, film, pytest.fail)
    shared = min(ours.shape[1], expected.shape[1])  # ours ends with the picture
    assert ours.shape[1] == round(film.frames / 24 * 32_000)
    peak = expected.abs().max().item()
    assert 0.01 < peak < 1, "silent or clipped sound would hide faults"
    assert_matches(ours[:, :shared], expected[:, :shared], 1e-4 * peak, ours[:, :shared].flip(0))


@pytest.mark.slow
def test_text_at_the_default_length(tiny, generate, reference):
    size = 288, 96, 124
    expected = reference(*size)
    film, control = generate(*size), generate(*size, prompt=PROMPT.replace("kite", "bird"))

    assert_matches(film.latents, expected.latents, LATENT_TOLERANCE, control.latents)
    assert_sound_matches(tiny, film, expected.sound)
    assert distance(frames_of(tiny, film), expected.frames) <= 1 / 255


@pytest.mark.parametrize("given", [["image"], ["last_image"], ["image", "last_image"]], ids="+".join)
def test_keyframes(generate, reference, given):
    # Neither has the canvas's shape, so a stretch and a crop differ.
    pictures = {"image": picture(300, 120, 1), "last_image": picture(200, 130, 2)}
    keyframes = {name: pictures[name] for name in given}
    size = 288, 96, 22
    control = generate(*size, **keyframes | {given[-1]: picture(200, 130, 3)})

    ours, expected = generate(*size, **keyframes), reference(*size, **keyframes)
    assert_matches(ours.latents, expected.latents, KEYFRAME_TOLERANCE, control.latents)


def test_frames_and_sound_on_three_by_two_tiles(tiny, tmp_path, generate, reference):
    size = 480, 288, 22
    expected, film, control = reference(*size), generate(*size, output="out.mp4"), random_film(*size)

    assert_matches(film.latents, expected.latents, LATENT_TOLERANCE, control.latents)
    ours, theirs, other = map(
        outside_crossings, (frames_of(tiny, film), expected.frames, frames_of(tiny, control))
    )
    assert_matches(ours, theirs, 1 / 255, other)
    assert_sound_matches(tiny, film, expected.sound)

    # H.264 is lossy, so the file's frames can only be told apart from their neighbours.
    with av.open(tmp_path / "out.mp4") as container:
        written = np.stack([frame.to_ndarray(format="gray")[:32] for frame in container.decode(video=0)])
    luma = expected.frames[:, :32] @ torch.tensor([0.2126, 0.7152, 0.0722]) * 255
    nearest = torch.cdist(torch.from_numpy(written).flatten(1).float(), luma.flatten(1)).argmin(dim=1)
    assert nearest.tolist() == list(range(22))


def test_a_png_is_the_first_frame_of_five(tiny, tmp_path, generate, reference, monkeypatch):
    # diffusers finds no window in two latents. The still is defined by repeating the last one up to seven.
    vae = pipeline(tiny).vae
    decode = vae.decode
    monkeypatch.setattr(vae, "decode", lambda z, **options: decode(z[:, :, [0, 1, 1, 1, 1, 1, 1]], **options))
    size = 288, 96, 5
    expected, control, film = reference(*size), generate(*size, prompt="Rain."), generate(*size)

    assert_matches(film.latents, expected.latents, LATENT_TOLERANCE, control.latents)
    other = frames_of(tiny, control)
    assert_matches(frames_of(tiny, film), expected.frames[:5], 1 / 255, other)
    assert_matches(np.array(Image.open(tmp_path / "out.png")) / 255, expected.frames[0], 1 / 255, other[0])
