"""`h3 finetune` and `finetune` from end to end, on the tiny checkpoint."""

import os
import shutil
import subprocess
import sys
import time

import av
import pytest
import torch
from PIL import Image

import comfyui_h3
from comfyui_h3.h3.training.finetune import example_cache, run
from support import loras, model_files, networks
from support.command import h3, refusal
from support.compare import distance
from support.training import (
    ROWS,
    finetune_arguments,
    read_lines,
    train_arguments,
    write_clips,
    write_media,
    write_rows,
)


def tensors(path):
    return [tensor for _, tensor in sorted(model_files.read(path)[0].items())]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("数据 é"))


@pytest.fixture(scope="module")
def finished(tiny, clips, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    samples = "--sample-every=2", "--sample-steps=1", "--sample-prompt=A kite.", "--sample-prompt=Rain."
    return out, h3(*finetune_arguments(tiny, clips, out, "--iterations=4", "--keep-every=3", *samples))


def test_a_folder_gives_a_lora_a_held_out_loss_a_plot_and_samples(tiny, finished):
    out, result = finished
    metrics = read_lines(out / "metrics.jsonl")
    assert [row["loss"] for row in metrics] == result["losses"] and len(metrics) == 4
    assert {row["loss/sound"] > 0 for row in metrics} == {True, False}
    assert result["held_out_losses"][-1] < result["held_out_losses"][0]
    with Image.open(result["plot"]) as plot:
        assert {(0x1F, 0x5F, 0xBF), (0xD9, 0x62, 0x0F)} <= {colour for _, colour in plot.getcolors(10_000)}
    assert result["samples"] == [str(out / f"samples/00004-{number}.mp4") for number in (1, 2)]
    assert len({path.read_bytes() for path in (out / "samples").iterdir()}) == 4
    with av.open(result["samples"][0]) as file:
        assert [frame.width for frame in file.decode(video=0)] == [64] * 5

    dit = networks.dit(tiny)
    (adapter,) = loras.load(dit, out / "lora.safetensors")
    assert len(adapter) == 8 and {update.scale for update in adapter.values()} == {1}
    assert distance(loras.velocity(dit, out / "lora-00003.safetensors"), loras.velocity(dit)) > 0.05


def test_python_resumes_a_stopped_run_exactly_from_files_that_have_moved(tiny, clips, finished, tmp_path):
    class Stop(Exception):
        pass

    def stop(event):
        if event.text == "Training" and event.done == 3:
            raise Stop

    settings = {"iterations": 4, "rank": 4, "learning_rate": 0.003, "save_every": 2, "sample_every": 0}
    with pytest.raises(Stop), torch.inference_mode():
        comfyui_h3.finetune(tiny, clips, tmp_path / "run", callback=stop, **settings)
    moved = (shutil.copytree(path, tmp_path / name) for name, path in {"model": tiny, "clips": clips}.items())
    with torch.no_grad():
        result = comfyui_h3.finetune(*moved, tmp_path / "run", callback=lambda event: None, **settings)
    assert "Resuming after iteration 3 of 4." in result.notes
    expected, earlier = (tensors(finished[0] / f"lora{name}.safetensors") for name in ("", "-00003"))
    assert distance(tensors(result.lora), expected) == 0 < distance(earlier, expected)


def test_samples_that_fail_cost_no_training(tiny, clips, tmp_path, monkeypatch):
    def fail(*_):
        raise failures.pop(0)

    failures = [torch.OutOfMemoryError(), KeyboardInterrupt()]
    monkeypatch.setattr(run, "sample_plainly", fail)
    notes, settings = [], {"iterations": 2, "rank": 4, "save_every": 1, "sample_every": 1}
    with pytest.raises(KeyboardInterrupt):
        comfyui_h3.finetune(tiny, clips, tmp_path, callback=lambda event: notes.append(event.text), **settings)
    assert "Warning: iteration 1's samples ran out of memory. Training goes on." in notes
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 2


@pytest.mark.slow
def test_a_killed_process_resumes_exactly(tiny, clips, tmp_path):
    def command(name):
        return finetune_arguments(tiny, clips, tmp_path / name, "--iterations=12", "--save-every=3")

    program = "import sys; from comfyui_h3.h3.cli import main; main(sys.argv[1:])"
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # as in this process: more add up in another order
    with subprocess.Popen([sys.executable, "-c", program, *command("killed")], env=one_thread) as process:
        while process.poll() is None and not (tmp_path / "killed/loss.png").exists():
            time.sleep(0.02)
        process.kill()
    assert any(note.startswith("Resuming after") for note in h3(*command("killed"))["notes"])
    h3(*command("unbroken"))
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    assert distance(tensors(killed / "checkpoint.h3train"), tensors(unbroken / "checkpoint.h3train")) == 0
    assert read_lines(killed / "metrics.jsonl") == read_lines(unbroken / "metrics.jsonl")


def test_going_on_encodes_nothing_again_and_another_run_is_refused(
    tiny, clips, finished, tmp_path, monkeypatch
):
    command = finetune_arguments(tiny, clips, out := shutil.copytree(finished[0], tmp_path / "run"))
    monkeypatch.delattr(example_cache, "encode_text")
    monkeypatch.delattr(example_cache, "visual_levels")
    assert h3(*command, "--iterations=5")["iterations"] == 5
    (shutil.copytree(clips, tmp_path / "edited") / "0.txt").write_text("Snow.")
    message = refusal(*command, "--guidance=1", "--data", tmp_path / "edited")
    assert "guidance was 3.5 and is now 1.0, the dataset changed." in message
    prompts = write_rows(tmp_path / "a.jsonl", ROWS["text"])
    assert "holds a run of fine-tuning" in refusal(*train_arguments(tiny, prompts, out))


@pytest.mark.parametrize("task", ["keyframes", "references"])
def test_keyframes_and_references_reach_the_model(tiny, tmp_path, task, monkeypatch):
    seen, forward = [], (dit := type(networks.dit(tiny))).forward
    monkeypatch.setattr(dit, "forward", lambda *inputs: seen.append(inputs[4]) or forward(*inputs))
    row = {"video": "media/clip.mp4", **(ROWS[task] if task == "references" else ROWS["text"])}
    data = write_rows(write_media(tmp_path) / "a.jsonl", row)
    h3(*finetune_arguments(tiny, data, tmp_path / "run", f"--task={task}", "--guidance=1"))
    assert [[each.frame for each in conditions] for conditions in seen] == [
        [0] if task == "keyframes" else [None] * 3
    ]


def test_check_lists_the_clips_and_writes_nothing(tiny, clips, tmp_path):
    rows = h3(*finetune_arguments(tiny, clips, tmp_path / "run", "--check"))["rows"]
    assert [(row["frames"], row["has_sound"]) for row in rows] == [(5, True), (1, False)] * 4
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--guidance=0", "is 0.0: use 1 to 20"),
        ("--frames=40", "use 39"),
        ("--devices=2", "Set the batch size to 2"),
        ("--sample-prompt=<Picture 1>", "Sample prompt 1: The prompt names <Picture 1>"),
    ],
)
def test_a_mistake_is_refused_before_the_run(tiny, clips, tmp_path, flag, words):
    assert words in refusal(*finetune_arguments(tiny, clips, tmp_path / "run", "--sample-every=1", flag))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"lr": 1}, "no keyword called 'lr'"),
        ({"rank": "4"}, "whole number"),
        ({"sample_prompts": "A."}, "a list"),
    ],
)
def test_a_python_callers_mistake_is_an_h3_error(tiny, clips, tmp_path, keywords, words):
    with pytest.raises(comfyui_h3.H3Error, match=words):
        comfyui_h3.finetune(tiny, clips, tmp_path, **keywords)


def test_reward_training_says_when_its_data_is_for_fine_tuning(tiny, clips, tmp_path):
    def warned(row):
        data = write_rows(write_media(tmp_path) / "a.jsonl", row)
        return "h3 finetune" in " ".join(h3(*train_arguments(tiny, data, tmp_path / "run", "--check"))["notes"])

    assert all(warned({"caption": "A kite.", key: "media/clip.mp4"}) for key in ("video", "video_path"))
    assert not warned(ROWS["references"])
    assert "h3 finetune" in refusal(*train_arguments(tiny, clips, tmp_path / "run"))
