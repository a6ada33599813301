"""Several ranks make one rank's clip, and agree on whatever happens on the way."""

import shutil
from functools import partial

import av
import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.distributed.rank_info import check_heads
from comfyui_h3.h3.weights.tiny import write_tiny
from support import ranks
from support.command import h3, refusal
from support.compare import assert_matches, distance, told
from support.forking import KILLED
from support.light_vaes import write_vae
from support.loras import random_lora, write_lora
from support.networks import dit
from support.overflow import in_float16_on_rank, overflowing
from support.ranks import on_ranks, refusal_on_ranks, request, run_ranks
from support.renders import saved_latents
from support.stand_in_vaes import pictures_in
from support.training import write_media

pytestmark = pytest.mark.forks
TOLERANCE = 1e-4


def alone(model, folder, *flags):
    h3(*request(model, folder, *flags))
    return saved_latents(folder / "latents")


def on_two_machines(model, folder, *flags):
    """The second has a folder of its own."""
    return [request(model, folder / name, *flags) for name in ("first", "second")]


@pytest.fixture(scope="module")
def usual(tiny, tmp_path_factory):
    """One rank's latents, and a control with another prompt."""
    folder = tmp_path_factory.mktemp("alone")
    return alone(tiny, folder, "--solver=adams"), alone(tiny, folder, "--solver=adams", "--prompt=A boat.")


@pytest.mark.parametrize(
    "task", [*(pytest.param(task, marks=pytest.mark.slow) for task in ("text", "keyframes")), "references"]
)
def test_two_and_four_ranks_give_one_ranks_latents(tiny, tmp_path, task):
    media = write_media(tmp_path) / "media"
    flags, changed = {
        "text": (["--prompt=A red kite."], ["--prompt=A red boat."]),
        "keyframes": (
            [f"--first-frame={media / 'first.png'}", f"--last-frame={media / 'last.png'}"],
            [f"--first-frame={media / 'last.png'}", f"--last-frame={media / 'first.png'}"],
        ),
        "references": tuple(
            [f"--reference={media / name}" for name in (picture, "clip.mp4", "tone.wav")]
            for picture in ("first.png", "last.png")
        ),
    }[task]
    expected, control = alone(tiny, tmp_path / "1", *flags), alone(tiny, tmp_path / "1", *changed)
    for count in 2, 4:
        on_ranks([request(tiny, tmp_path / str(count), *flags)] * count)
        assert_matches(saved_latents(tmp_path / str(count) / "latents"), expected, TOLERANCE, control)


def frames_of(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.slow
def test_an_extension_with_a_lora_and_a_soundtrack_is_decoded_by_all_to_the_same_frames(tiny, tmp_path):
    length = "--width=32", "--frames=39", "--allow-untrained-length", "--steps=1"
    h3(*request(tiny, tmp_path / "start", *length))
    lora = write_lora(tmp_path / "lora.safetensors", random_lora(dit(tiny)))
    sound = write_media(tmp_path) / "media" / "tone.wav"

    def extension(name, strength):
        flags = *length, "--frames=56", "--overlap=5", f"--lora={lora}:{strength}", f"--soundtrack={sound}"
        return [
            "extend",
            tmp_path / "start" / "latents",
            *request(tiny, tmp_path / name, *flags, output="a.mp4")[1:],
        ]

    h3(*extension("alone", 1))
    h3(*extension("control", 0))
    on_ranks([extension("ranks", 1)] * 4, partial(ranks.counting_windows, tmp_path))
    ours, expected, control = (
        saved_latents(tmp_path / name / "latents")[0] for name in ("ranks", "alone", "control")
    )
    assert_matches(ours, expected, TOLERANCE, control)

    assert [len((tmp_path / f"windows{rank}").read_text()) for rank in range(4)] == [2, 1, 1, 1]
    h3("decode", tmp_path / "ranks" / "latents", f"--model={tiny}", f"--output={tmp_path / 'again.mp4'}")
    frames = frames_of(tmp_path / "ranks" / "a.mp4")
    assert len(frames) == 90 and np.array_equal(frames, frames_of(tmp_path / "again.mp4"))
    assert not np.array_equal(frames, frames_of(tmp_path / "control" / "a.mp4"))


def test_each_rank_decodes_again_what_overflows(tiny, models, tmp_path):
    vae = f"--video-vae={write_vae(models, tmp_path / 'vae.safetensors', overflowing)}"
    command = request(tiny, tmp_path, vae, "--frames=39", "--allow-untrained-length", output="a.mkv")
    notes = on_ranks([command] * 2, in_float16_on_rank)["notes"]
    h3("decode", tmp_path / "latents", f"--model={tiny}", vae, f"--output={tmp_path / 'exact.mkv'}")
    assert distance(pictures_in(tmp_path / "a.mkv"), pictures_in(tmp_path / "exact.mkv")) <= 1
    assert told(notes, "overflowed in float16") and not told(notes, "NaN")


def test_after_a_kill_all_resume_from_what_only_the_first_rank_kept(tiny, tmp_path, usual):
    commands = on_two_machines(tiny, tmp_path, "--solver=adams")
    first, second = run_ranks(commands, partial(ranks.killed, 1, 6), machines=2)
    assert (first.status, second.status) == (1, KILLED)
    assert "h3: A rank was lost" in first.err and "Traceback" not in first.err

    notes = " ".join(on_ranks(commands, machines=2)["notes"])
    assert "Resuming after step 2 of 3" in notes and "encoded before" in notes
    assert_matches(saved_latents(tmp_path / "first" / "latents"), usual[0], TOLERANCE, usual[1])
    assert not any((tmp_path / "second").iterdir())
    assert "sampled before" in " ".join(on_ranks(commands, machines=2)["notes"])


def test_a_rank_that_is_busy_alone_also_notices_the_loss(tiny, tmp_path):
    first, _ = run_ranks(on_two_machines(tiny, tmp_path), ranks.killed_while_first_is_busy, machines=2)
    assert first.status == 1 and "h3: A rank was lost" in first.err


def test_when_one_rank_runs_out_of_memory_all_retry(tiny, tmp_path, usual):
    commands = [request(tiny, tmp_path, "--solver=adams")] * 2
    notes = on_ranks(commands, partial(ranks.short_of_memory, 1, [4]))["notes"]
    assert "Step 2 ran out of memory, so sampling went on in low-memory mode." in notes
    assert_matches(saved_latents(tmp_path / "latents"), usual[0], TOLERANCE, usual[1])

    commands = [request(tiny, tmp_path, "--seed=1")] * 2
    message = refusal_on_ranks(commands, partial(ranks.short_of_memory, 1, [4, 5]))
    assert "even in low-memory mode" in message


def test_a_mistake_on_any_rank_gives_one_message(tiny, tmp_path):
    command = request(tiny, tmp_path)
    assert "missing.png" in refusal_on_ranks([[*command, f"--first-frame={tmp_path / 'missing.png'}"]] * 2)
    assert "On rank 1: The model folder" in refusal_on_ranks([command, request(tmp_path / "absent", tmp_path)])
    assert refusal_on_ranks([command] * 3).endswith("4 attention heads equally. Use 1, 2 or 4.")
    assert not (tmp_path / "state").exists()


def test_machines_must_have_the_same_weights_and_settings_but_may_keep_them_anywhere(tiny, tmp_path):
    command = request(tiny, tmp_path, "--steps=1")
    write_tiny(tmp_path / "other", seed=1)
    message = refusal_on_ranks([command, request(tmp_path / "other", tmp_path, "--steps=2")])
    assert "differ in their --steps and diffusion model and video VAE" in message
    copy = shutil.copytree(tiny, tmp_path / "copy", copy_function=shutil.copy)
    on_ranks([command, request(copy, tmp_path, "--steps=1")])


def test_a_bad_count_is_refused_before_any_process_starts(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    assert "3 devices cannot share" in refusal(*request(tiny, tmp_path, "--devices=3"))
    assert "--devices is 0" in refusal(*request(tiny, tmp_path, "--devices=0"))
    with pytest.raises(H3Error, match="Use 1, 2, 4, 7, 8, 14, 28 or 56"):
        check_heads(56, 16)
