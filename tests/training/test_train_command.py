"""`h3 train` from end to end, on the tiny checkpoint."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import av
import pytest
import torch
from PIL import Image

from comfyui_h3 import train
from comfyui_h3.h3.base.identity import digest
from comfyui_h3.h3.training import run_state
from comfyui_h3.h3.training.grpo.iteration import Trainer
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.training.run_folder import RewardFolder
from comfyui_h3.h3.weights.parts import DiTPart
from support import loras, model_files, networks
from support.command import h3, refusal
from support.compare import distance
from support.training import ROWS, read_lines, train_arguments, write_media, write_rows

OUTPUTS = ("lora.safetensors", "checkpoint.h3train", "metrics.jsonl", "rollouts/2.jsonl", "reward.png")


@pytest.fixture(scope="module", autouse=True)
def _headers_are_checked_once():
    """Checking them takes longer than these runs train."""
    opened, open_networks = {}, Networks.open

    def remembered(checkpoint, has_references):
        if (key := (repr(checkpoint), has_references)) not in opened:
            opened[key] = open_networks(checkpoint, has_references)
        return opened[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Networks, "open", remembered)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("数据 é"))


@pytest.fixture(scope="module")
def first_iteration(tiny, data, tmp_path_factory):
    dataset, out = (
        write_rows(data / "two.jsonl", ROWS["text"], ROWS["keyframes"]),
        tmp_path_factory.mktemp("run"),
    )
    h3(*train_arguments(tiny, dataset, out))
    return dataset, out


@pytest.fixture
def begun(tiny, first_iteration, tmp_path):
    """A copy of a run of one iteration, and the command that goes on with it."""
    dataset, out = first_iteration[0], shutil.copytree(first_iteration[1], tmp_path / "run")
    return out, train_arguments(tiny, dataset, out, "--iterations=2")


@pytest.mark.parametrize("task", ROWS)
def test_each_task_goes_from_rollouts_to_a_lora_that_changes_the_model(tiny, data, tmp_path, task):
    rewards = {"motion": 2, "sharpness": 1, "loudness": 1, "sync": 0.1, "health": 1}
    flags = [f"--reward={name}:{weight}" for name, weight in rewards.items()] + ["--keep-every=1"]
    flags += ["--noise=sde", "--kl-weight=0.001", "--weight-memory=0"] * (task == "keyframes")
    out = tmp_path / "new" / "run"
    result = h3(*train_arguments(tiny, write_rows(data / f"{task}.jsonl", ROWS[task]), out, *flags))

    (metrics,), rows = read_lines(out / "metrics.jsonl"), read_lines(out / "rollouts" / "1.jsonl")
    assert metrics["replay_error"] == 0 < metrics["gradient_norm"] and result["rewards"] == [metrics["reward"]]
    assert [row["advantage"] > 0.5 for row in sorted(rows, key=lambda row: row["score"])] == [False, True]
    for row in rows:
        assert (row["input"], row["task"], row["window"]) == (ROWS[task]["prompt"], task, [0, 1])
        assert row["score"] == pytest.approx(sum(row[f"reward/{name}"] * w for name, w in rewards.items()))
        with av.open(out / row["output"]) as file:
            assert [frame.width for frame in file.decode(video=0)] == [64] * 5
        with av.open(out / row["output"]) as file:
            assert any(frame.to_ndarray().any() for frame in file.decode(audio=0))
    with Image.open(result["plot"]) as plot:
        assert (0x1F, 0x5F, 0xBF) in {colour for _, colour in plot.getcolors(10_000)}

    dit = networks.dit(tiny)
    (adapter,) = loras.load(dit, out / "lora.safetensors")
    assert len(adapter) == 8 and all(update.up.abs().max() > 1e-3 for update in adapter.values())
    assert distance(loras.velocity(dit, out / "lora-00001.safetensors"), loras.velocity(dit)) > 0.05


@pytest.mark.slow
def test_resuming_equals_not_stopping(tiny, first_iteration, begun, tmp_path, monkeypatch):
    out, command = begun
    h3(*train_arguments(tiny, first_iteration[0], straight := tmp_path / "straight", "--iterations=2"))

    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_metrics", fail)  # after the updates, and before they are saved
        assert "Iteration 2 ran out of memory" in refusal(*command)
    assert "Resuming after iteration 1 of 2." in h3(*command)["notes"]
    for name in OUTPUTS[:2]:
        (ours, about), (theirs, expected), (before, _) = (
            model_files.read(folder / name) for folder in (out, straight, first_iteration[1])
        )
        assert about == expected and all(torch.equal(ours[key], theirs[key]) for key in theirs)
        assert not all(torch.equal(before[key], theirs[key]) for key in theirs)
    for name in OUTPUTS[2:]:
        assert (out / name).read_bytes() == (straight / name).read_bytes()


def test_a_finished_run_writes_its_lora_again_without_loading_the_model(begun, monkeypatch):
    out, command = begun
    expected, _ = model_files.read(lora := out / "lora.safetensors")
    lora.unlink()
    monkeypatch.delattr(DiTPart, "load")
    assert h3(*command, "--iterations=1")["iterations"] == 1
    assert all(torch.equal(tensor, expected[name]) for name, tensor in model_files.read(lora)[0].items())


def test_the_checkpoint_of_another_run_is_refused_by_what_differs(begun, data, tiny, tmp_path):
    _, command = begun
    other_data, moved = (
        write_rows(data / "other.jsonl", ROWS["text"]),
        shutil.copytree(tiny, tmp_path / "moved"),
    )
    assert "seed was 0 and is now 1, reward was" in refusal(*command, "--seed=1", "--reward=motion")
    assert "the dataset changed" in refusal(*command, "--data", other_data)
    assert h3(*command, "--model", moved, "--iterations=1")["iterations"] == 1
    assert "the diffusion model changed." in refusal(
        *command, "--dit", moved / "transformer_ref", "--allow-hybrid"
    )
    assert "another shape: rank was 4" in refusal(*command, "--rank=2", "--allow-changes")
    notes = h3(*command, "--iterations=1", "--learning-rate=0.5", "--allow-changes")["notes"]
    assert "Going on although learning rate was 0.01 and is now 0.5." in notes


def test_a_run_of_the_first_release_resumes_where_its_files_lie_and_can_move_from_then_on(
    begun, tiny, tmp_path, monkeypatch
):
    out, command = begun
    monkeypatch.setattr(run_state, "restore_checkpoint", restore := Mock(wraps=run_state.restore_checkpoint))
    h3(*command, "--iterations=1")
    tensors, metadata = model_files.read(checkpoint := out / "checkpoint.h3train")
    identity = restore.call_args.args[3]
    first = {
        name: {"digest": was["digest"]} if isinstance(was, dict) else was for name, was in identity.items()
    }
    run = json.dumps(json.loads(metadata["run"]) | {"identity": first})
    metadata |= {"format_version": "1", "run": run, "checksum": digest(run, tensors)}
    model_files.save_file(tensors, checkpoint, metadata)
    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert "the diffusion model changed or moved" in refusal(*command, "--model", moved)
    assert "Resuming after iteration 1 of 2." in h3(*command)["notes"]
    assert h3(*command, "--model", moved)["iterations"] == 2


def test_python_goes_on_with_the_commands_run(begun, tiny, first_iteration):
    small = {"width": 64, "height": 32, "num_frames": 5, "steps": 3, "rank": 4, "learning_rate": 0.01}
    result = train(tiny, first_iteration[0], begun[0], iterations=2, groups=1, group_size=2, **small)
    assert "Resuming after iteration 1 of 2." in result.notes and len(read_lines(result.metrics)) == 2


def test_a_damaged_newer_or_missing_checkpoint_overwrites_nothing(begun):
    out, command = begun
    checkpoint, lora = out / "checkpoint.h3train", (out / "lora.safetensors").read_bytes()
    whole = checkpoint.read_bytes()
    for content, words in (
        (whole[:-9], "is damaged"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "checksum is wrong"),
        (whole.replace(b'"format_version":"2"', b'"format_version":"3"'), "version 3"),
    ):
        checkpoint.write_bytes(content)
        assert words in refusal(*command)
    checkpoint.unlink()
    assert "would overwrite" in refusal(*command)
    assert (out / "lora.safetensors").read_bytes() == lora


def test_one_run_at_a_time_has_a_folder(begun):
    out, command = begun
    with RewardFolder(out).claimed():
        assert "Another run is training" in refusal(*command)


def test_a_reward_that_tells_no_clips_apart_is_reported(begun, monkeypatch):
    monkeypatch.setattr("comfyui_h3.h3.training.grpo.built_in.sharpness", lambda clip: 1)
    assert any("taught nothing" in note for note in h3(*begun[1])["notes"])


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--group-size=1", "is 1: use 2"),
        ("--steps=1", "is 1: use 2"),
        ("--window=3", "last step is never noisy"),
        ("--updates=3", "cannot share 2 clips"),
        ("--learning-rate=nan", "is nan"),
        ("--width=100", "h3: A width of 100"),
        ("--reward=beauty", "no reward called 'beauty'"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_opened(tmp_path, flag, words):
    assert words in refusal(*train_arguments(tmp_path, tmp_path / "none.txt", tmp_path / "out", flag))


def test_check_stops_before_the_run_and_the_partition_is_guarded(tiny, data, tmp_path):
    command = train_arguments(tiny, write_rows(data / "check.jsonl", ROWS["references"]), tmp_path / "out")
    assert [row["media"] for row in h3(*command, "--check")["rows"]] == [3]
    assert "needs Ref2VA" in refusal(*command, "--dit", tiny / "transformer")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_plot_that_a_viewer_holds_open_does_not_end_the_run(begun, monkeypatch):
    def replace(draft, target):
        if target.name == "reward.png" and refused in ([], [draft]):  # every try of the first plot
            refused[:] = [draft]
            raise PermissionError(13, "Access is denied")
        return rename(draft, target)

    (out, command), refused, rename = begun, [], Path.replace
    monkeypatch.setattr(Path, "replace", replace)
    assert any("Access is denied. Training goes on." in note for note in h3(*command)["notes"])
    assert len(read_lines(out / "metrics.jsonl")) == 2 and not list(out.glob("h3-*"))
