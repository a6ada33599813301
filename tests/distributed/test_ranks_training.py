"""Several ranks learn what one would."""

import json
import signal
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from comfyui_h3 import Cancelled, finetune
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.grpo.iteration import runs_in_lockstep
from comfyui_h3.h3.training.settings import RewardSettings
from support import model_files, ranks
from support.command import h3, refusal
from support.compare import assert_matches, distance
from support.ranks import on_ranks, refusal_on_ranks, run_ranks
from support.training import (
    ROWS,
    finetune_arguments,
    read_lines,
    train_arguments,
    write_clips,
    write_media,
    write_rows,
)

pytestmark = pytest.mark.forks
TOLERANCE = 1e-6
HALF_THE_BLOCKS = "--weight-memory=0.0003"  # each of the tiny model's two takes 279 kB


def arguments(model, folder, name, *flags):
    if not (data := folder / "data.jsonl").exists():
        write_rows(data, ROWS["text"])
    small = "--width=32", "--steps=2", "--group-size=4", "--updates=1"
    return train_arguments(model, data, folder / name, *small, *flags)


def joined(path):
    kept = load_file(path)
    return torch.cat([kept[name].flatten() for name in sorted(kept)])


def gradient_alone(command, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", Learner.step)  # so that it is put back
        ranks.keeping_gradients(path, 0)
        h3(*command)
    return joined(f"{path}0")


def assert_same_gradient(ours, expected):
    """Also relative to its size, which a small gradient would otherwise pass for nothing."""
    assert_matches(ours, expected, TOLERANCE, control=expected / 2)
    assert (ours - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.slow
def test_four_and_two_ranks_give_one_ranks_gradient_and_files(tiny, tmp_path, monkeypatch):
    """The four hold the weights whole, and the two in shards."""
    flags = "--steps=3", "--window=1", "--kl-weight=0.001"
    expected = gradient_alone(arguments(tiny, tmp_path, "1", *flags), tmp_path / "alone", monkeypatch)
    on_ranks([arguments(tiny, tmp_path, "4", *flags)] * 4, partial(ranks.keeping_gradients, tmp_path / "g"))
    assert_same_gradient(joined(tmp_path / "g0"), expected)
    assert distance(joined(tmp_path / "g3"), joined(tmp_path / "g0")) == 0
    for name in "1.jsonl", *(f"1/{index}.mp4" for index in range(4)):
        assert (tmp_path / "4/rollouts" / name).read_bytes() == (tmp_path / "1/rollouts" / name).read_bytes()

    command = arguments(tiny, tmp_path, "2", *flags, HALF_THE_BLOCKS)
    notes = " ".join(on_ranks([command] * 2, partial(ranks.weighing_blocks, tmp_path / "sharded"))["notes"])
    assert "2 blocks of the model are sharded over 2 devices" in notes and "from the file" not in notes
    assert json.loads((tmp_path / "sharded.held1").read_text()) == [0.5, 0.5]
    assert_same_gradient(joined(tmp_path / "sharded0"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["keyframes", "references"])
def test_four_ranks_take_a_step_with_media(tiny, tmp_path, task):
    write_rows(write_media(tmp_path) / "data.jsonl", {"prompt": "A kite.", "images": ["media/first.png"]})
    on_ranks([arguments(tiny, tmp_path, "out", f"--task={task}")] * 4)
    assert [row["task"] for row in read_lines(tmp_path / "out/rollouts/1.jsonl")] == [task] * 4
    (metrics,) = read_lines(tmp_path / "out/metrics.jsonl")
    assert metrics["replay_error"] == 0 < metrics["gradient_norm"]


@pytest.mark.slow
def test_unequal_shares_of_a_quantised_base_which_is_not_sharded(tmp_path, monkeypatch):
    models = model_files.write_default_set(tmp_path / "models")
    flags = "--group-size=3", "--weight-memory=0"
    expected = gradient_alone(arguments(models, tmp_path, "1", *flags), tmp_path / "alone", monkeypatch)
    result = on_ranks(
        [arguments(models, tmp_path, "2", *flags)] * 2, partial(ranks.keeping_gradients, tmp_path / "g")
    )
    assert "not sharded over the devices, because they are quantised" in " ".join(result["notes"])
    assert_same_gradient(joined(tmp_path / "g0"), expected)


@pytest.mark.slow
def test_a_killed_run_resumes_from_the_first_machines_folder(tiny, tmp_path):
    flags = "--group-size=2", "--iterations=2"
    commands = [arguments(tiny, tmp_path, name, *flags) for name in ("first", "second")]
    first, _ = run_ranks(commands, partial(ranks.killed, 1, 10), machines=2)
    assert first.status == 1 and "A rank was lost" in first.err
    assert "Resuming after iteration 1 of 2." in on_ranks(commands, machines=2)["notes"]
    assert [path.name for path in (tmp_path / "second").iterdir()] == ["encoded"]

    on_ranks([arguments(tiny, tmp_path, "unbroken", *flags)] * 2)
    resumed, unbroken = tmp_path / "first", tmp_path / "unbroken"
    assert distance(joined(resumed / "lora.safetensors"), joined(unbroken / "lora.safetensors")) == 0
    assert read_lines(resumed / "metrics.jsonl") == read_lines(unbroken / "metrics.jsonl")
    assert len(read_lines(resumed / "metrics.jsonl")) == 2


@pytest.mark.slow
def test_two_ranks_fine_tune_as_one_does(tiny, tmp_path, monkeypatch):
    clips, flags = write_clips(tmp_path / "clips"), ["--batch-size=3", "--sample-every=1", "--sample-steps=1"]
    alone, together = (finetune_arguments(tiny, clips, tmp_path / name, *flags) for name in "12")
    expected = gradient_alone(alone, tmp_path / "alone", monkeypatch)
    result = on_ranks([together] * 2, partial(ranks.keeping_gradients, tmp_path / "g"))
    assert_same_gradient(joined(tmp_path / "g1"), expected)
    (ours,), (theirs,) = (read_lines(tmp_path / name / "metrics.jsonl") for name in "21")
    assert ours == pytest.approx(theirs, rel=1e-4) and "held_out_loss" in ours and len(result["samples"]) == 1


@pytest.mark.parametrize(
    "stop",
    [
        partial(ranks.signalled, signal.SIGTERM),
        partial(ranks.signalled, signal.SIGINT),
        partial(ranks.killed, 1),
    ],
    ids=["terminated", "interrupted", "a rank lost"],
)
@pytest.mark.slow
def test_a_fine_tune_under_torchrun_saves_when_it_is_stopped(tiny, tmp_path, stop):
    flags = "--batch-size=2", "--iterations=9", "--guidance=1", "--held-out=0"
    command = finetune_arguments(tiny, write_clips(tmp_path / "clips"), tmp_path / "run", *flags)
    first, _ = run_ranks([command] * 2, partial(stop, 13))  # an iteration runs two blocks twice
    assert "Stopped after iteration 3 of 9, which is saved." in first.err
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 3


@pytest.mark.slow
def test_a_cancelled_fine_tune_on_two_devices_saves_and_says_each_note_once(tiny, tmp_path):
    def hear(event):
        events.append(event.text)
        if event.text == "Training" and event.done == 3:
            cancel.set()

    ranks.require_gloo()
    clips, events, cancel = write_clips(tmp_path / "clips"), [], threading.Event()
    settings = {"rank": 4, "batch_size": 2, "devices": 2, "save_every": 1000, "sample_every": 0}
    with pytest.raises(Cancelled):
        finetune(tiny, clips, tmp_path / "run", callback=hear, cancel=cancel, **settings)
    done = len(read_lines(tmp_path / "run/metrics.jsonl"))
    assert done >= 3 and events[-1].startswith(f"Stopped after iteration {done} of 1000, which is saved.")
    assert sum(text.startswith("The dataset has") for text in events) == 1


def test_a_failure_among_sharded_blocks_gives_one_message(tiny, tmp_path):
    commands = [arguments(tiny, tmp_path, "out", "--group-size=2", HALF_THE_BLOCKS)] * 2
    message = refusal_on_ranks(commands, partial(ranks.short_of_memory, 1, [7]))  # in the backward
    assert message.startswith("h3: On rank 1: Iteration 1 ran out of memory")


def test_which_runs_can_be_shared(tiny, tmp_path):
    assert "5 devices cannot share an iteration's 4" in refusal(*arguments(tiny, tmp_path, "o", "--devices=5"))
    assert [count for count in range(1, 33) if runs_in_lockstep(RewardSettings(), count)] == [1, 2, 4, 8, 16]
