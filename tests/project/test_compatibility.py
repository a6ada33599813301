"""What an earlier version wrote, or a script relies on, still works.

The samples in tests/kept are never made again. A new version of a format adds one.
"""

import re
import shutil
from dataclasses import fields
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import av
import numpy as np
import pytest

from comfyui_h3.h3.base.identity import path_identity
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.h3.training.data.prompts import read_dataset
from comfyui_h3.h3.training.grpo.rewards import DecodedClip
from comfyui_h3.h3.training.grpo.run import RewardTraining
from comfyui_h3.h3.training.plan import derive_seed
from comfyui_h3.h3.training.settings import RewardSettings
from comfyui_h3.harness.media_files import tone
from support import loras, networks
from support.command import h3
from support.compare import distance
from support.interface import KEPT, UNRECORDED, breaks, command_interface, python_interface, recorded
from support.stand_in_vaes import sound_in
from support.training import ROWS, read_lines, train_arguments, write_rows

SETTINGS = {"prompt": "A kite. 风筝", "seed": 7, "steps": 2}


def test_commands_and_flags_only_grow():
    assert breaks(recorded()["commands"], command_interface()) == []
    assert recorded()["commands"] == command_interface(), UNRECORDED


def test_the_python_api_only_grows():
    assert breaks(recorded()["python"], python_interface()) == []
    assert recorded()["python"] == python_interface(), UNRECORDED


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        ({"inputs": ["a", "b", "c"], "flags": ["-a", "-b", "-c"]}, False),
        ({"inputs": ["a", "c", "b"], "flags": ["-a", "-c"]}, True),
        ({"inputs": ["a", "b", "c, required"], "flags": ["-a", "-c"]}, True),
        ({"inputs": ["a", "b"], "flags": ["-a"]}, True),
    ],
)
def test_only_an_optional_addition_is_no_break(now, is_break):
    assert bool(breaks({"one": {"inputs": ["a", "b"], "flags": ["-a", "-c"]}}, {"one": now})) == is_break


def test_what_another_packages_reward_is_given_only_grows():
    assert {field.name for field in fields(DecodedClip)} >= {"prompt", "fields", "frames", "sound", "latents"}
    assert {field.name for field in fields(Context)} >= {"device", "note"}


def pictures(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="gray") for frame in file.decode(video=0)]).astype(float)


def test_a_latents_file_with_an_earlier_segment_and_a_soundtrack(tiny, tmp_path):
    film = load_film(KEPT / "film_v1.h3latent")
    assert [segment.overlap for segment in film.segments] == [0, 5] and film.soundtrack.start == 5
    assert np.allclose(film.soundtrack.samples, tone(0.25), atol=1e-6)
    assert film.settings.items() >= SETTINGS.items()
    h3("decode", KEPT / "film_v1.h3latent", "--model", tiny, "-o", tmp_path / "clip.mp4")
    with av.open(tmp_path / "clip.mp4") as file:
        assert file.metadata["h3pack_format_version"] == "1"
    then, now = pictures(KEPT / "clip_v1.mp4"), pictures(tmp_path / "clip.mp4")
    # Two encodes of noise differ by a few levels, and two frames of it by far more.
    assert np.abs(now - then).mean() < 10 < 25 < np.abs(now[1:] - then[:-1]).mean()


def test_a_latents_file_with_exact_lengths_and_a_recording(tiny, tmp_path):
    """Two shots of 0.4 s, the second a continuation, each under a line of 0.1 s at 48 kHz."""
    film = load_film(KEPT / "exact_v3.h3latent")
    assert [(each.overlap, each.new_frames, each.spare) for each in film.segments] == [(0, 10, 12), (10, 9, 3)]
    h3("decode", KEPT / "exact_v3.h3latent", "--model", tiny, "-o", tmp_path / "clip.wav")
    sound, rate = sound_in(tmp_path / "clip.wav")
    assert (rate, sound.shape[1], film.late) == (48_000, 38_000, pytest.approx(-0.2))
    for start, pitches in (0, (440, 660)), (20_000, (330, 550)):
        assert np.allclose(sound[:, start : start + 4800], tone(0.1, 48_000, pitches), atol=1e-6)
        assert sound[:, start + 6000 : start + 17_000].std() > 0.01


def test_the_settings_in_an_mp4():
    assert h3("check", KEPT / "clip_v1.mp4")["settings"].items() >= SETTINGS.items()


def test_a_training_checkpoint_and_the_lora_that_was_exported_from_it(tiny, tmp_path):
    (run := tmp_path / "run").mkdir()
    shutil.copy(KEPT / "checkpoint_v1.h3train", run / "checkpoint.h3train")
    data = write_rows(tmp_path / "rows.jsonl", ROWS["text"])
    flags = "--rank=1", "--allow-changes"  # the tiny checkpoint is in another place by now
    (note,) = (line for line in h3(*train_arguments(tiny, data, run, *flags))["notes"] if "although" in line)
    assert re.findall(r"the ([\w ]+) changed or moved", note) == ["diffusion model", "text encoder", "VAEs"]
    assert " was " not in note
    assert [row["reward"] for row in read_lines(run / "metrics.jsonl")] == [0.5315115451812744]
    dit = networks.dit(tiny)
    then, now = (loras.velocity(dit, path) for path in (KEPT / "lora_v1.safetensors", run / "lora.safetensors"))
    assert distance(then, now) == 0 and distance(then, loras.velocity(dit)) > 1e-3


def test_a_datasets_digest_does_not_change_with_the_classes_that_hold_it(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"prompt": "A.", "gts": {"cats": [1, {"a": 2.5}]}, "tag": None})
    run = RewardTraining(SimpleNamespace(inputs=lambda rows: {}), read_dataset(path), {}, [], RewardSettings())
    assert run.identity()["dataset"]["digest"][:16] == "75ec305165352537"


def test_the_digests_that_checkpoints_store_do_not_change(tmp_path, monkeypatch):
    (file := tmp_path / "weights").write_bytes(bytes(range(251)) * 9000)
    status = SimpleNamespace(st_size=251 * 9000, st_mtime_ns=1, st_ctime_ns=2, st_mode=0o100644)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", lambda *_, **__: status)
        patch.setattr(Path, "resolve", lambda _: PurePosixPath("/models/weights"))
        assert path_identity(file)[:16] == "ec6d8b88d0c81b15"
    assert derive_seed(7, "rollout", 1, 0) == 2832807669008686
