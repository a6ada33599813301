"""The command line's entry points, and what it says to a mistake."""

import json
import os
import shutil
import subprocess
import sys

import av
import pytest
import torch

from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.weights.tensor_files import StoredTensor
from comfyui_h3.harness.films import random_film
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import distance
from support.links import make_pipe

SMALL = "--width", 64, "--height", 32, "--frames", 5, "--steps", 2


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def generate(tiny):
    """A later flag overrides an earlier one."""
    return "generate", "--model", tiny, "--prompt", "A kite.", "-o", "out.mp4"


@pytest.fixture
def no_weights(monkeypatch):
    def read(*_, **__):
        raise AssertionError("a weight was read")

    monkeypatch.setattr(StoredTensor, "read", read)


MISTAKES = [
    (["--frames", 120], ["120", "107 (4.46 s)", "124 (5.17 s)"]),
    (["--frames", 22], ["22", "107", "362", "--allow-untrained-length"]),
    (["--frames", 0], ["0 frames"]),
    (["--frames", "many"], ["--frames", "many"]),
    (["--seconds", "nan"], ["nan seconds"]),
    (["--seconds", 90], ["90 seconds"]),
    (["--frames", 124, "--seconds", 5], ["--frames", "--seconds"]),
    (["--width", 1000, "--height", 768], ["width of 1000", "992", "1024"]),
    (["--height", 720], ["height of 720", "704", "736"]),
    (["--width", -32], ["width of -32"]),
    (["--width", 10**400], ["width", "8192"]),
    (["--width", 1024, "--height", 32], ["1024×32", "4:1"]),
    (["--aspect-ratio", "wide"], ["wide", "16:9"]),
    (["--aspect-ratio", "1:0"], ["1×0"]),
    (["--megapixels", -1], ["-1 megapixels"]),
    (["--steps", 0], ["0 steps"]),
    (["--steps", 1001], ["1001 steps"]),
    (["--seed", -1], ["seed of -1"]),
    (["--seed", 2**64], [str(2**64)]),
    (["--crf", 0], ["crf of 0"]),
    (["-o", "out.avi"], ["out.avi", ".mp4"]),
    (["-o", "absent/out.mp4"], ["absent", "does not exist"]),
    (["-o", "x" * 300 + ".mp4"], ["name too long"]),
    (["--save-latents", "."], ["folder"]),
    (["--save-latents", "out.mp4"], ["out.mp4", "overwrite"]),
    (["--first-frame", "absent.png"], ["absent.png"]),
    (["--model", "absent"], ["absent", "does not exist"]),
    (["--model", "."], ["transformer"]),
    (["--device", "abacus"], ["abacus"]),
    (["--stesp", 4], ["--stesp"]),
]


@pytest.mark.parametrize(("flags", "words"), MISTAKES, ids=[" ".join(map(str, f))[:40] for f, _ in MISTAKES])
def test_a_mistake_gets_one_message_before_any_weight_is_read(generate, no_weights, tmp_path, flags, words):
    message = refusal(*generate, *flags)
    assert all(word in message for word in words), message
    assert not list(tmp_path.iterdir())


def test_a_correct_request_does_trip_that_guard(generate, no_weights):
    with pytest.raises(AssertionError, match="a weight was read"):
        h3(*generate, *SMALL)


def test_a_missing_decoder_is_found_before_sampling(tiny, generate, no_weights):
    shutil.copytree(tiny, "model", ignore=shutil.ignore_patterns("audio_vae"))
    assert "audio" in refusal(*generate, "--model", "model")


def test_an_input_is_never_overwritten(generate, tmp_path):
    picture(64, 32).save("start.png")
    assert "overwrite" in refusal(*generate, "--first-frame", "start.png", "-o", tmp_path / "start.png")


def test_an_output_that_starts_with_a_tilde_is_written_here(generate, tmp_path):
    h3(*generate, *SMALL, "-o", "~again.mp4")
    assert (tmp_path / "~again.mp4").is_file()


def test_a_pipe_is_not_replaced_by_a_file(generate):
    make_pipe("pipe")
    assert "pipe" in refusal(*generate, "--save-latents", "pipe")


def test_paths_with_spaces_and_cjk_and_decode_repeats_generate(tiny, generate, tmp_path):
    folder = tmp_path / "我的 作品 [1] 100%"
    model, start, latents = folder / "模型 h3", folder / "首帧 1.png", folder / "潜 空间.safetensors"
    shutil.copytree(tiny, model)
    picture(64, 32).save(start)
    flags = "--model", model, "--first-frame", start, "--save-latents", latents
    result = h3(*generate, *SMALL, *flags, "-o", folder / "成片 1.MP4")
    assert (result["output"], result["latents"]) == (str(folder / "成片 1.MP4"), str(latents))
    assert (result["width"], result["height"], result["frames"], result["steps"]) == (64, 32, 5, 2)

    h3("decode", latents, "--model", model, "-o", "~again.mp4")
    assert (tmp_path / "~again.mp4").read_bytes() == (folder / "成片 1.MP4").read_bytes()


def test_a_png_needs_no_frame_count_and_the_seed_decides_it(generate, tmp_path):
    def still(seed):
        flags = "--width", 64, "--height", 32, "--steps", 1, "--save-latents", "still.safetensors"
        result = h3(*generate, *flags, "--seed", seed, "--no-resume", "-o", "still.png")
        assert result["frames"] == 5
        return load_film(tmp_path / "still.safetensors").latents

    first = still(2**64 - 1)
    assert distance(first, still(2**64 - 1)) == 0
    assert distance(first, still(0)) > 1


def test_demo(tmp_path):
    (tmp_path / "h3-demo.mp4").write_bytes(earlier := b"\0\0\0\x20ftypisom")  # which the user did not name
    result = h3("demo")
    assert (tmp_path / "h3-demo.mp4").read_bytes() == earlier
    assert any("not H3" in note for note in result["notes"])
    with av.open(tmp_path / "h3-demo.2.mp4") as container:
        assert container.streams.video[0].frames == result["frames"]
        assert next(container.decode(audio=0)).to_ndarray().any()


def run_module(*arguments, flags=()):
    command = [sys.executable, *flags, "-m", "comfyui_h3", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"})


def test_the_module_refuses_without_importing_torch(generate):
    done = run_module(*generate, "--frames", 120, flags=["-X", "importtime"])
    imports = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if "import time:" in line]
    said = [line for line in done.stderr.splitlines() if "import time:" not in line]
    assert (done.returncode, done.stdout, len(said)) == (2, "", 1)
    assert "argparse" in imports
    assert "torch" not in imports


@pytest.mark.slow
def test_the_module_prints_only_json_on_stdout(tiny, tmp_path):
    save_film(random_film(frames=5), tmp_path / "film.safetensors")
    done = run_module("decode", "film.safetensors", "--model", tiny, "-o", "静.png", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["output"] == "静.png"
    assert (tmp_path / "静.png").read_bytes().startswith(b"\x89PNG")


def test_running_out_of_memory_outside_sampling_gets_one_message(generate, monkeypatch):
    def encode(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(TextEncoder, "encode_group", encode)
    assert "Ran out of memory" in refusal(*generate, *SMALL)
