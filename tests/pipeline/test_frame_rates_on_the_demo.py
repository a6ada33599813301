"""That an edit moves evenly at any frame rate: on the demo model, judged from the written files.

The demo places its ball once for each latent, so its own decoder moves it at every fourth frame. That would
hide any stutter of ours, so the steps are measured with a decoder that fills the frames between.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
import torch
from einops import rearrange

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.media import footage
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, DIRECTIONS, WIDTH
from comfyui_h3.harness.media_files import write_video
from comfyui_h3.tools.demo_model.latent_space import VIDEO_STATISTICS, sampled_frames
from support import ffprobe
from support.stand_in_vaes import delivered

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


def redrawn(latent):
    """A decoder that draws the ball where a window's latents have it, and moves it evenly between them."""
    samples = rearrange(
        VIDEO_STATISTICS.restore(latent), "1 (y x f c) t h w -> c t (f h y) (w x)", y=2, x=2, f=2
    )
    red = (samples[0] - 0.1).clamp(min=0).sum(1)
    places = (red * torch.arange(4, WIDTH, 8)).sum(1) / red.sum(1)
    across = np.interp(range(22), sampled_frames(len(places)).float().mean(1), places)
    way = torch.full((22, 2), 0.4)
    way[:, 0] = (torch.from_numpy(across) - demo_clips.RADIUS) / (WIDTH - 2 * demo_clips.RADIUS)
    return demo_clips.draw(COLOURS["red"], "ball", way)


class Motion(NamedTuple):
    repeats: int  # frames in which the ball moves less than a tenth of its mean step
    step: float
    deviation: float  # of the step, as a share of it


def motion(film, path):
    delivered(film, path, redrawn)
    rate = film.footage.video.rate
    frames = ffprobe.frames(path)[round(START * rate) : round(END * rate)].astype(float)
    red = (frames[..., 0] - frames[..., 2]).clip(min=0).sum(1)
    steps = np.diff((red * np.arange(WIDTH)).sum(1) / red.sum(1))
    return Motion(int((abs(steps) < steps.mean() / 10).sum()), steps.mean(), steps.std() / steps.mean())


@pytest.fixture(scope="module")
def usual(pipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    return motion(retaken(pipe, folder, 24)._film, folder / "out.mkv")


@pytest.mark.parametrize("rate", [25, 30, Fraction(60_000, 1001)], ids=["25", "30", "59.94"])
def test_no_frame_repeats_and_the_step_is_as_even_as_at_24_fps(pipe, usual, tmp_path, monkeypatch, rate):
    clip = retaken(pipe, tmp_path, rate)
    clip.save(path := tmp_path / "out.mkv")
    assert np.diff(ffprobe.frames(path)[round(START * rate) : round(END * rate)], axis=0).any((1, 2, 3)).all()
    assert abs(len(ffprobe.packets(path)) / rate - ffprobe.samples(path).shape[1] / 32_000) < 1 / rate

    film, at = clip._film, footage._Playhead.at
    found = motion(film, tmp_path / "redrawn.mkv")
    slot = film.pace / 24
    monkeypatch.setattr(footage._Playhead, "at", lambda made, place: at(made, round(place // slot * slot)))
    control = motion(film, tmp_path / "control.mkv")
    print(f"{float(rate):.5g} fps: {found}; at 24: {usual}; with only 24 frames a second: {control}")
    assert found.repeats == 0 < control.repeats
    assert found.deviation <= 2 * usual.deviation
    assert found.step * rate == pytest.approx(usual.step * 24, rel=0.25)
    if rate > 25:  # one repeat in 25 frames is too few to double the deviation
        assert control.deviation > 2 * usual.deviation
