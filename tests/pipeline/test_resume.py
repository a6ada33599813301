"""On the command line a render is never lost, and a changed request is never served an old result."""

import errno
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from comfyui_h3.h3.base.identity import Unidentifiable, digest
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.pipeline import store as store_module
from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.stored import Weights
from comfyui_h3.harness.graphs import command_line_flags
from comfyui_h3.harness.media_files import hiss, write_sound
from comfyui_h3.harness.pictures import picture
from support import model_files as files
from support.command import h3, refusal
from support.compare import assert_matches, distance
from support.forking import KILLED
from support.killing import run_until
from support.loras import random_lora, write_lora
from support.renders import saved_latents

STEPS = 4


@pytest.fixture
def calls(monkeypatch):
    """Counts the DiT's forwards and the text encoder's runs."""
    counts, forward, encode = Counter(), DiT.forward, TextEncoder.encode_group
    monkeypatch.setattr(DiT, "forward", lambda *given: counts.update(["dit"]) or forward(*given))
    monkeypatch.setattr(TextEncoder, "encode_group", lambda *given: counts.update(["text"]) or encode(*given))
    return counts


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def request(model, folder, *flags, output="clip.png", **changes):
    (folder / "out").mkdir(parents=True, exist_ok=True)
    paths = [f"--output={folder / 'out' / output}", f"--save-latents={folder / 'latents'}"]
    settings = {"width": 64, "height": 32, "frames": 5, "steps": STEPS, "state_dir": folder / "state"} | changes
    return ["generate", f"--model={model}", *paths, *command_line_flags(**settings), *flags]


def rendered(model, folder, *flags, **changes):
    h3(*request(model, folder, *flags, **changes))
    return saved_latents(folder / "latents")


@pytest.mark.slow
@pytest.mark.forks
def test_killed_at_any_moment_it_ends_with_the_same_bits(tiny, tmp_path, calls):
    settings = {"output": "clip.mp4", "frames": 22, "solver": "adams"}
    assert run_until(None, request(tiny, tmp_path, **settings), tmp_path / "log") == 0
    moments, unbroken = (tmp_path / "log").read_text().splitlines(), saved_latents(tmp_path / "latents")
    chosen = random.Random(5).sample(range(len(moments)), 18)
    chosen += [moments.index("writing the clip"), len(moments) - 2]
    assert {moments[moment] for moment in chosen} >= {"writing a step", "writing the clip", "renaming", "Block"}

    for number, moment in enumerate(chosen):
        folder = tmp_path / str(number)
        assert run_until(moment, request(tiny, folder, **settings), folder / "log") == KILLED
        if (folder / "out/clip.mp4").exists():
            assert (folder / "out/clip.mp4").read_bytes() == (tmp_path / "out/clip.mp4").read_bytes()
        for draft in folder.rglob("*.part"):  # as after the seconds that a real restart takes
            os.utime(draft, (0, draft.stat().st_mtime - 2))
        calls.clear()
        assert distance(rendered(tiny, folder, **settings), unbroken) == 0
        assert moments[: moment + 1].count("DiT") + calls["dit"] <= STEPS + 1
        assert names_in(folder / "out") == {"clip.mp4"} and not list(folder.rglob("*.part"))


def test_a_finished_render_reads_neither_the_encoder_nor_the_model(tiny, tmp_path, monkeypatch):
    first, read, read_tensor = rendered(tiny, tmp_path), [], Weights.read

    monkeypatch.setattr(Weights, "read", lambda own, *a: read.append(own.path.name) or read_tensor(own, *a))
    assert distance(rendered(tiny, tmp_path), first) == 0
    assert set(read) == {"vae"}


def test_a_new_seed_reuses_the_prompt_and_no_resume_reuses_nothing(tiny, tmp_path, calls):
    rendered(tiny, tmp_path, state_dir=None)
    rendered(tiny, tmp_path, state_dir=None, seed=8)
    assert calls == {"text": 1, "dit": 2 * STEPS}
    kept = names_in(os.environ["H3_STATE_DIR"])
    for seed in 8, 9:
        rendered(tiny, tmp_path, "--no-resume", state_dir=None, seed=seed)
    assert calls == {"text": 3, "dit": 4 * STEPS}
    assert names_in(os.environ["H3_STATE_DIR"]) == kept


@pytest.mark.slow
def test_a_change_to_any_one_input_is_sampled_afresh(models, tmp_path, calls, monkeypatch):
    models = shutil.copytree(models, tmp_path / "models")
    network = open_dit(models / files.DIT).build(torch.float32)
    key, lora, sound = tmp_path / "key.png", tmp_path / "lora.safetensors", tmp_path / "sound.wav"
    picture(64, 32).save(key)
    write_lora(lora, random_lora(network))
    write_sound(sound, hiss(6000))
    usual = {"first_frame": key, "lora": lora, "soundtrack": sound, "steps": 3}

    def negate(part, tensor):
        return lambda: files.rewrite(models / part, models / part, lambda all: all | {tensor: -all[tensor]})

    other_flags = [
        *({"prompt": "Another."}, {"seed": 8}, {"steps": 2}, {"solver": "adams"}, {"spacing": "cosine"}),
        *({"width": 96}, {"frames": 22}, {"dtype": "bfloat16"}, {"qkv_order": "per-head"}),
        *(
            {"lora": f"{lora}:0.5"},
            {"lora": None},
            {"soundtrack": None},
            {"first_frame": None, "last_frame": key},
        ),
    ]
    replaced_files = {
        key: lambda: picture(64, 32, seed=1).save(key),
        lora: lambda: write_lora(lora, random_lora(network, seed=1)),
        sound: lambda: write_sound(sound, hiss(6000, seed=1)),
        models / files.DIT: negate(files.DIT, "blocks.1.norm2.weight"),
        models / files.QWEN: negate(files.QWEN, "model.layers.49.input_layernorm.weight"),
        models / files.VIDEO_VAE: negate(files.VIDEO_VAE, "quant_conv.bias"),
        models / files.AUDIO_VAE: negate(files.AUDIO_VAE, "mean_proj.bias"),
    }

    def forwards(**changes):
        calls.clear()
        rendered(models, tmp_path, **usual | changes)
        return calls["dit"]

    assert (forwards(), forwards()) == (3, 0)
    for change in other_flags:
        assert forwards(**change) == change.get("steps", 3), change
    for path, replace in replaced_files.items():
        before, status = saved_latents(tmp_path / "latents"), path.stat()
        replace()
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert forwards() == 3, path
        assert distance(saved_latents(tmp_path / "latents"), before) > 0
    monkeypatch.setattr(store_module, "pack_identity", lambda: "an update")
    assert (forwards(), calls["text"]) == (3, 1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda whole: whole[:-7],
        lambda whole: b"",
        lambda whole: whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:],
    ],
    ids=["cut", "empty", "one bit"],
)
def test_a_damaged_state_costs_only_the_resume(tiny, tmp_path, spoil):
    first = rendered(tiny, tmp_path)
    for path in (tmp_path / "state").rglob("*.*"):
        path.write_bytes(spoil(path.read_bytes()))
    assert sum("is damaged" in note for note in h3(*request(tiny, tmp_path))["notes"]) == 2
    assert distance(saved_latents(tmp_path / "latents"), first) == 0


def test_a_full_disk_costs_only_the_resume(tiny, tmp_path, monkeypatch):
    def full(descriptor):
        if list((tmp_path / "state").rglob("*.part")):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    bare, note = h3(*request(tiny, tmp_path))["notes"]
    assert "bare line" in bare
    assert "No space left on device" in note and not list((tmp_path / "state").rglob("*.*"))
    (tmp_path / "file").touch()
    assert "cannot be kept" in h3(*request(tiny, tmp_path, state_dir=tmp_path / "file"))["notes"][1]


def test_the_store_drops_the_longest_unused_and_only_its_own(tmp_path):
    (tmp_path / "mine.h3kept").write_bytes(bytes(100_000))
    store = Store(tmp_path, print, limit_bytes=14_000)
    for age, key in enumerate("abc"):
        before = set(tmp_path.iterdir())
        store.write(key, {"x": torch.ones(1000)})
        os.utime(*(set(tmp_path.iterdir()) - before), (age, age))
    store.read("a")
    store.write("d", {"x": torch.ones(1000)})
    assert [key for key in "abcd" if store.read(key)] == ["a", "c", "d"]
    assert (tmp_path / "mine.h3kept").exists()


def test_the_store_lists_its_folder_again_only_when_another_process_has_written_there(tmp_path, monkeypatch):
    def listing(folder, *given, real=Path.glob):
        listed.append(folder)
        return real(folder, *given)

    def write(key):
        store = Store(tmp_path, print, limit_bytes=14_000)  # as each render has its own
        store.write("step", {"x": torch.ones(1)})
        store.write(key, {"x": torch.ones(1000)})
        store.remove("step")

    listed = []
    monkeypatch.setattr(Path, "glob", listing)
    for number in range(20):
        write(str(number))
    assert len(listed) == 1 and len(list(tmp_path.iterdir())) == 3
    (tmp_path / f"{'0' * 64}.h3kept").write_bytes(bytes(4000))
    os.utime(tmp_path, (1, 1))  # the drive's clock may not have ticked since
    write("last")
    assert len(listed) == 2 and len(list(tmp_path.iterdir())) == 3


def test_a_digest_tells_values_apart():
    values = [1, 1.0, "1", b"1", True, None, [1], [[1]], [1, 1], {"1": 1}, ("a", "b"), ("ab", "")]
    values += [
        torch.zeros(4),
        torch.zeros(2, 2),
        torch.zeros(4, dtype=torch.int32),
        torch.zeros(0),
        torch.tensor(0),
    ]
    assert len({digest(value) for value in values}) == len(values)
    assert digest({"a": 1, "b": torch.eye(3).T}) == digest({"b": torch.eye(3), "a": 1})
    with pytest.raises(Unidentifiable):
        digest([print])


def test_a_step_that_runs_out_of_memory_is_tried_again_in_low_memory(tiny, tmp_path, monkeypatch):
    def forward(*given):
        modes.append(given[5].low_memory)
        if len(modes) in failing:
            raise RuntimeError("MPS backend out of memory")
        return whole_forward(*given)

    unbroken, other = (rendered(tiny, tmp_path / "unbroken", seed=seed) for seed in (7, 8))
    whole_forward = DiT.forward
    monkeypatch.setattr(DiT, "forward", forward)
    modes, failing = [], {3}
    assert_matches(rendered(tiny, tmp_path / "once"), unbroken, 1e-5, other)
    assert modes == [False, False, False, True, True]
    modes, failing = [], {3, 4}
    message = refusal(*request(tiny, tmp_path / "twice"))
    assert "smaller canvas" in message and "2 finished steps are kept" in message


def test_the_mp4_carries_its_settings_as_text(tiny, tmp_path):
    prompt = '风筝 "kite" <b>\\ 🪁\n;#='
    result = h3(*request(tiny, tmp_path, output="clip.mp4", prompt=prompt))
    settings = h3("check", result["output"])["settings"]
    assert (settings["prompt"], settings["seed"], settings["model"]) == (prompt, 7, "transformer")
    assert "looks like noise" in result["health"]["warnings"][0]
