"""Low resolution first: the first steps at half the sides, the lift, and the last steps at full size."""

import shutil
import threading

import pytest
import torch

from comfyui_h3 import Cancelled, H3Error, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import Canvas
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.h3.weights.upscaler import open_upscaler
from comfyui_h3.harness.graphs import command_line_flags
from comfyui_h3.harness.media_files import tone
from comfyui_h3.harness.pictures import picture
from support.command import h3
from support.compare import assert_matches, distance, told
from support.forwards import watching_forwards
from support.upscalers import UPSCALER, write_upscaler

FULL, HALF = (128, 64), (64, 32)
CLIP = {"width": 128, "height": 64, "num_frames": 22, "allow_untrained_length": True, "steps": 4, "seed": 7}
LOW = CLIP | {"low_res_steps": 3}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("upscaled") / "model")
    write_upscaler(folder / UPSCALER)
    return folder


@pytest.fixture(scope="module")
def pipe(folder):
    return H3Pipeline.from_pretrained(folder, resume=False)


def test_it_is_a_drafts_first_steps_then_the_enlarged_estimate_under_fresh_noise(pipe, folder):
    with watching_forwards() as draft:
        pipe.generate("A kite.", **CLIP | {"width": 64, "height": 32})
    with watching_forwards() as seen:
        clip = pipe.generate("A kite.", **LOW)
    assert [each.size for each in seen] == [HALF, HALF, HALF, FULL]
    assert [each.sigmas for each in seen] == [each.sigmas for each in draft]
    assert distance([each.latents for each in seen[:3]], [each.latents for each in draft[:3]]) == 0
    assert distance(seen[3].latents.audio, draft[3].latents.audio) == 0  # the sound simply goes on

    network = open_upscaler(folder / UPSCALER).load(torch.device("cpu"), torch.float32)
    noise = torch.randn(clip.latents.video.shape, generator=torch.Generator().manual_seed(7 + 2**63))

    def noised(small):
        return 0.2 * network(small, (4, 8)) + 0.8 * noise  # 12q / (1 + 11q) at q = 1/4

    estimate = seen[2].latents.video + seen[2].sigmas.video * seen[2].velocity.video
    assert_matches(seen[3].latents.video, noised(estimate), 1e-5, control=noised(draft[3].latents.video))
    assert distance(clip.latents.video, seen[3].latents.video + 0.8 * seen[3].velocity.video) < 1e-5
    assert clip.settings.items() >= {"seed": 7, "low_res_steps": 3, "upscaler": "upscaler.safetensors"}.items()


def test_keyframes_and_guides_are_encoded_from_pixels_at_both_sizes(pipe):
    first, guide = picture(128, 64), picture(128, 64, seed=2)
    with watching_forwards() as draft:
        pipe.generate("A kite.", **CLIP | {"width": 64, "height": 32}, first_frame=first, guides=[(guide, 9)])
    with watching_forwards() as full:
        pipe.generate("A kite.", **CLIP | {"steps": 1}, first_frame=first, guides=[(guide, 9)])
    with watching_forwards() as seen:
        pipe.generate("A kite.", **LOW, first_frame=first, guides=[(guide, 9)])
    for ours, theirs in (seen[0], draft[0]), (seen[3], full[0]):
        assert [each.frame for each in ours.conditions] == [0, 9]
        pictures = [[each.video for each in side.conditions] for side in (ours, theirs)]
        assert distance(*pictures) < 0.01 < distance(pictures[0], pictures[1][::-1]) / 10  # a trace of noise


@pytest.mark.parametrize(("size", "small_cells"), [("match", (2, 4)), ("max", (4, 8))])
def test_a_reference_shrinks_only_if_it_follows_the_canvas(pipe, size, small_cells):
    with watching_forwards() as seen:
        pipe.generate("<Picture 1> flies.", **LOW, references=[picture(128, 64)], reference_size=size)
    assert [each.conditions[0].video.shape[-2:] for each in (seen[0], seen[3])] == [small_cells, (4, 8)]


def test_an_extension_sees_the_clip_before_at_both_sizes_and_a_soundtrack_stays(pipe):
    song = tone(3), 32_000
    before = pipe.generate("A kite.", **CLIP | {"steps": 1}, soundtrack=song)
    plain = pipe.extend(before, "Rain.", overlap=5, **CLIP | {"steps": 1})
    with watching_forwards() as seen:
        longer = pipe.extend(before, "Rain.", overlap=5, **LOW)
    assert [each.conditions[0].video.shape[2:] for each in (seen[0], seen[3])] == [(2, 2, 4), (2, 4, 8)]
    assert distance(seen[3].conditions[0].video, before.latents.video[:, :, -2:]) < 0.01
    assert distance(longer.latents.audio, plain.latents.audio) == 0 and longer.num_frames == 39


@pytest.mark.parametrize(("solver", "stop"), [("euler", 1), ("adams", 2), ("renoise", 3)])
def test_it_resumes_at_either_size_to_the_same_bits(pipe, folder, solver, stop):
    asked = LOW | {"low_res_steps": 2, "solver": solver}
    keeping, cancel = H3Pipeline.from_pretrained(folder), threading.Event()

    def stop_there(event):
        if event.text == "Sampling" and event.done == stop:
            cancel.set()

    with pytest.raises(Cancelled):
        keeping.generate("A kite.", **asked, callback=stop_there, cancel=cancel)
    with watching_forwards() as seen:
        resumed = keeping.generate("A kite.", **asked)
    assert [each.size for each in seen] == [HALF, HALF, FULL, FULL][stop:]
    assert distance(resumed.latents, pipe.generate("A kite.", **asked).latents) == 0


def test_without_an_upscaler_it_goes_through_pixels_and_says_where_to_get_one(pipe, tiny):
    clip = H3Pipeline.from_pretrained(tiny, resume=False).generate("A kite.", **LOW)
    same, control = (pipe.generate("A kite.", **LOW, upscaler=name) for name in ("none", "auto"))
    assert_matches(clip.latents.video, same.latents.video, 0, control=control.latents.video)
    assert told(clip.notes, "through pixels", "latent_upscale_models") and clip.settings["upscaler"] == "none"
    assert not told(same.notes, "latent_upscale_models")


def test_the_command_line_loads_the_model_once_and_no_encoder(pipe, folder, tmp_path, monkeypatch):
    expected, loads, load = pipe.generate("A kite.", **LOW), [], DiTPart.load
    monkeypatch.setattr(DiTPart, "load", lambda *given: loads.append(1) or load(*given))
    monkeypatch.setattr(VideoVae, "encode", None)
    flags = command_line_flags(
        prompt="A kite.", width=128, steps=4, low_res_steps=3, upscaler=folder / UPSCALER
    )
    h3("generate", f"--model={folder}", *flags, "-o", tmp_path / "a.png", "--save-latents", tmp_path / "a")
    assert distance(pipe.load(tmp_path / "a").latents, expected.latents) == 0 and len(loads) == 1


def test_a_batch_gives_the_same_clip_and_samples_again_for_another_upscaler(pipe, tmp_path):
    first = picture(128, 64)
    rows = [
        {"prompt": "A kite.", "first_frame": first},
        {"prompt": "A kite.", "first_frame": first, "low_res_steps": 3},
    ]
    asked = CLIP | {"format": "png", "save_latents": tmp_path / "latents"}
    pipe.batch(rows, tmp_path, **asked)
    plain, low = (pipe.load(path).latents for path in sorted((tmp_path / "latents").glob("*.h3latent")))
    assert_matches(low, pipe.generate("A kite.", **LOW, first_frame=first).latents, 0, control=plain)
    other = write_upscaler(tmp_path / "other.safetensors", seed=1)
    assert [clip.status for clip in pipe.batch(rows, tmp_path, **asked, upscaler=other)] == [
        "unchanged",
        "made",
    ]


def test_what_cannot_start_small_is_refused_before_any_forward(pipe, tmp_path):
    clip = pipe.generate("A kite.", **CLIP | {"steps": 1})
    with watching_forwards() as seen:
        for work, words in [
            (lambda: pipe.generate("A.", **CLIP, low_res_steps=4), "none of the 4 steps .* Use 3"),
            (lambda: pipe.generate("A.", **LOW | {"width": 32, "height": 32}), "no canvas is smaller"),
            (lambda: pipe.generate("A.", **LOW, upscaler=tmp_path / "absent.safetensors"), "absent"),
            (lambda: pipe.edit(clip, "A.", **LOW), "keeps some of another"),
            (lambda: pipe.refine(clip, low_res_steps=1), "keeps some of another"),
            (lambda: pipe.redo(clip, 1, **LOW, denoise=0.5), "keeps some of another"),
        ]:
            with pytest.raises(H3Error, match=words):
                work()
    assert not seen


@pytest.mark.parametrize(("full", "half"), [((1344, 768), (672, 384)), ((864, 480), (448, 256))])
def test_half_a_canvas_is_rounded_up_to_rows(full, half):
    assert Canvas(*full).halved() == Canvas(*half)
