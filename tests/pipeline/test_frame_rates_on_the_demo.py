"""That an edit moves evenly at any frame rate: on the demo model, judged from the written files."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.media import footage
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, DIRECTIONS
from comfyui_h3.harness.demo_judge import sight
from comfyui_h3.harness.media_files import write_video
from support import ffprobe

pytestmark = pytest.mark.slow

SECONDS, START, END = 3.5, 1, 2.1


@pytest.fixture(scope="module")
def pipe():
    return H3Pipeline.from_pretrained(DEMO_MODEL, resume=False)


def retaken(pipe, folder, rate):
    """A red ball that moves at one speed in any rate's seconds, with its middle made again."""
    times = torch.arange(round(SECONDS * rate)) / float(rate)
    way = torch.tensor([0.1, 0.4]) + 24 * demo_clips.SPEED * times[:, None] * torch.tensor(DIRECTIONS["right"])
    pictures = (demo_clips.draw(COLOURS["red"], "ball", way) * 255).round().byte().numpy()
    sound = demo_clips.play(demo_clips.straight_path(way[0], "right", round(24 * SECONDS))).numpy()
    source = write_video(folder / f"{float(rate)}.mp4", pictures, rate, sound=sound)
    keywords = {"start": START, "end": END, "num_frames": 73, "allow_untrained_length": True}
    return pipe.edit(
        source, "A red ball moves right.", steps=8, seed=1, callback=lambda event: None, **keywords
    )


def motion(clip, path):
    """How many of the edit's frames repeat the one before, the object's mean step, and its relative deviation."""
    clip.save(path)
    frames = ffprobe.frames(path)[round(START * clip.fps) : round(END * clip.fps)]
    steps = np.diff(sight(frames, np.zeros((2, 32_000 * len(frames)))).centres[:, 0])
    return (
        int((np.abs(np.diff(frames.astype(int), axis=0)).max((1, 2, 3)) == 0).sum()),
        steps.mean(),
        steps.std() / steps.mean(),
    )


@pytest.fixture(scope="module")
def usual(pipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    return motion(retaken(pipe, folder, 24), folder / "out.mkv")


@pytest.mark.parametrize("rate", [25, 30, Fraction(60_000, 1001)], ids=["25", "30", "59.94"])
def test_no_frame_repeats_and_the_step_is_as_even_as_at_24_fps(pipe, usual, tmp_path, monkeypatch, rate):
    clip = retaken(pipe, tmp_path, rate)
    repeats, step, deviation = motion(clip, path := tmp_path / "out.mkv")
    print(f"{float(rate):.5g} fps: {repeats} repeats, a step of {step:.3f} ± {deviation:.0%}; at 24: {usual}")
    assert repeats == 0 and deviation <= 2 * usual[2]
    assert step * rate == pytest.approx(usual[1] * 24, rel=0.25)
    assert abs(len(ffprobe.packets(path)) / rate - ffprobe.samples(path).shape[1] / 32_000) < 1 / rate
    if rate > 32:
        monkeypatch.setattr(footage, "between", lambda before, after, share: before)
        repeats, _, unevenness = motion(clip, tmp_path / "control.mkv")
        print(f"Without interpolation: {repeats} repeats, ± {unevenness:.0%}")
        assert repeats > 30 and unevenness > deviation
