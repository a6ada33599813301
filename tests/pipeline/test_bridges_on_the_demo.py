"""That a bridge and a widening do what they are for: on the demo model, judged from the written files."""

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.diffusion.latents import Masks
from comfyui_h3.h3.pipeline.placements import edit as edit_module
from comfyui_h3.h3.pipeline.placements.bridge import Bridge
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, HEIGHT, WIDTH
from comfyui_h3.harness.demo_judge import LARGEST_STEP, sight
from comfyui_h3.harness.media_files import write_video
from support import ffprobe

pytestmark = pytest.mark.slow
PROMPT = "A red ball moves right."
QUICK = {"steps": 8, "seed": 1, "allow_untrained_length": True, "callback": lambda event: None}


@pytest.fixture(scope="module")
def pipe():
    return H3Pipeline.from_pretrained(DEMO_MODEL, resume=False)


def filmed(path, start, frames, part=slice(None)):
    """A lossless video of a red ball that the model did not make, or of these columns of it."""
    way = demo_clips.straight_path(torch.tensor(start), "right", frames)
    pictures = (demo_clips.draw(COLOURS["red"], "ball", way) * 255).round().byte().numpy()
    sound = demo_clips.play(way).numpy()
    return write_video(path, pictures[:, :, part], codec="ffv1", pixels="bgr0", sound=sound, sound_codec="flac")


def seen_in(clip, path):
    clip.save(path)
    return sight(ffprobe.frames(path), ffprobe.samples(path))


@pytest.mark.parametrize("from_latents", [False, True], ids=["videos", "latents"])
def test_a_bridge_leaves_a_and_enters_b_without_a_jump(pipe, tmp_path, monkeypatch, from_latents):
    pair = [filmed(tmp_path / "a.mkv", [0.1, 0.3], 22), filmed(tmp_path / "b.mkv", [0.5, 0.43], 22)]
    if from_latents:
        size = {"width": WIDTH, "height": HEIGHT, "num_frames": 22}
        pair = [pipe.generate(PROMPT, first_frame=ffprobe.frames(path)[0], **size, **QUICK) for path in pair]
    seen = seen_in(pipe.bridge(*pair, PROMPT, seconds=1.1, **QUICK), path := tmp_path / "bridge.mkv")
    monkeypatch.setattr(Bridge, "masks", lambda *_: Masks())
    control = seen_in(pipe.bridge(*pair, PROMPT, seconds=1.1, **QUICK), tmp_path / "control.mkv")
    bridged = seen.part(21, -21)  # with one frame of each clip
    joins = [21, len(seen.steps) - 22]
    cut = np.linalg.norm(seen.centres[-22] - seen.centres[21])
    bends = np.abs(np.diff(ffprobe.samples(path), 2)).max(0)
    near = np.concatenate([np.arange(-200, 200) + (join + 1) * 4000 // 3 for join in joins])
    print(f"Steps at the joins: {seen.steps[joins]}, largest {bridged.steps.max()}; at a cut {cut}")
    print(f"Without held rows: {control.steps[joins]}")
    print(f"Bend at the joins: {bends[near].max()}, elsewhere {np.delete(bends, near).max()}")
    assert bridged.is_smooth and min(cut, control.steps[joins].max()) > LARGEST_STEP
    assert bends[near].max() <= 2 * np.delete(bends, near).max()


def test_a_widened_clip_keeps_every_source_pixel_and_completes_the_ball(pipe, tmp_path, monkeypatch):
    """The ball leaves the middle of the picture, which is all that the source shows."""
    source, whole = (
        filmed(tmp_path / name, [0.62, 0.5], 39, part)
        for name, part in (("middle.mkv", slice(32, 96)), ("whole.mkv", slice(None)))
    )
    keywords = {"widen": "4:3", "num_frames": 39} | QUICK
    seen = seen_in(pipe.edit(source, PROMPT, **keywords), path := tmp_path / "wide.mkv")
    monkeypatch.setattr(edit_module, "_window_masks", lambda edit, number: Masks())
    control = seen_in(pipe.edit(source, PROMPT, **keywords), tmp_path / "control.mkv")
    frames, truth = ffprobe.frames(path), sight(ffprobe.frames(whole), ffprobe.samples(whole))
    misses = [np.linalg.norm(each.centres - truth.centres, axis=1).max() for each in (seen, control)]
    steps = np.median(np.abs(np.diff(frames.astype(int), axis=2)), (0, 1, 3))
    print(f"The ball's largest miss: {misses[0]}; without held rows: {misses[1]}")
    print(f"Median steps at the seams: {steps[[31, 95]]}; beside them: {steps[[32, 94]]}")
    assert np.array_equal(frames[:, :, 32:96], ffprobe.frames(source))
    assert np.array_equal(ffprobe.samples(path), ffprobe.samples(source))
    assert seen.is_smooth and misses[0] <= LARGEST_STEP < misses[1]
    assert (steps[[31, 95]] <= steps[[32, 94]] + 1).all()
