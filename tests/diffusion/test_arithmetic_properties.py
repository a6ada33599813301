"""The grid, canvas, packing and resampling arithmetic, on seeded random cases."""

import math
from fractions import Fraction
from itertools import accumulate, pairwise
from types import SimpleNamespace

import numpy as np
import torch
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3.before_encoder import MiniMaxH3Ref2VASetupStep
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import align_num_frames, resolve_canvas_size
from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from comfyui_h3.h3.diffusion.geometry import (
    Canvas,
    ClipShape,
    frames_for_seconds,
    frames_in,
    grid_ceil,
    grid_floor,
)
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import pack
from comfyui_h3.h3.media.pictures import Fit, Picture, fit_to_canvas
from comfyui_h3.h3.media.sound import read_sound, track_from_array
from comfyui_h3.h3.media.video import Frame, resample, video_from_pictures
from comfyui_h3.h3.pipeline.encode.media import encode_conditions
from comfyui_h3.h3.request.media import Guide, Reference, ReferenceSize, picture_canvas, video_canvas
from comfyui_h3.h3.request.shot import Shot


def seeded(examples):
    return settings(derandomize=True, database=None, deadline=None, max_examples=examples)


def sizes(least, most):
    """Width and height, from 1:4 to 4:1."""
    return st.integers(least, most).flatmap(
        lambda width: st.tuples(st.just(width), st.integers(-(-width // 4), min(4 * width, most)))
    )


def canvases(most):
    return sizes(1, most // 32).map(lambda size: Canvas(32 * size[0], 32 * size[1]))


def white(width, height):
    return Picture("It", Image.new("RGB", (width, height), "white"))


@seeded(200)
@given(st.integers(5, 1450))
def test_the_grid(frames):
    below, above = grid_floor(frames), grid_ceil(frames)
    assert below % 17 == 5 and below <= frames <= above and above - below in (0, 17)
    assert above == align_num_frames(frames, 17, 5)
    assert frames_for_seconds(frames / 24) == above
    assert frames_for_seconds(float(f"{below / 24:.2f}")) == below
    shape = ClipShape(Canvas(64, 32), below)
    assert frames_in(shape.video_latent[2]) == below
    assert abs(shape.audio_latent[3] / 40 - below / 24) <= 1 / 80


@seeded(300)
@given(sizes(16, 8000))
@example((1920, 1080))
@example((1700, 1600))
@example((1000, 4000))
def test_a_video_gets_the_canvas_that_diffusers_gives_it(size):
    canvas = video_canvas(*size, ReferenceSize.OFFICIAL, Canvas(64, 32))
    assert (canvas.height, canvas.width) == resolve_canvas_size(*size, 32, 768, 768 * 1344)


@seeded(200)
@given(sizes(16, 8000), canvases(8192))
def test_reference_sizes_are_ordered_and_keep_the_shape(size, clip):
    for rule in picture_canvas, video_canvas:
        match, most, official = (rule(*size, choice, clip) for choice in ReferenceSize)
        assert match.width * match.height <= most.width * most.height <= official.width * official.height
        assert (match.width - 32) * (match.height - 32) <= clip.width * clip.height
        for canvas in match, most, official:
            assert (canvas.width - 32) / (canvas.height + 32) <= size[0] / size[1]
            assert (canvas.height - 32) / (canvas.width + 32) <= size[1] / size[0]
    assert picture_canvas(*size, ReferenceSize.MAX, clip).width <= max(size[0] + 16, 32)


@seeded(60)
@given(sizes(4, 300), canvases(256), st.sampled_from([Fit.STRETCH, Fit.CROP, Fit.PAD]))
def test_every_fit_fills_the_canvas_and_only_pad_leaves_bars(size, canvas, fit):
    fitted = fit_to_canvas(white(*size), canvas, fit)
    assert fitted.image.size == (canvas.width, canvas.height)
    assert bool(fitted.notes) == (size != fitted.image.size)
    left, top, right, bottom = fitted.image.getbbox()
    if fit is Fit.PAD:
        scale = min(canvas.width / size[0], canvas.height / size[1])
        assert abs(right - left - size[0] * scale) <= 0.51 and abs(bottom - top - size[1] * scale) <= 0.51
        assert abs(left + right - canvas.width) <= 1 and abs(top + bottom - canvas.height) <= 1
    else:
        assert np.asarray(fitted.image).min() == 255


@seeded(150)
@given(st.integers(6, 200), st.integers(1, 240), st.sampled_from([1, Fraction(1000, 1001)]))
def test_a_constant_rate_keeps_the_frames_that_diffusers_keeps(count, nominal, slowing):
    rate = Fraction(nominal * slowing)
    numbered = np.broadcast_to(np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 1, 1, 3))
    # Where a frame falls exactly between two slots, diffusers' floats land on either side: keep to ours.
    nudged = float(rate) * (1 - 1e-12)
    expected = MiniMaxH3Ref2VASetupStep._normalize_video_condition(numbered, nudged, 10**6, 1, 1, 1, 24.0)
    frames = video_from_pictures(lambda index: index, count, rate, "It").frames(Fraction(0), print)
    assert [frame.load() for frame in resample(frames, Fraction(0))] == expected[:, 0, 0, 0].tolist()


@seeded(150)
@given(st.lists(st.integers(1, 400), min_size=2, max_size=60), st.integers(0, 99))
def test_at_any_rate_each_slot_shows_the_frame_of_its_moment(milliseconds, percent):
    times = [Fraction(time, 1000) for time in accumulate(milliseconds, initial=0)]
    start = times[-1] * percent / 100
    slots = list(resample([Frame(begin, end, None) for begin, end in pairwise(times)], start))
    assert len(slots) == 1 or abs(len(slots) - 24 * (times[-1] - start)) <= Fraction(1, 2)
    for slot, frame in enumerate(slots):
        moment = start + Fraction(slot, 24)
        assert frame.start < moment + Fraction(1, 48) and frame.end > moment


@seeded(40)
@given(st.integers(8_000, 192_000), st.integers(0, 1000), st.integers(100, 900))
def test_a_click_keeps_its_sample_at_any_rate_and_start(rate, start_ms, click_ms):
    samples = np.zeros((1, 2 * rate), np.float32)
    click = round((start_ms + click_ms) / 1000 * rate)
    samples[0, click] = 1
    sound = read_sound(track_from_array(samples, rate, "It").trimmed(start_ms / 1000), 10**6)
    assert abs(sound.samples[1].argmax() - (click / rate - start_ms / 1000) * 32_000) <= 1
    assert abs(len(sound) - (2000 - start_ms) * 32) <= 1


def _video(count, size, sound):
    return video_from_pictures(lambda _: white(*size), count, Fraction(24), "It", sound)


PICTURES = sizes(20, 100).map(lambda size: white(*size))
SOUNDS = st.integers(800, 90_000).map(lambda count: track_from_array(np.zeros((2, count)), 32_000, "It"))
MEDIA = PICTURES | SOUNDS | st.builds(_video, st.integers(1, 60), sizes(20, 100), st.none() | SOUNDS)


@seeded(60)
@given(
    canvases(96),
    st.sampled_from([5, 22, 56]),
    st.lists(MEDIA, max_size=3),
    st.lists(st.tuples(MEDIA, st.integers(-5, 4)), max_size=2),
    st.integers(1, 30),
)
def test_packing_gives_every_planned_row_one_place(canvas, frames, references, guides, tokens):
    shot = Shot(ClipShape(canvas, frames)).with_references(*map(Reference, references))
    shot = shot.with_guides(*(Guide(*guide) for guide in guides))

    def encode_frames(pixels):
        latents = 1 if len(pixels) == 1 else {5: 2, 22: 7, 39: 12, 56: 17}[len(pixels)]
        return torch.zeros(1, 24, latents, pixels.shape[1] // 16, pixels.shape[2] // 16)

    conditions = encode_conditions(
        shot, encode_frames, lambda sound: torch.zeros(1, 32, 2, len(sound.T) // 800)
    )
    packed = pack(torch.ones(tokens), conditions, Latents.empty(shot.shape))
    total = tokens + sum(item.rows for item in shot.media) + shot.shape.rows
    spans = sorted((span.rows.start, span.rows.stop) for span in packed.video + packed.audio)
    assert [start for start, _ in spans] + [total] == [tokens] + [stop for _, stop in spans]
    assert len(packed.positions) == len(packed.roles) == total

    times = packed.positions[:, 0]
    clip_start = float(times[packed.video[-1].start])
    anchored_end = tokens + sum(item.rows for item in shot.conformed_guides)
    guided, referred = times[tokens:anchored_end], times[anchored_end : total - shot.shape.rows]
    assert ((tokens <= referred) & (referred < clip_start)).all()
    assert ((clip_start <= guided) & (guided < clip_start + math.ceil(frames * 5 / 3))).all()


@seeded(200)
@given(sizes(8, 300))
def test_a_picture_gets_the_size_that_diffusers_gives_it(size):
    asked = {}
    pipeline = SimpleNamespace(
        **{"canvas_multiple": 32, "vae_frames_per_chunk": 17, "vae_latents_per_chunk": 5, "fps": 24},
        **{"min_duration": 5, "max_duration": 15},
        image_processor=SimpleNamespace(resize=lambda image, **sides: asked.update(sides)),
    )
    step, state = MiniMaxH3Ref2VASetupStep(), PipelineState()
    pipeline.config = SimpleNamespace(**{spec.name: spec.default for spec in step.expected_configs})
    state.set("references", [MiniMaxH3ImageReference(image=white(*size).image)])
    state.set("num_frames", 124)
    step(pipeline, state)
    assert picture_canvas(*size, ReferenceSize.OFFICIAL, Canvas(64, 32)) == Canvas(**asked)
