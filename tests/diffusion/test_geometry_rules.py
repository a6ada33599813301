"""The frame grid, the canvas, the schedules and the draw order, against diffusers and published values."""

import re
from itertools import product

import pytest
import torch
from diffusers import MiniMaxH3Scheduler
from diffusers.modular_pipelines.minimax_h3 import modular_pipeline as theirs

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import (
    MAX_FRAMES,
    Canvas,
    ClipShape,
    check_frames,
    choose_canvas,
    frames_for_seconds,
    frames_in,
    grid_ceil,
    parse_ratio,
)
from comfyui_h3.h3.diffusion.latents import Condition
from comfyui_h3.h3.diffusion.sampling import draw_noise
from comfyui_h3.h3.diffusion.schedule import Shifts, sigma_schedule
from comfyui_h3.harness.films import noise
from support.compare import assert_matches

GRID = range(5, MAX_FRAMES + 1, 17)


def is_accepted(frames, **options):
    try:
        check_frames(frames, **options)
    except H3Error:
        return False
    return True


@pytest.mark.parametrize("allowed", [False, True])
def test_every_length_that_a_refusal_suggests_will_run(allowed):
    for frames in set(range(5, MAX_FRAMES)) - set(GRID):
        with pytest.raises(H3Error) as refusal:
            check_frames(frames, allowed)
        suggested = [int(count) for count in re.findall(r"(\d+) \(", str(refusal.value))]
        assert suggested and all(is_accepted(count, allow_untrained_length=allowed) for count in suggested)


def test_the_usual_clip():
    shape = ClipShape(Canvas(1344, 768), 124)
    assert (shape.video_latent, shape.audio_latent) == ((1, 24, 37, 48, 84), (1, 32, 2, 207))
    assert shape.rows == 37_296 + 414


def test_latent_lengths():
    for frames in GRID:
        shape = ClipShape(Canvas(64, 32), frames)
        assert shape.video_latent[2] == theirs.video_latent_num_frames(frames, 17, 5)
        assert shape.audio_latent[3] == theirs.audio_latent_num_frames(frames)
        assert frames_in(shape.video_latent[2]) == frames


def test_which_lengths_are_accepted():
    tried = range(-20, MAX_FRAMES + 40)
    assert [frames for frames in tried if is_accepted(frames)] == [5, *range(107, 363, 17)]
    assert [frames for frames in tried if is_accepted(frames, allow_untrained_length=True)] == list(GRID)


def test_seconds_round_up_to_the_grid():
    assert all(grid_ceil(frames) == theirs.align_num_frames(frames, 17, 5) for frames in range(1, 400))
    assert [frames_for_seconds(seconds) for seconds in (0.001, 4, 5, 5.2, 15)] == [5, 107, 124, 141, 362]


def test_a_duration_copied_from_a_message_gives_the_same_clip():
    for frames in GRID:
        assert frames_for_seconds(float(f"{frames / 24:.2f}")) == frames


@pytest.mark.parametrize(
    ("ratio", "size"),
    [("16:9", (1344, 768)), ("9:16", (768, 1344)), ("21:9", (1536, 672)), ("1:1", (768, 768))],
)
def test_published_canvases(ratio, size):
    assert Canvas.for_ratio(parse_ratio(ratio)) == Canvas(*size)


def test_every_ratio_gets_diffusers_canvas():
    # Some, such as 21:16, fall exactly between two sizes.
    for width, height in product(range(1, 200), repeat=2):
        if 1 / 4 <= width / height <= 4:
            canvas = Canvas.for_ratio(width / height)
            expected = theirs.resolve_canvas_size(width, height, 32, 768, 768 * 1344)
            assert (canvas.height, canvas.width) == expected, f"{width}:{height}"


def test_a_missing_side_follows_the_ratio():
    assert choose_canvas(640, 0, 16 / 9) == Canvas(640, 352)
    assert choose_canvas(0, 480, 16 / 9) == Canvas(864, 480)
    assert choose_canvas(0, 0, 16 / 9, megapixels=0.4) == Canvas(832, 480)


@pytest.mark.parametrize("steps", [1, 2, 4, 20, 50])
def test_schedules(steps):
    for levels, shift in zip(zip(*sigma_schedule(steps, Shifts()), strict=True), (12, 3), strict=True):
        scheduler = MiniMaxH3Scheduler(shift=shift)
        scheduler.set_timesteps(steps + 1)
        assert levels == pytest.approx(scheduler.sigmas.tolist(), abs=1e-6)
        assert (levels[0], levels[-1]) == (1, 0)


def test_the_published_four_step_schedule():
    video, audio = zip(*sigma_schedule(4, Shifts()), strict=True)
    assert video == pytest.approx([1, 0.9730, 0.9231, 0.8, 0], abs=5e-5)
    assert audio == pytest.approx([1, 0.9, 0.75, 0.5, 0])


def test_draws_go_to_the_conditions_then_the_video_then_the_audio():
    shape = ClipShape(Canvas(96, 64), 22)
    keyframes = [Condition(noise(1, 24, 1, 4, 6, seed=frame), frame=frame) for frame in (0, 21)]
    generator = torch.Generator().manual_seed(5)
    first, last, video, audio = (
        torch.randn(size, generator=generator) for size in [(1, 24, 1, 4, 6)] * 2 + [(1, 24, 7, 4, 6), (74, 32)]
    )
    traced = [
        0.999 * keyframe.video + 0.001 * draw for keyframe, draw in zip(keyframes, (first, last), strict=True)
    ]
    expected = [*traced, video, audio.view(2, 37, 32).permute(2, 0, 1)[None]]

    def drawn(seed):
        conditions, latents = draw_noise(seed, shape, keyframes)
        return [*(condition.video for condition in conditions), *latents]

    assert_matches(drawn(5), expected, 1e-6, drawn(6))
