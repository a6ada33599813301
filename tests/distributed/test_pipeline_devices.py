"""A pipeline with `devices`: its ranks share a clip or take a batch's clips whole, and may be lost."""

import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from comfyui_h3 import Cancelled, H3Error, H3Pipeline
from comfyui_h3.harness.media_files import tone, write_sound
from comfyui_h3.harness.pictures import picture
from support.command import h3
from support.compare import assert_matches, told
from support.loras import random_lora, write_lora
from support.networks import dit
from support.ranks import has_ended, rank_of, require_gloo
from support.stand_in_vaes import pictures_in
from support.upscalers import write_upscaler

SMALL = {"width": 64, "height": 32, "num_frames": 22, "allow_untrained_length": True}
LONG = {"steps": 30}  # so that a kill after the first step comes long before the last


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ranks():
    return {rank_of(child): child for child in psutil.Process().children() if not has_ended(child.pid)}


def crew():
    return {rank: process for rank, process in ranks().items() if rank is not None}


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.mp4")}


def quiet(event):
    pass


@pytest.mark.slow
def test_a_batch_on_two_ranks_gives_the_clips_of_one_and_survives_a_killed_rank(tiny):
    rows = ["Kite.", {"prompt": "Boat.", "first_frame": picture(64, 32)}, "Gull.", "Pier."]
    H3Pipeline.from_pretrained(tiny, resume=False).batch(rows, "one", **SMALL, **LONG, callback=quiet)
    pipe, events, killed = H3Pipeline.from_pretrained(tiny, devices=2), [], []

    def kill_one(event):
        events.append(event)
        if event.text == "Sampling" and event.done == 1 and event.row == 2 and not killed:
            killed.append(crew()[1])
            killed[0].kill()

    clips = pipe.batch(rows, "two", **SMALL, **LONG, previews=True, callback=kill_one)
    assert [clip.status for clip in clips] == ["made"] * 4 and len(set(files("one").values())) == 4
    assert files("two") == files("one")
    assert told(clips[1].notes, "Rank 1 was lost") and told(clips[1].notes, "Resuming after step")
    steps = [event for event in events if event.text == "Sampling" and event.done]
    assert {event.row for event in steps} == {1, 2, 3, 4} and steps[0].preview.shape == (2, 4, 3)
    assert [event.row for event in steps] != sorted(event.row for event in steps)  # they ran side by side
    assert len(processes := crew()) == 2
    pipe.unload()
    assert all(has_ended(process.pid) for process in processes.values())


@pytest.mark.slow
def test_the_command_deals_a_films_scenes_and_each_continuation_waits_for_its_clip(tiny):
    write_sound(Path("song.wav"), tone(4))
    Path("a.csv").write_text("prompt,overlap\nKite.,\nBoat.,5\nGull.,\nPier.,5")
    lora = write_lora(Path("lora.safetensors"), random_lora(dit(tiny)))
    flags = "--width=64", "--height=32", "--frames=22", "--allow-untrained-length", "--steps=2", "--no-resume"
    for name, devices in ("one", 1), ("two", 2):
        Path(name).mkdir()
        given = f"--model={tiny}", f"--lora={lora}:0.5", "--soundtrack=song.wav", f"--devices={devices}"
        h3("batch", "a.csv", *flags, *given, "-o", f"{name}/film.mp4")
    assert files("two") == files("one") != {} and not crew()


@pytest.mark.slow
def test_a_clip_that_loses_its_rank_twice_fails_alone(tiny):
    def kill_all(event):
        if event.text == "Sampling" and event.done == 1 and event.row == 1:
            for process in crew().values():
                process.kill()

    pipe = H3Pipeline.from_pretrained(tiny, devices=2, resume=False)
    rows = [{"prompt": "Kite.", **LONG}, {"prompt": "Boat.", "overlap": 5}]
    first, second = pipe.batch(rows, "film.mp4", **SMALL, callback=kill_all)
    assert "ended unexpectedly" in first.error and "clip before, which failed" in second.error
    assert [clip.status for clip in pipe.batch(rows, "film.mp4", **SMALL, callback=quiet)] == ["made"] * 2
    pipe.unload()


@pytest.mark.slow
def test_two_ranks_share_a_clip_and_a_loss_or_a_cancel_raises_in_the_caller_which_goes_on(tiny):
    require_gloo()
    alone, pipe = H3Pipeline.from_pretrained(tiny, resume=False), H3Pipeline.from_pretrained(tiny, devices=2)
    request, cancel = SMALL | LONG | {"num_frames": 56, "callback": quiet}, threading.Event()

    def after_a_step(act):
        return request | {"callback": lambda event: event.text == "Sampling" and event.done and act()}

    with pytest.raises(H3Error, match=r"A rank was lost.* on rank 1"):
        pipe.generate("Kite.", **after_a_step(lambda: 1 in crew() and crew()[1].kill()))
    assert not crew()
    with pytest.raises(Cancelled):
        pipe.generate("Kite.", **after_a_step(cancel.set), cancel=cancel)
    clip = pipe.generate("Kite.", **request)
    expected, control = (alone.generate(prompt, **request).latents for prompt in ("Kite.", "Boat."))
    assert_matches(clip.latents, expected, 1e-4, control)
    assert told(clip.notes, "Resuming after step") and not dist.is_initialized()

    processes = crew()
    clip.save("shared.mkv")
    clip.save_latents("latents")
    alone.load("latents", callback=quiet).save("alone.mkv")
    assert torch.equal(*(torch.from_numpy(pictures_in(Path(f"{name}.mkv"))) for name in ("shared", "alone")))
    pipe.edit(clip, "Gull.", start=0.8, end=1.2, **SMALL, steps=1, callback=quiet)
    assert crew() == processes and len(processes) == 2
    del pipe
    assert not crew()


@pytest.mark.slow
def test_low_resolution_first_on_two_ranks_gives_the_clip_of_one(tiny, tmp_path):
    require_gloo()
    alone, pipe = (H3Pipeline.from_pretrained(tiny, devices=count, resume=False) for count in (1, 2))
    asked = SMALL | {"width": 128, "height": 64, "steps": 3, "first_frame": picture(128, 64), "callback": quiet}
    low = {"low_res_steps": 2, "upscaler": write_upscaler(tmp_path / "upscaler.safetensors")}
    expected, control = (alone.generate("A kite.", **asked, **more).latents for more in (low, {}))
    try:
        assert_matches(pipe.generate("A kite.", **asked, **low).latents, expected, 1e-4, control=control)
        pipe.batch(["A kite."], "clips", **asked, **low, save_latents="latents")
    finally:
        pipe.unload()
    (dealt,) = Path("latents").glob("*.h3latent")
    assert_matches(alone.load(dealt).latents, expected, 1e-4, control=control)
