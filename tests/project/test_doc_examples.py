"""Every Python example in the docs, as it is printed. A page's examples run in order, as one script."""

import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import av
import pytest
import tomlkit
import torch
from safetensors.torch import load_file

from comfyui_h3 import H3Pipeline, finetune
from comfyui_h3.h3.pipeline import pipeline
from comfyui_h3.h3.request.request import ShotRequest
from comfyui_h3.harness.media_files import footage, write_video
from comfyui_h3.harness.pictures import picture
from support.command import h3
from support.interface import KEPT
from support.loras import random_lora, write_lora
from support.networks import dit
from support.training import ROWS, read_lines, train_arguments, write_clips, write_rows

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.name: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
PAGES |= {str(path): path.read_text("utf-8") for path in ROOT.glob("js/docs/**/*.md")}


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def run(page):
    Path("example.py").write_text("\n".join(blocks(page)), encoding="utf-8")
    return runpy.run_path("example.py")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _as_a_user_has_it(models, tiny, monkeypatch):
    """With the files that the examples name, and each clip made small."""
    (shutil.copytree(models, Path("ComfyUI/models")) / "loras").mkdir(exist_ok=True)
    write_lora(Path("ComfyUI/models/loras/turbo.safetensors"), random_lora(dit(tiny)))
    picture(90, 120).save("singer.png")
    write_video(Path("dance.mp4"), footage(20))
    make_clip, small = pipeline.make_clip, {"width": 64, "height": 32, "num_frames": 39}

    def shrunk(components, request):
        if isinstance(request, ShotRequest):
            request = replace(request, **small, steps=request.steps or 1, allow_untrained_length=True)
        return make_clip(components, request)

    monkeypatch.setattr(pipeline, "make_clip", shrunk)


def test_no_page_has_an_example_that_is_not_run():
    tested = {
        "README.md",
        "python.md",
        "editing.md",
        "longer-films.md",
        "formats.md",
        "training.md",
        "finetuning.md",
        "api.md",
    }  # the last in test_api_clients.py
    assert {page for page in PAGES if blocks(page, "py(?:thon3?)?")} == tested
    assert blocks("README.md") == blocks("python.md")[:1]


@pytest.mark.usefixtures("_as_a_user_has_it")
def test_the_python_page(capsys):
    names = run("python.md")
    with av.open("kite.mp4") as file:
        assert sum(1 for _ in file.decode(video=0)) == 39
    assert names["clip"].settings["loras"] == [["turbo.safetensors", 1]]
    assert len(names["brightness"]) == 2 * 39 - 22
    assert "ref2va" in names["dance"].settings["model"] and 0.19 < names["sung"].sound.max() < 0.21
    assert "Resuming after step 1 of 4." in names["fox"].notes
    assert "no fit called 'squash'" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("_as_a_user_has_it")
def test_the_fine_tuning_page(monkeypatch):
    write_clips(Path("clips"))
    short = {"iterations": 1, "sample_steps": 1}
    monkeypatch.setattr("comfyui_h3.finetune", lambda *paths, **keywords: finetune(*paths, **keywords | short))
    assert run("finetuning.md")["run"].lora.exists() and Path("runs/my-dog/samples/00001-1.mp4").exists()
    assert h3("check", "rex.mp4")["settings"]["loras"] == [["my-dog/lora.safetensors", 1]]


@pytest.mark.usefixtures("_as_a_user_has_it")
def test_the_editing_page():
    run("editing.md")
    with av.open("with_sound.mp4") as file:
        assert (file.streams.video[0].frames, len(file.streams.audio)) == (20, 1)


@pytest.mark.usefixtures("_as_a_user_has_it")
def test_the_films_page():
    assert [clip["prompt"][:5] for clip in run("longer-films.md")["film"].clips] == ["A red", "A chi"]
    with av.open("kite.mp4") as file:
        assert file.streams.video[0].frames == 39


def test_a_latents_file_from_a_script(tiny):
    shutil.copy(KEPT / "film_v1.h3latent", "clip.safetensors")
    run("formats.md")
    swapped = H3Pipeline.from_pretrained(tiny).load("swapped.safetensors").latents.audio
    assert torch.equal(swapped[:, :, 0], load_file("clip.safetensors")["audio"][:, :, 1])


def test_a_reward_from_another_package(tiny, tmp_path, monkeypatch):
    (info := tmp_path / "my_rewards-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my_rewards\nVersion: 1\n")
    ((group, entries),) = tomlkit.parse(*blocks("training.md", "toml"))["project"]["entry-points"].items()
    (info / "entry_points.txt").write_text(
        "\n".join([f"[{group}]", *(f"{k} = {v}" for k, v in entries.items())])
    )
    (tmp_path / "my_rewards.py").write_text(*blocks("training.md"))
    monkeypatch.syspath_prepend(tmp_path)
    h3(*train_arguments(tiny, write_rows(tmp_path / "a.jsonl", ROWS["text"]), "run", "--reward=brightness"))
    assert 0.2 < read_lines(tmp_path / "run" / "metrics.jsonl")[0]["reward/brightness"] < 0.8
