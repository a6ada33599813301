"""A training run loses nothing when it is stopped, replaces no result, and never goes on with other data."""

import shutil
import signal
import threading

import numpy as np
import pytest
from PIL import Image

from comfyui_h3 import Cancelled, H3Error, finetune, train
from comfyui_h3.h3.base import writing
from comfyui_h3.h3.base.identity import content_identity, digest
from comfyui_h3.h3.distributed import crew
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.finetune import run as finetuning
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.training.run_state import RunState
from comfyui_h3.h3.weights.detection import identify
from comfyui_h3.h3.weights.tensor_files import open_file
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture
from support import model_files
from support.command import refusal
from support.training import (
    ROWS,
    finetune_arguments,
    read_lines,
    train_arguments,
    write_clips,
    write_media,
    write_rows,
)

SMALL = {"rank": 1, "learning_rate": 0.003, "guidance": 1, "sample_steps": 1}
# It saves after iterations 1 and 4, and the last save has every kind of file.
SETTINGS = SMALL | {"iterations": 4, "keep_every": 4, "sample_every": 4, "sample_prompts": ["A kite.", "Rain."]}
REWARDED = {"width": 32, "height": 32, "num_frames": 5, "steps": 2, "rank": 1, "groups": 1, "group_size": 2}


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with Ctrl-C ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def quiet(event):
    pass


def at_iteration(number, act, heard=None, parts=1):
    """A callback that acts once the progress shows an iteration as done."""

    def callback(event):
        if heard is not None:
            heard.append(event.text)
        if event.text == "Training" and event.done == number * parts:
            act()

    return callback


def contents(folder):
    """Digests of a run's files by name. A safetensors header's order varies."""
    found = {}
    for path in folder.rglob("*.*"):
        if path.suffix in (".safetensors", ".h3train"):
            found[path.relative_to(folder).as_posix()] = digest(model_files.read(path))
        elif path.is_file() and path.suffix != ".h3kept" and not path.name.startswith("."):
            found[path.relative_to(folder).as_posix()] = digest(path.read_bytes())
    found.pop("lora-00001.safetensors", None)  # kept of the finished run that most tests go on from
    return found


@pytest.fixture(scope="module", autouse=True)
def _headers_are_checked_once(tiny):
    """Checking them takes longer than these runs train."""
    opened, open_networks = {}, Networks.open

    def remembered(checkpoint, has_references):
        if repr(checkpoint) not in opened:
            opened[repr(checkpoint)] = open_networks(checkpoint, has_references)
        return opened[repr(checkpoint)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Networks, "open", remembered)
        yield


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="module")
def begun(tiny, clips, tmp_path_factory):
    out = tmp_path_factory.mktemp("begun")
    finetune(tiny, clips, out, callback=quiet, **SETTINGS | {"iterations": 1, "sample_every": 0})
    return out


@pytest.fixture(scope="module")
def unbroken(tiny, clips, tmp_path_factory):
    finetune(tiny, clips, out := tmp_path_factory.mktemp("unbroken"), callback=quiet, **SETTINGS)
    return out


@pytest.fixture
def out(begun, unbroken, tmp_path):
    """A run of one iteration, with all encodings at hand."""
    shutil.copytree(unbroken / "encoded", tmp_path / "run" / "encoded")
    return shutil.copytree(begun, tmp_path / "run", dirs_exist_ok=True)


@pytest.fixture
def go_on(tiny, clips, out):
    return lambda **changes: finetune(tiny, clips, out, **{"callback": quiet} | SETTINGS | changes)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["cancel", "callback", "Ctrl-C", "SIGTERM"])
def test_a_stop_saves_says_so_and_goes_on_as_an_unbroken_run(go_on, out, unbroken, way):
    cancel, heard, handler = threading.Event(), [], signal.getsignal(signal.SIGTERM)
    stop, error = {
        "cancel": (cancel.set, Cancelled),
        "callback": (lambda: 1 / 0, ZeroDivisionError),
        "Ctrl-C": (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        "SIGTERM": (lambda: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None), SystemExit),
    }[way]
    with pytest.raises(error):
        go_on(callback=at_iteration(2, stop, heard), cancel=cancel)  # the second of this call
    assert heard[-1] == "Stopped after iteration 3 of 4, which is saved. Run it again to go on."
    assert len(read_lines(out / "metrics.jsonl")) == 3 and signal.getsignal(signal.SIGTERM) is handler
    assert "Resuming after iteration 3 of 4." in go_on().notes
    assert contents(out) == contents(unbroken)


def test_training_further_keeps_a_finished_lora_and_no_copy_of_a_stopped_one(go_on, out, begun):
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        go_on(callback=at_iteration(1, cancel.set), cancel=cancel)
    go_on()
    assert sorted(path.stem for path in out.glob("lora-*")) == ["lora-00001", "lora-00004"]
    kept, finished = out / "lora-00001.safetensors", begun / "lora.safetensors"
    assert digest(model_files.read(kept)) == digest(model_files.read(finished))


def test_a_nan_gradient_costs_no_finished_iteration(go_on, out, unbroken, monkeypatch):
    def step(learner, real=Learner.step):
        if next(iterations) == 4:
            learner.gradients()[0].fill_(float("nan"))
        return real(learner)

    iterations = iter([2, 3, 4])
    with monkeypatch.context() as patch, pytest.raises(H3Error, match="NaN"):
        patch.setattr(Learner, "step", step)
        go_on()
    assert "Resuming after iteration 3 of 4." in go_on().notes
    assert contents(out) == contents(unbroken)


def test_ctrl_c_waits_for_an_update_and_for_the_save(go_on, out, unbroken, monkeypatch):
    def interrupted(function):
        return lambda *given: signal.raise_signal(signal.SIGINT) or function(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "step", interrupted(Learner.step))
        patch.setattr(RunState, "save", interrupted(RunState.save))
        go_on()
    assert "Resuming after iteration 2 of 4." in go_on().notes
    assert contents(out) == contents(unbroken)


def test_an_update_that_fails_halfway_is_not_saved(go_on, out, unbroken, monkeypatch):
    def failing(learner):
        steps.append(step(learner))
        return 1 / (2 - len(steps))

    steps, step, heard = [], Learner.step, []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "step", failing)
        go_on(callback=lambda event: heard.append(event.text))
    assert heard[-1] == "Warning: Stopped after iteration 2 of 4, but those after 1 are not saved."
    go_on()
    assert contents(out) == contents(unbroken)


def test_a_cancel_strikes_within_the_held_out_loss_which_is_measured_on_resuming(
    go_on, out, unbroken, monkeypatch
):
    cancel, measure = threading.Event(), finetuning._Teacher.measure
    with monkeypatch.context() as patch, pytest.raises(Cancelled):
        patch.setattr(finetuning._Teacher, "measure", lambda teacher: cancel.set() or measure(teacher))
        go_on(cancel=cancel)
    assert ["held_out_loss" in row for row in read_lines(out / "metrics.jsonl")] == [True, False, False, False]
    go_on()
    assert contents(out) == contents(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["lora-00004.safetensors", "metrics.jsonl", "samples.png", "00004-1.mp4", "00004-2.mp4"]
)
def test_what_a_kill_left_unwritten_is_made_on_resuming(go_on, out, begun, unbroken, monkeypatch, name):
    def killing(source, target, *kind):
        if target.name == name and open_file(out / "checkpoint.h3train").metadata != first:
            raise Killed
        move(source, target, *kind)

    move, first = writing.move, open_file(out / "checkpoint.h3train").metadata
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(writing, "move", killing)
        patch.setattr(RunState, "save_at_stop", lambda state: None, raising=False)
        go_on()
    go_on()
    found = contents(out)
    if name.startswith("lora"):  # the LoRA of the save before cannot be told from a user's
        assert found.pop("lora.2.safetensors") == contents(begun)["lora.safetensors"]
    assert found == contents(unbroken)


@pytest.mark.parametrize("name", ["lora-00002.safetensors", "samples/00002-1.mp4", "samples.png"])
def test_a_folder_with_results_but_no_checkpoint_is_refused(tiny, clips, tmp_path, name):
    (tmp_path / "samples").mkdir()
    (tmp_path / name).write_bytes(b"a result")
    message = refusal(*finetune_arguments(tiny, clips, tmp_path, "--iterations=2", "--keep-every=2"))
    assert f"would overwrite {tmp_path / name}, which has no checkpoint" in message
    assert (tmp_path / name).read_bytes() == b"a result"


def test_going_on_from_an_older_checkpoint_keeps_all_that_came_after_it(go_on, out, begun, unbroken):
    shutil.copytree(unbroken, out, dirs_exist_ok=True)
    shutil.copy(begun / "checkpoint.h3train", out)
    with pytest.raises(ZeroDivisionError):  # so that the older samples could pass for this run's
        go_on(learning_rate=0.1, allow_changes=True, callback=at_iteration(3, lambda: 1 / 0))
    go_on(learning_rate=0.1)
    before, after = contents(unbroken), contents(out)
    for name in "lora.safetensors", "lora-00004.safetensors", "metrics.jsonl", "samples/00004-1.mp4":
        assert after[name.replace(".", ".2.")] == before[name] != after[name]


def test_a_users_own_files_are_set_aside_even_during_the_run(go_on, out, unbroken):
    def write_own():
        model_files.save_file(*model_files.read(out / "lora.safetensors")[:1], out / "own", {"trigger": "rex"})
        (out / "own").replace(out / "lora.safetensors")
        (out / "metrics.jsonl").write_text('{"mine": 1}\n')
        for name in "loss.png", "samples.png":
            picture(720, 400).save(out / name)
        own.update(contents(out))

    own = {}
    notes = go_on(callback=at_iteration(1, write_own)).notes
    after = contents(out)
    for name in "lora.safetensors", "metrics.jsonl", "loss.png", "samples.png":
        spare = name.replace(".", ".2.")
        assert after.pop(spare) == own[name] and f"{out / name} was in the way, and is now {spare}." in notes
    assert after == contents(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "replace"),
    [
        ("1.png", lambda path: picture(32, 64, seed=99).save(path)),
        ("0.mp4", lambda path: write_video(path, footage(5, 64, 32)[::-1])),
        ("0.wav", lambda path: write_sound(path, tone(1) / 9)),
        ("0.txt", lambda path: path.write_text("Snow.")),
    ],
)
def test_data_that_is_replaced_during_the_run_stops_it_and_is_never_learnt_from(
    tiny, clips, tmp_path, name, replace
):
    def run(folder, **more):
        settings = SMALL | {"iterations": 3, "sample_every": 0, "callback": quiet}
        return finetune(tiny, data, tmp_path / folder, **settings | more)

    (data := tmp_path / "data").mkdir()
    for path in clips.glob(f"{name[0]}.*"):
        shutil.copy(path, data)
    with pytest.raises(H3Error, match=rf"{name[0]}\.\w+ was changed|changed during the run.*0\.mp4"):
        run("run", callback=at_iteration(2, lambda: replace(data / name)))
    with pytest.raises(H3Error, match="holds another run: the dataset changed"):
        run("run")
    shutil.copy(clips / name, data)
    assert read_lines(run("run").metrics) == read_lines(run("unbroken").metrics)


def test_a_touched_still_is_the_same_and_a_retouched_one_is_not(tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    pixels, still = np.asarray(picture(1024, 1024)).copy(), data / "a.bmp"
    Image.fromarray(pixels).save(still)
    settings = SMALL | {"caption": "A.", "width": 32, "height": 32, "sample_every": 0, "iterations": 2}
    finetune(tiny, data, tmp_path / "run", callback=at_iteration(1, still.touch), **settings)
    sampled = content_identity(still)
    pixels[16, :9] ^= 255
    Image.fromarray(pixels).save(still)
    assert content_identity(still) == sampled
    with pytest.raises(H3Error, match="the dataset changed"):
        finetune(tiny, data, tmp_path / "run", callback=quiet, **settings)


@pytest.mark.slow
def test_reward_training_can_be_cancelled_keeps_older_rollouts_and_stops_for_a_new_keyframe(tiny, tmp_path):
    def run(**more):
        return train(tiny, data, out, **REWARDED | {"iterations": 2, "callback": quiet} | more)

    data, out = write_rows(write_media(tmp_path) / "a.jsonl", ROWS["keyframes"]), tmp_path / "run"
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        run(callback=at_iteration(1, cancel.set, parts=4), cancel=cancel)
    older = (out / "checkpoint.h3train").read_bytes()
    assert "Resuming after iteration 1 of 2." in run().notes
    before = contents(out)
    (out / "checkpoint.h3train").write_bytes(older)
    run(seed=1, allow_changes=True)
    after = contents(out)
    assert after["rollouts/2.2/0.mp4"] == before["rollouts/2/0.mp4"] != after["rollouts/2/0.mp4"]
    assert after["rollouts/2.2.jsonl"] == before["rollouts/2.jsonl"]

    replacing = at_iteration(1, lambda: picture(64, 32, seed=9).save(tmp_path / "media/last.png"))
    with pytest.raises(H3Error, match=r"last\.png was changed"):
        run(seed=1, iterations=3, callback=replacing)
    assert len(read_lines(out / "metrics.jsonl")) == 2


def test_a_mistake_is_refused_before_any_rank_starts(tiny, clips, out, tmp_path, monkeypatch):
    monkeypatch.delattr(crew, "Child")
    two = "--devices=2", "--batch-size=2"
    command = finetune_arguments(tiny, clips, out, "--rank=1", *two)
    assert "cannot share a batch" in refusal(*command, "--batch-size=1")
    assert "does not exist" in refusal(*command, "--data", tmp_path / "none")
    assert "does not exist" in refusal(*command, "--model", tmp_path / "none")
    assert "holds another run" in refusal(*command)
    assert "another shape" in refusal(*command, "--rank=2")
    rewarded = train_arguments(tiny, write_rows(tmp_path / "a.jsonl", ROWS["text"]), tmp_path / "o", two[0])
    assert "which is not a folder" in refusal(*rewarded, f"--reward=clip={tmp_path / 'none'}")


def test_a_fine_tunes_checkpoint_is_known_for_what_it_is(begun):
    assert "a training checkpoint" in identify(open_file(begun / "checkpoint.h3train"))
