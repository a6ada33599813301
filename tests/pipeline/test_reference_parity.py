"""References through the command line, against diffusers' whole pipeline."""

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import references as theirs

from comfyui_h3.h3.diffusion import geometry
from comfyui_h3.h3.request import media
from comfyui_h3.harness.media_files import LOSSLESS, footage, hiss, write_sound, write_video
from comfyui_h3.harness.pictures import picture
from support.command import h3
from support.compare import assert_matches
from support.reference import pipeline
from support.renders import saved_latents

TOLERANCE = 5e-4  # the posterior's rounding through float16 can flip
PROMPT = "A fox. <d>[English] Hi.</d>"
FRAMES, STEPS, SEED = 39, 2, 7


class Files:
    """Each method gives a file for us, and the same media for diffusers."""

    def __init__(self, folder):
        self._paths = (folder / str(number) for number in range(99))

    def picture(self, width, height, seed=0):
        image, path = picture(width, height, seed), next(self._paths).with_suffix(".png")
        image.save(path)
        return path, theirs.MiniMaxH3ImageReference(image=image)

    def sound(self, samples, seed=0, channels=2):
        sound = hiss(samples, seed)[:channels]
        path = write_sound(next(self._paths).with_suffix(".wav"), sound)
        return path, theirs.MiniMaxH3AudioReference(audio=torch.from_numpy(sound), sample_rate=32_000)

    def video(self, count, rate=24, size=(160, 56), seed=0, sound=None):
        frames, path = footage(count, *size, seed), next(self._paths).with_suffix(".nut")
        write_video(path, frames, rate, sound=sound, **LOSSLESS)
        heard = {} if sound is None else {"audio": torch.from_numpy(sound), "sample_rate": 32_000}
        return path, theirs.MiniMaxH3VideoReference(frames=frames, fps=rate, **heard)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def small(tiny, monkeypatch):
    """Shrinks the official sizes on both sides. test_arithmetic_properties.py compares the real ones."""
    monkeypatch.setattr(media, "PICTURE_SHORT_EDGE", 96)
    monkeypatch.setattr(geometry, "OFFICIAL_SHORT_EDGE", 32)
    monkeypatch.setattr(geometry, "OFFICIAL_AREA", 32 * 96)
    sizes = {"reference_image_short_edge": 96, "canvas_short_edge": 32, "canvas_max_pixels": 32 * 96}
    real = {name: pipeline(tiny).config[name] for name in sizes}
    pipeline(tiny).register_to_config(**sizes)
    yield
    pipeline(tiny).register_to_config(**real)


@pytest.fixture
def compare(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(type(pipeline(tiny)), "min_duration", 0)  # a check only, which would cost time

    def ours(given, size="official"):
        flags = [part for path, _ in given for part in ("--reference", path)]
        h3(
            *("generate", "--model", tiny, "--prompt", PROMPT, "--width", 64, "--height", 32),
            *("--frames", FRAMES, "--allow-untrained-length", "--steps", STEPS, "--seed", SEED),
            *("-o", tmp_path / "out.png", "--save-latents", tmp_path / "out.safetensors"),
            *("--reference-size", size, *flags),
        )
        return saved_latents(tmp_path / "out.safetensors")

    def check(given, control, control_size="official"):
        result = pipeline(tiny)(
            prompt=PROMPT,
            references=[reference for _, reference in given],
            **{"width": 64, "height": 32, "num_frames": FRAMES, "num_inference_steps": STEPS + 1},
            generator=torch.Generator("cpu").manual_seed(SEED),
            output=["latents", "audio_latents"],
        )
        expected = result["latents"], result["audio_latents"].transpose(0, 1)[None]
        assert_matches(ours(given), expected, TOLERANCE, control=ours(control, control_size))

    return check


@pytest.mark.slow
def test_a_picture_at_the_real_size(compare, files):
    given = [files.picture(100, 97)]
    compare(given, control=given, control_size="max")


def test_pictures(small, compare, files):
    wide, tall = files.picture(700, 190), files.picture(50, 75, seed=1)
    compare([wide, tall], control=[tall, wide])


@pytest.mark.slow
def test_a_silent_video_off_the_grid(small, compare, files):
    compare([files.video(30)], control=[files.video(30, seed=1)])


@pytest.mark.slow
def test_a_long_60_fps_video_with_sound(small, compare, files):
    given, other_sound = (files.video(120, 60, (50, 90), sound=hiss(64_000, seed)) for seed in (0, 1))
    compare([given], control=[other_sound])


def test_a_sound(small, compare, files):
    face = files.picture(64, 64)
    compare([face, files.sound(30_333)], control=[face, files.sound(30_333, seed=1)])


def test_a_mixed_order(small, compare, files):
    voice, face = files.sound(90_000, channels=1), files.picture(90, 60)
    dance, pan = files.video(14, 15, sound=hiss(45_001, 1)), files.video(35, 30, (120, 60), seed=1)
    room = files.picture(40, 70, seed=1)
    compare([voice, dance, face, pan, room], control=[dance, voice, face, pan, room])
