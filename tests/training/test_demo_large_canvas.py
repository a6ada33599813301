"""The demo model's large canvas: that a draft is finished there, and that low resolution first reaches it."""

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, DEMO_UPSCALER, LOW_RES_STEPS, DemoScene
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness import demo_large
from comfyui_h3.harness.demo_checks import Following
from comfyui_h3.harness.demo_judge import LARGEST_STEP, sight, watch
from comfyui_h3.tools.demo_model import upscaler
from comfyui_h3.tools.demo_model.latent_space import video_latent
from support.command import h3
from support.networks import CPU

PATH = demo_clips.straight_path(torch.tensor([0.3, 0.9]), "up", 22)


@pytest.fixture(scope="module")
def pipe():
    return H3Pipeline.from_pretrained(DEMO_MODEL, resume=False)


@pytest.mark.parametrize("shape", ["ball", "box"])
def test_the_judge_reads_either_canvas_and_tells_a_blur_and_blocks(shape):
    def drawn(scale):
        return (255 * demo_clips.draw(COLOURS["blue"], shape, PATH[:5], scale)).round().byte().numpy()

    def enlarged(frames):
        return np.stack([Image.fromarray(each).resize((256, 192), Image.Resampling.LANCZOS) for each in frames])

    broken = drawn(2)
    broken[:, 144:160] = broken[:, :16]
    small, large, blurred, blocks = (
        sight(frames, demo_clips.play(PATH).numpy())
        for frames in (drawn(1), drawn(2), enlarged(drawn(1)), broken)
    )
    for each in small, large:
        assert (each.colour(), each.shape) == ("blue", shape)
        assert np.allclose(each.centres, demo_clips.centres(PATH[:5]), atol=0.5)
        assert np.allclose(each.edges, 3, atol=0.5)
    assert blurred.edges.min() > 5 and large.flaws.max() < 0.03 < 0.1 < blocks.flaws.min()


@torch.no_grad()
def test_the_folder_has_an_upscaler_that_beats_interpolation():
    part = CheckpointFolder(DEMO_MODEL).upscaler()
    assert (part.weights.path, part.config) == (DEMO_UPSCALER, upscaler.CONFIG)
    small, large = (video_latent(COLOURS["green"], "ball", PATH, scale) for scale in (1, 2))
    learned = part.load(CPU, torch.float32)(small, large.shape[3:])
    plain = F.interpolate(small, large.shape[2:], mode="trilinear")
    assert F.mse_loss(learned, large) < F.mse_loss(plain, large) / 5


@pytest.mark.slow
@pytest.mark.parametrize(("count", "way"), [(4, {}), (1, {"upscaler": "none"})], ids=["upscaler", "pixels"])
def test_a_finish_keeps_its_draft_and_is_sharper(pipe, count, way):
    """The first of the benchmark's clips."""
    for case in demo_large.cases(count):
        (clip,) = demo_large.finishes(pipe, *case, [way])
        assert clip.keeps_looks and clip.keeps_path and clip.is_sharper


@pytest.mark.slow
def test_a_finish_without_the_lift_loses_its_draft(pipe, tmp_path):
    (clip,) = demo_large.finishes(
        pipe, *next(demo_large.cases(1)), [{"upscaler": demo_large.empty_upscaler(tmp_path)}]
    )
    assert not clip.keeps_path


@pytest.mark.slow
def test_low_resolution_first_is_right_as_often_as_a_full_render_and_needs_its_lift(pipe, tmp_path):
    def right(**keywords):
        seen = [demo_large.seen(demo_large.large(pipe, *case, **keywords)) for case in cases]
        return len(cases) * Following.of(seen, [scene for _, scene in cases]).both

    cases = list(demo_large.cases(4))
    full, low_first = right(), right(low_res_steps=LOW_RES_STEPS)
    assert full >= 3 and low_first >= max(3, full - 1)
    assert right(low_res_steps=LOW_RES_STEPS, upscaler=demo_large.empty_upscaler(tmp_path)) <= 1


@pytest.mark.slow
def test_low_resolution_first_follows_a_first_frame_a_soundtrack_and_an_earlier_clip(pipe):
    assert max(demo_large.conditioned(pipe, *next(demo_large.cases(1)))) <= LARGEST_STEP


@pytest.mark.slow
@pytest.mark.parametrize("way", ["finish", "low-res-first", "full"])
def test_the_demo_command_shows_each_way_to_the_large_canvas(tmp_path, way):
    result = h3("demo", "--large", way, "-o", tmp_path / "a.mp4")
    seen = watch(tmp_path / "a.mp4")
    assert result["prompt"] == DemoScene(seen.colour(), seen.shape, seen.direction).prompt()
    with av.open(tmp_path / "a.mp4") as file:
        assert next(file.decode(video=0)).to_image().size == (256, 192)
    assert (DEMO_UPSCALER.name in str(result)) == (way != "full")
