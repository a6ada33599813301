"""Work that the release `1a8469b` began goes on without being done again. The release itself begins it."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.sample.local_engine import LocalEngine
from comfyui_h3.harness.pictures import picture
from support.command import h3
from support.compare import assert_matches, told
from support.loras import random_lora, write_lora
from support.networks import dit
from support.renders import saved_latents
from support.stand_in_vaes import sound_in
from support.training import write_rows

pytestmark = pytest.mark.slow
RELEASE = "1a8469b"
ROOT = Path(__file__).resolve().parents[2]
SIZE = "--width=64", "--height=32", "--allow-untrained-length"
# All in one process, which spares importing torch for each.
BEGIN = """
import json, sys
import numpy as np
from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.cli import main
for command in json.loads(sys.argv[1]):
    assert main(command) == 0
exec(sys.argv[2])
"""
SUNG_FILM = """
rows = ["Kite.", {"prompt": "Boat.", "overlap": 5}, "Kite.", "Kite."]
song = np.sin(np.arange(96_000) / 9), 32_000
size = dict(width=64, height=32, num_frames=22, allow_untrained_length=True, steps=1, soundtrack=song)
pipe = H3Pipeline.from_pretrained(model, resume=False)
clips = pipe.batch(rows, "film.mp4", save_latents="film", **size, **more)
"""
SHORT_LINE = """
size = dict(width=32, height=32, num_frames=22, allow_untrained_length=True, steps=1)
line = np.sin(np.arange(24_000) / 9), 48_000
clips = H3Pipeline.from_pretrained(model, resume=False).batch(["Kite."], "line.mp4", soundtrack=line, **size)
"""


@pytest.fixture(scope="module")
def commands(tiny):
    model = f"--model={tiny}"
    batch = (
        "batch",
        "a.csv",
        model,
        *SIZE,
        "--frames=5",
        "--steps=1",
        "--no-resume",
        "--lora=lora.safetensors:0.5",
    )
    training = model, *SIZE, "--frames=5", "--rank=1"
    clip = "--frames=22", "--steps=2", "--seed=3", "--solver=adams", "--lora=lora.safetensors:0.5"
    return {
        "generate": [
            "generate",
            model,
            *SIZE,
            *clip,
            "--prompt=Kite.",
            "-o",
            "kite.mp4",
            "--save-latents=kite",
        ],
        "batch": [*batch, "--format=png", "-o", "clips"],
        "finetune": ["finetune", *training, "--data=stills", "--out=tuned", "--sample-every=0"],
        "train": [
            "train",
            *training,
            "--data=a.jsonl",
            "--out=run",
            "--steps=2",
            "--groups=1",
            "--group-size=2",
        ],
    }


@pytest.fixture(scope="module")
def begun(tiny, commands, tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the release {RELEASE}")
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("begun")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code / "comfyui_h3", filter="data")
    (folder / "stills").mkdir()
    for number in 1, 2:
        picture(64, 32, number).save(folder / "stills" / f"{number}.png")
        (folder / "stills" / f"{number}.txt").write_text(f"Kite {number}.")
    rows = "prompt,first_frame,guide,seeds,solver\nKite.,,,1-2,\nBoat.,stills/1.png,stills/2.png 3,,adams"
    (folder / "a.csv").write_text(rows)
    write_rows(folder / "a.jsonl", {"prompt": "A kite.", "gts": {"kites": [1, {"red": True}]}})
    write_lora(folder / "lora.safetensors", random_lora(dit(tiny)))
    lines = [commands["generate"], commands["batch"]]
    lines += [[*commands[name], "--iterations=1"] for name in ("finetune", "train")]
    script = [
        sys.executable,
        "-c",
        BEGIN,
        json.dumps(lines),
        f"model, more = {str(tiny)!r}, {{}}\n{SUNG_FILM}{SHORT_LINE}",
    ]
    done = subprocess.run(script, cwd=folder, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert (
        b'format_version":"1"' in (folder / "run" / "checkpoint.h3train").read_bytes()
    )  # and not our own code
    return folder


@pytest.fixture(autouse=True)
def _there(begun, monkeypatch):
    monkeypatch.chdir(begun)


def test_its_video_is_made_again_with_its_lora(tiny):
    def again(*changes):
        h3(
            "generate",
            f"--model={tiny}",
            "--like=kite.mp4",
            *changes,
            "-o",
            "again.wav",
            "--save-latents=again",
        )
        return saved_latents(Path("again"))

    assert_matches(again(), saved_latents(Path("kite")), 1e-5, control=again("--seed=0"))


def statuses(result):
    return [clip["status"] for clip in result["clips"]]


def test_a_batch_is_sampled_again_only_if_its_lora_is_read_otherwise(commands, tmp_path):
    kept = [flag for flag in commands["batch"] if not flag.startswith("--lora")][:-1]
    folder = shutil.copytree("clips", tmp_path / "clips")
    assert statuses(h3(*kept, folder, "--lora=lora.safetensors:0.5:stacked")) == ["unchanged"] * 3
    assert statuses(h3(*kept, folder, "--lora=lora.safetensors:0.5:per-head")) == ["made"] * 3


def test_a_batch_is_not_sampled_again_unless_a_row_changes(commands, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LocalEngine, "run", None)
        assert statuses(h3(*commands["batch"])) == ["unchanged"] * 3
        Path("clips/a_002.png").unlink()
        assert statuses(h3(*commands["batch"])) == ["unchanged", "unchanged", "rewritten"]
    Path("a.csv").write_text(Path("a.csv").read_text().replace("adams", "euler"))
    assert statuses(h3(*commands["batch"])) == ["unchanged", "unchanged", "made"]
    assert statuses(h3(*commands["batch"])) == ["unchanged"] * 3


def test_a_film_is_not_sampled_again_and_today_gives_the_same_latents(tiny, tmp_path, monkeypatch):
    def run(**more):
        scope = {"H3Pipeline": H3Pipeline, "np": np, "model": tiny, "more": more}
        exec(SUNG_FILM, scope)  # noqa: S102 (the very call that the release made)
        return [clip.status for clip in scope["clips"]], load(Path("film").read_bytes())

    kept, theirs = run()
    monkeypatch.chdir(tmp_path)
    made, ours = run(pad_soundtrack=True)  # the song ends in the last clip
    assert (kept, made) == (["unchanged"] * 4, ["made"] * 4) and len(ours) == 9
    for name, latent in ours.items():
        torch.testing.assert_close(latent, theirs[name], rtol=0, atol=1e-4)


def test_a_film_under_a_48_khz_sound_is_only_written_again_with_that_sounds_own_rate(tiny, monkeypatch):
    monkeypatch.setattr(LocalEngine, "run", None)
    scope, before = {"H3Pipeline": H3Pipeline, "np": np, "model": tiny}, sound_in("line.mp4")[1]
    exec(SHORT_LINE, scope)  # noqa: S102
    assert (scope["clips"][0].status, before, sound_in("line.mp4")[1]) == ("rewritten", 32_000, 48_000)


def test_a_fine_tune_goes_on_from_its_checkpoint_and_its_encodings(commands, monkeypatch):
    for network, method in (TextEncoder, "encode"), (TextEncoder, "encode_group"), (VideoVae, "encode"):
        monkeypatch.setattr(network, method, None)
    for iteration in 1, 2:  # the second time from our own checkpoint
        result = h3(*commands["finetune"], f"--iterations={iteration + 1}")
        assert told(result["notes"], f"Resuming after iteration {iteration}") and not told(
            result["notes"], "although"
        )


def test_a_reward_run_goes_on_from_its_checkpoint(commands):
    for iteration in 1, 2:
        result = h3(*commands["train"], f"--iterations={iteration + 1}")
        assert (
            told(result["notes"], f"Resuming after iteration {iteration}")
            and len(result["rewards"]) == iteration + 1
        )
