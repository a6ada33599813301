"""A dry run tells what the same request then takes, and neither reads a weight nor writes a file."""

import json
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.base import memory
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.h3.pipeline.forecast import timings
from comfyui_h3.h3.pipeline.forecast.counting import CountingNetworks
from comfyui_h3.h3.pipeline.forecast.estimate import describe_time, total_seconds
from comfyui_h3.h3.pipeline.forecast.timings import Timings, Work, rest_of
from comfyui_h3.h3.pipeline.sample.denoiser import Denoiser
from comfyui_h3.h3.weights.tensor_files import StoredTensor
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, tone, write_video
from comfyui_h3.harness.pictures import picture
from support import h3_image
from support.command import h3, refusal
from support.compare import told
from support.upscalers import write_upscaler

QUIET = {"callback": lambda event: None}
SMALL = QUIET | {"allow_untrained_length": True, "steps": 2, "num_frames": 22}
SIZE = {"width": 128, "height": 64}
CPU = torch.device("cpu")


class FlopCount(TorchDispatchMode):
    """Counts as PyTorch's `FlopCounterMode` does, but faster, and knows the CPU's attention."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.flops += sdpa_flop_count(*(each.shape for each in args[:3]))
        elif func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_video(folder / "video.mp4", footage(48, 128, 64), sound=tone(2))
    write_upscaler(folder / "upscaler.safetensors")
    clips = Segment(random_latents(128, 64)), Segment(random_latents(128, 64, seed=1), overlap=5)
    save_film(Film(clips), folder / "film.h3latent")
    picture(128, 64).save(folder / "picture.png")
    return folder


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


@pytest.fixture
def jobs(monkeypatch):
    """The rows and the steps of each job: of those that were `counted`, and those that were `sampled`."""
    seen = SimpleNamespace(counted=[], sampled=[])

    def watch(owner, name, found):
        method = getattr(owner, name)

        def watched(own, job):
            found.append((job.rows, job.first, job.last))
            return method(own, job)

        monkeypatch.setattr(owner, name, watched)

    watch(CountingNetworks, "job", seen.counted)
    watch(Denoiser, "run", seen.sampled)
    return seen


def assert_foretold(forecast, render, jobs):
    assert jobs.sampled == []
    with FlopCount() as count:
        render()
    assert forecast.tflop == pytest.approx(count.flops / 1e12, rel=0.05)
    assert jobs.counted == jobs.sampled and forecast.rows == max(jobs.sampled)[0] and forecast.fits


# The method, its sources and its options. A name with a dot is one of the media.
TASKS = {
    "low resolution first": ("generate", [], SIZE | {"low_res_steps": 1, "first_frame": "picture.png"}),
    "the upscaler": ("generate", [], SIZE | {"low_res_steps": 1, "upscaler": "upscaler.safetensors"}),
    "a reference": ("generate", [], SIZE | {"references": ["video.mp4"]}),
    "extending a video": ("extend", ["video.mp4"], SIZE | {"overlap": 5}),
    "a retake": ("edit", ["video.mp4"], SIZE | {"start": 1, "end": 1.3}),
    "an edit's windows": ("edit", ["video.mp4"], SIZE | {"denoise": 0.5, "num_frames": 39, "steps": 1}),
    "a bridge": ("bridge", ["film.h3latent", "video.mp4"], {"overlap": 5, "num_frames": 39}),
    "a redo": ("redo", ["film.h3latent", 2], {}),
    "refining a film": ("refine", ["film.h3latent"], {"scale": 1.5}),
    "refining a video": ("refine", ["video.mp4"], {"scale": 1.5, "upscaler": "upscaler.safetensors"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_it_gives_the_rows_and_the_flops_of_the_render(pipe, media, jobs, task, monkeypatch):
    monkeypatch.chdir(media)
    method, sources, options = task
    options = (QUIET | {"steps": 2} if method == "refine" else SMALL) | options | {"prompt": "Rain."}
    forecast = getattr(pipe.dry_run, method)(*sources, **options)

    def render():
        clip = getattr(pipe, method)(*sources, **options)
        return list(clip.frames()), clip.sound

    assert_foretold(forecast, render, jobs)


@pytest.mark.slow
def test_a_picture_counts_too(tiny, tmp_path_factory, media, jobs, monkeypatch):
    h3_image.shrink(monkeypatch)
    pipe = H3Pipeline.from_pretrained(h3_image.folder_in(tiny, tmp_path_factory), resume=False)
    request = QUIET | {"prompt": "Rain.", "references": [media / "picture.png"]}
    forecast = pipe.dry_run.generate(**request)
    assert_foretold(forecast, lambda: list(pipe.generate(**request).frames()), jobs)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["clips", "film.mp4"])
def test_a_batch_counts_only_what_is_left_to_make(pipe, tmp_path, jobs, output):
    options = SMALL | SIZE | {"output": tmp_path / output} | ({"overlap": 5} if output == "film.mp4" else {})
    first, longer = ["Rain.", "Snow."], ["Rain.", "Snow.", "Hail."]
    if output == "clips":
        longer.reverse()  # so that a finished file is renamed
    for shots in first, longer:
        jobs.counted.clear()
        jobs.sampled.clear()
        forecast = pipe.dry_run.batch(shots, **options)
        assert shots is longer or list(tmp_path.iterdir()) == []
        assert_foretold(forecast, partial(pipe.batch, shots, **options), jobs)
    assert len(jobs.sampled) == 1
    finished = pipe.dry_run.batch(longer, **options)
    assert (finished.rows, finished.tflop, finished.seconds) == (0, 0, 0)


def test_no_command_reads_a_weight_or_writes_a_file(tiny, media, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(StoredTensor, "read", lambda own, old=StoredTensor.read: read.append(own) or old(own))
    monkeypatch.setattr(Denoiser, "run", None)
    (media / "list.txt").write_text("Rain.\nSnow.\n")
    video, state = media / "video.mp4", Path(os.environ["H3_STATE_DIR"])
    common = f"--model={tiny}", "--dry-run", "--prompt=Rain.", f"--output={tmp_path / 'clip.mp4'}"
    size = "--width=128", "--height=64"
    for command in (
        ["generate", *size, f"--first-frame={media / 'picture.png'}", f"--save-latents={tmp_path / 'latents'}"],
        ["extend", video, *size],
        ["edit", video, *size, "--denoise=0.5"],
        ["bridge", video, video, *size],
        ["refine", video],
        ["batch", media / "list.txt", *size],
    ):
        result = h3(*command, *common)
        assert result["rows"] > 0 and result["tflop"] > 0 and result["fits"] and result["seconds"] is None
        assert told(result["notes"], f"{result['rows']:,} rows", "It fits", "known after one render")
    assert read == []
    assert h3("redo", media / "film.h3latent", "--clip=1", *common)["rows"] > 0
    assert len(read) == 4  # the two clips' own latents
    assert list(tmp_path.iterdir()) == list(state.iterdir()) == []


def test_it_refuses_what_the_render_would(tiny, pipe, tmp_path):
    flags = f"--model={tiny}", "--dry-run", "--prompt=Rain.", f"--output={tmp_path / 'clip.mp4'}"
    assert "Cannot trim to 9 s" in refusal("generate", *flags, "--trim-to=9")
    with pytest.raises(H3Error, match="not a multiple of 32"):
        pipe.dry_run.generate("Rain.", width=100)


def test_what_is_said_to_fit_instead_does(pipe, monkeypatch):
    large = QUIET | {"prompt": "Rain.", "width": 4096, "height": 2304, "num_frames": 362}
    needed = pipe.dry_run.generate(**large).memory_gb * 1e9
    pipe.unload()
    monkeypatch.setattr(memory, "_free_ram", lambda: int(0.7 * needed) + memory.SPARE_BYTES // 2)
    forecast = pipe.dry_run.generate(**large)
    assert not forecast.fits and forecast.would_fit and "do not fit" in str(forecast)
    for size in forecast.would_fit:
        assert f"{size['width']}×{size['height']} with num_frames {size['num_frames']}" in str(forecast)
        smaller = pipe.dry_run.generate(**large | size)
        assert smaller.fits and smaller.memory_gb > 0.85 * smaller.free_memory_gb
    monkeypatch.setattr(memory, "_free_ram", lambda: 0)
    assert "No smaller clip would fit" in str(pipe.dry_run.generate(**large))


def test_a_render_times_the_device_for_later_dry_runs(tiny, tmp_path, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(timings, "time", SimpleNamespace(perf_counter=lambda: 100.0 * next(ticks)))
    request = SMALL | SIZE | {"prompt": "Rain.", "num_frames": 5}
    H3Pipeline.from_pretrained(tiny, state_dir=tmp_path).generate(**request).save(tmp_path / "clip.mp4")
    dry_run = H3Pipeline.from_pretrained(tiny, state_dir=tmp_path).dry_run
    same, longer = dry_run.generate(**request), dry_run.generate(**request | {"steps": 12})
    assert longer.seconds - same.seconds == pytest.approx(10 * 100)
    assert f"takes about {describe_time(longer.seconds)}." in str(longer)


def test_timings_scale_the_nearest_size_and_interpolate_between_two(tmp_path):
    def step(amount, mode="exact"):
        return Work("dit", amount, amount, mode, is_step=True)

    Timings(tmp_path, CPU).record(step(100), 50)
    Timings(tmp_path, CPU).record(step(105), 21)  # replaces that
    Timings(tmp_path, CPU).record(step(305), 41)
    Timings(tmp_path, CPU).record(step(100, "sparse"), 7)
    kept = Timings(tmp_path, CPU)
    assert [kept.seconds(step(amount)) for amount in (21, 205, 610)] == pytest.approx([4.2, 31, 82])
    assert kept.seconds(step(100, "sparse")) == kept.seconds(step(100, "never timed")) == 7
    assert total_seconds([step(105), Work("vae", 210, 210)], kept) == pytest.approx(63)
    assert total_seconds([step(105), step(1)._replace(network="other")], kept) is None
    assert Timings(tmp_path, torch.device("mps")).seconds(step(100)) is None


def test_the_rest_of_a_stage_is_timed_and_one_long_stage_hardly_counts(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timings, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    found = []
    for rest in 3, 500, 2:
        kept = Timings(tmp_path, CPU)
        with kept.timing_stage("Sampling"):
            with kept.timing_steps(lambda step: Work("dit", 1, 1)) as lap:
                for step in range(4):
                    clock.now += 10
                    lap(step)
            clock.now += rest
        found.append(Timings(tmp_path, CPU).seconds(rest_of("Sampling")))
    assert found == [3, 6, 2]


@pytest.mark.parametrize("content", ["{", "[1]", '{"": []}', '{"": [[0, 1]]}', '{"": [[1, NaN]]}', "3"])
def test_damaged_timings_count_as_none_and_are_replaced(tmp_path, content):
    work = Work("dit", 1, 1)
    Timings(tmp_path, CPU).record(work, 2)
    (path,) = tmp_path.iterdir()
    path.write_text(content)
    assert Timings(tmp_path, CPU).seconds(work) is None
    Timings(tmp_path, CPU).record(work, 3)
    assert json.loads(path.read_text()) == {"": [[1, 3]]}


def test_times_are_rounded_for_reading():
    said = [describe_time(seconds) for seconds in (0.2, 89, 400, 7190)]
    assert said == ["1 s", "89 s", "7 min", "2 h 0 min"]
