"""Formats, trimming and colour matching from the command line and from Python, on the tiny model."""

import numpy as np
import pytest

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, write_video
from support.command import h3, refusal
from support.ffprobe import streams
from support.stand_in_vaes import pictures_in, sound_in

SETTINGS = {"prompt": "风筝", "seed": 3}


@pytest.fixture(scope="module")
def latents(tmp_path_factory):
    segments = Segment(random_latents(32, 32, 5)), Segment(random_latents(32, 32, 22, seed=1), 5)
    save_film(Film(segments, settings=SETTINGS), path := tmp_path_factory.mktemp("film") / "film")
    return path


@pytest.fixture(scope="module")
def clip(tiny, latents):
    return H3Pipeline.from_pretrained(tiny, resume=False).load(latents, callback=lambda event: None)


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.webm", "a.wav", "a.flac", "f_%04d.png"])
def test_h3_check_reads_the_settings_back(clip, tmp_path, name):
    result = clip.save(tmp_path / name, trim_to=0.125, codec="hevc" if name == "a.mp4" else None)
    checked = h3("check", tmp_path / name.replace("%04d", "0003"))
    assert (
        checked["settings"] == SETTINGS | {"trim_to": 0.125} and result.items() >= checked["settings"].items()
    )


def test_the_flags_give_what_the_keywords_give(tiny, latents, clip, tmp_path):
    result = h3(
        "decode", latents, f"--model={tiny}", "-o", tmp_path / "a.mkv", "--trim-to=0.5", "--match-color"
    )
    assert (result["frames"], result["seconds"], result["health"]["frames"]) == (12, 0.5, 12)
    assert result["match_color"] and any("Colour matching is on" in note for note in result["notes"])
    frames = list(clip.frames(0, 12, bits=16, match_color=True))
    assert np.array_equal(pictures_in(tmp_path / "a.mkv", "gbrp16le"), frames)
    assert np.abs(sound_in(tmp_path / "a.mkv")[0] - clip.sound[:, :16_000]).max() < 1e-6
    assert np.array_equal(list(clip.frames(3, -1)), list(clip.frames())[3:-1])
    assert clip.health.frames == 22


def test_a_render_to_sound_alone_loads_no_video_decoder(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr(VideoVae, "__init__")
    size = "--width=32", "--height=32", "--frames=5", "--steps=1"
    result = h3("generate", f"--model={tiny}", "--prompt=Rain.", *size, "-o", tmp_path / "a.wav")
    assert result["health"]["frames"] == 0 and sound_in(tmp_path / "a.wav")[0].shape == (2, 6667)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "a.gif"], ".mp4, .mov, .mkv, .webm, .png, .wav, .flac, .otio, .jpg, .jpeg or .webp"),
        (["--codec=prores"], "Use h264 or hevc, or name a .mov"),
        (["--codec=hevc", "-o", "a.webm"], "Use vp9, or name a .mp4"),
        (["--trim-to=0"], "above 0"),
        (["--trim-to=nan"], "above 0"),
        (["--size=1080p"], "such as 1920x1080"),
        (["--size=8x9000"], "16 to 8192"),
        (["--fps=0"], "1 to 240"),
        (["--fps=nan"], "1 to 240"),
        (["--loudness=14"], "such as -14"),
        (["--codec=hevc", "-o", "a.otio"], "name a .mp4"),
        (["--trim-to=30"], "lasts 0.917 s"),
        (["-o", "absent/f_%04d.png"], "does not exist"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(tiny, latents, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    assert words in refusal("decode", latents, f"--model={tiny}", "-o", "a.mp4", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mistake", [{"start": 22}, {"stop": 23}, {"start": 1.5}, {"bits": 10}])
def test_a_wrong_range_is_refused_at_the_call(clip, mistake):
    with pytest.raises(H3Error):
        clip.frames(**mistake)


@pytest.mark.parametrize(
    ("command", "source", "flags", "seconds"),
    [
        ("generate", None, ["--frames=22"], 22 / 24),
        ("extend", "latents", ["--frames=22", "--overlap=5"], 39 / 24),
        ("extend", "video", ["--frames=22", "--cut"], 1 + 22 / 20),  # the model takes each of 10 fps twice
        ("edit", "video", ["--frames=22"], 1),
        ("redo", "latents", ["--clip=1", "--frames=39"], 56 / 24),
        ("refine", "latents", [], 22 / 24),
    ],
)
def test_too_long_a_trim_is_refused_before_the_render(
    tiny, latents, tmp_path, monkeypatch, command, source, flags, seconds
):
    monkeypatch.delattr(TextEncoder, "encode_group")
    sources = {None: [], "latents": [latents], "video": [write_video(tmp_path / "v.mp4", footage(10), 10)]}
    flags = [*sources[source], *flags, *["--allow-untrained-length"] * bool(flags), "--prompt=Rain."]
    command = command, *flags, f"--model={tiny}", "--no-resume", "-o", tmp_path / "a.mp4"
    assert f"lasts {seconds:.3f} s" in refusal(*command, f"--trim-to={seconds + 0.1}")
    with pytest.raises(AttributeError, match="encode"):  # the control: its whole length goes on to the render
        h3(*command, f"--trim-to={seconds}")


@pytest.mark.slow
def test_the_length_that_a_trim_is_checked_against_is_the_files(tiny, tmp_path):
    source, path = write_video(tmp_path / "v.mp4", footage(10), 10), tmp_path / "a.mp4"
    flags = "--frames=22", "--cut", "--allow-untrained-length", "--megapixels=0.002", "--steps=1"
    command = "extend", source, *flags, "--prompt=Rain.", f"--model={tiny}", "--no-resume", "-o", path
    h3(*command)
    seconds = float(streams(path, "video")[0]["duration"])
    assert f"lasts {seconds:.3f} s" in refusal(*command, "--trim-to=9")


def test_the_sound_of_a_video_that_stays_silent_is_refused_before_the_render(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr(TextEncoder, "encode_group")
    source, flags = write_video(tmp_path / "v.mp4", footage(22)), ["--frames=22", "--allow-untrained-length"]
    command = (
        "edit",
        source,
        *flags,
        "--prompt=Rain.",
        f"--model={tiny}",
        "--no-resume",
        "-o",
        tmp_path / "a.wav",
    )
    assert "is silent, so there is no sound to write" in refusal(*command, "--keep=sound")
    with pytest.raises(AttributeError, match="encode"):  # the control: it is given a sound
        h3(*command, "--keep=picture")
