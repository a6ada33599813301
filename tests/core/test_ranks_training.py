"""Several ranks learn what one would."""

import json
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from comfyui_h3.h3.training.iteration import keeps_step
from comfyui_h3.h3.training.learner import Learner
from comfyui_h3.h3.training.settings import Settings
from support import model_files, ranks
from support.command import h3, refusal
from support.compare import assert_matches, distance
from support.ranks import on_ranks, refusal_on_ranks, run_ranks
from support.training import ROWS, read_lines, train_arguments, write_media, write_rows

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
TOLERANCE = 1e-6
HALF_THE_BLOCKS = "--weight-memory=0.0003"  # each of the tiny model's two takes 279 kB


def arguments(model, folder, name, *flags, task="text"):
    if not (data := folder / "data.jsonl").exists():
        write_rows(write_media(folder) / data.name, ROWS[task])
    small = "--width=32", "--steps=2", "--group-size=4", "--updates=1"
    return train_arguments(model, data, folder / name, *small, *flags)


def gradient(path):
    kept = load_file(path)
    return torch.cat([kept[name].flatten() for name in sorted(kept)])


def gradient_alone(command, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", Learner.step)  # so that it is put back
        ranks.keeping_gradients(path, 0)
        h3(*command)
    return gradient(f"{path}0")


def assert_same_gradient(ours, expected):
    """Also relative to its size, which a small gradient would otherwise pass for nothing."""
    assert_matches(ours, expected, TOLERANCE, control=expected / 2)
    assert (ours - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("task", list(ROWS))
def test_four_ranks_give_one_ranks_gradient_and_files(tiny, tmp_path, monkeypatch, task):
    expected = gradient_alone(arguments(tiny, tmp_path, "1", task=task), tmp_path / "alone", monkeypatch)
    on_ranks([arguments(tiny, tmp_path, "4", task=task)] * 4, partial(ranks.keeping_gradients, tmp_path / "g"))
    assert_same_gradient(gradient(tmp_path / "g0"), expected)
    assert distance(gradient(tmp_path / "g3"), gradient(tmp_path / "g0")) == 0
    for name in "1.jsonl", *(f"1/{index}.mp4" for index in range(4)):
        assert (tmp_path / "4/rollouts" / name).read_bytes() == (tmp_path / "1/rollouts" / name).read_bytes()


def test_two_ranks_with_unequal_shares_and_with_sharded_weights(tiny, tmp_path, monkeypatch):
    keeping = partial(ranks.keeping_gradients, tmp_path / "g")
    for size, note in (3, "do not divide evenly"), (4, "2 blocks of the model are sharded over 2 devices"):
        flags = f"--group-size={size}", "--steps=3", "--window=1", "--kl-weight=0.001", HALF_THE_BLOCKS
        expected = gradient_alone(arguments(tiny, tmp_path, f"1-{size}", *flags), tmp_path / "a", monkeypatch)
        notes = on_ranks([arguments(tiny, tmp_path, f"2-{size}", *flags)] * 2, keeping)["notes"]
        assert note in " ".join(notes)
        assert_same_gradient(gradient(tmp_path / "g0"), expected)
    assert "read from the file" not in " ".join(notes)


def test_a_rank_holds_only_its_shard_between_blocks(tiny, tmp_path):
    command = arguments(tiny, tmp_path, "out", "--updates=2", HALF_THE_BLOCKS)
    on_ranks([command] * 2, partial(ranks.weighing_blocks, tmp_path / "held"))
    assert json.loads((tmp_path / "held1").read_text()) == [0.5, 0.5]


def test_a_quantised_base_is_streamed_and_not_sharded(tmp_path):
    model_files.write_default_set(models := tmp_path / "models")
    notes = on_ranks([arguments(models, tmp_path, "out", "--group-size=2", "--weight-memory=0")] * 2)["notes"]
    assert "not sharded over the devices, because they are quantised" in " ".join(notes)


def test_a_killed_run_resumes_from_the_first_machines_folder(tiny, tmp_path):
    flags = "--group-size=2", "--iterations=2"
    commands = [arguments(tiny, tmp_path, name, *flags) for name in ("first", "second")]
    first, _ = run_ranks(commands, partial(ranks.killed, 1, 10), machines=2)
    assert first.status == 1 and "A rank was lost" in first.err
    assert "Resuming after iteration 1 of 2." in on_ranks(commands, machines=2)["notes"]
    assert [path.name for path in (tmp_path / "second").iterdir()] == ["encoded"]

    on_ranks([arguments(tiny, tmp_path, "unbroken", *flags)] * 2)
    for name in "lora.safetensors", "metrics.jsonl":
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert len(read_lines(tmp_path / "first" / "metrics.jsonl")) == 2


def test_a_failure_among_sharded_blocks_gives_one_message(tiny, tmp_path):
    commands = [arguments(tiny, tmp_path, "out", "--group-size=2", HALF_THE_BLOCKS)] * 2
    for block in 2, 7:  # in a rollout, and in a backward
        message = refusal_on_ranks(commands, partial(ranks.short_of_memory, 1, [block]))
        assert message.startswith("h3: On rank 1: Iteration 1 ran out of memory")


def test_which_runs_can_be_shared(tiny, tmp_path):
    assert "5 devices cannot share an iteration's 4" in refusal(*arguments(tiny, tmp_path, "o", "--devices=5"))
    assert [count for count in range(1, 33) if keeps_step(Settings(), count)] == [1, 2, 4, 8, 16]
