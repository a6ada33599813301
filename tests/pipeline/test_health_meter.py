import json
import math
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from comfyui_h3.h3.diffusion.geometry import samples_in
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.pipeline.deliver.health import meter as meter_module
from comfyui_h3.h3.pipeline.deliver.health.meter import HealthMeter
from comfyui_h3.harness.films import noise, random_film, random_latents
from support.scenes import KINDS, levels, scene, tone, with_cell_offsets, with_tile_offsets


def measure(clip=(), sound=None, film=None):
    meter = HealthMeter(film)
    for frame in clip:
        meter.add_frame(levels(frame))
    if sound is not None:
        meter.add_sound(sound)
    report = meter.report()
    json.dumps(report.to_json(), allow_nan=False)
    assert [f"Warning: {warning}" for warning in report.warnings] == report.lines()[1 + len(report.segments) :]
    return report


def only_warning(report):
    (warning,) = report.warnings
    assert "ikely cause" in warning
    return warning


def flat(level, frames, height=32, width=64):
    return np.full((frames, height, width, 3), float(level))


def smooth_latents(seed=0):
    latents = random_latents(256, 128, seed=seed)
    return latents._replace(video=F.interpolate(noise(1, 24, 7, 2, 4, seed=seed), (7, 8, 16), mode="trilinear"))


@pytest.mark.parametrize("pan", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_clean_clips_trip_nothing(kind, pan):
    report = measure(scene(kind, pan=pan), tone(8000), Film((Segment(smooth_latents()),)))
    assert report.warnings == []
    assert "no fault found" in report.lines()[0]


@pytest.mark.parametrize("kind", ["landscape", "shapes", "night", "sky"])
def test_each_fault_trips_its_own_measure(kind):
    clean = scene(kind)
    assert "16 px grid" in only_warning(measure(with_cell_offsets(clean)))
    assert "tiles" in only_warning(measure(with_tile_offsets(clean)))


@pytest.mark.parametrize(
    ("kind", "width", "height", "seed"),
    [("letterbox", 256, 160, 1), ("shapes", 448, 256, 3), ("letterbox", 512, 288, 1)],
)
def test_real_edges_that_raise_a_ratio_are_no_fault(kind, width, height, seed):
    report = measure(scene(kind, width, height, seed=seed, pan=0))
    assert report.seam_ratio > 1.25 if report.tile_ratio is None else report.tile_ratio > 1.2
    assert report.warnings == []


@pytest.mark.parametrize(
    ("kind", "width", "height"), [("shapes", 32, 32), ("letterbox", 128, 96), ("shapes", 288, 160)]
)
def test_a_clean_thumbnail_gets_no_warning(monkeypatch, kind, width, height):
    clips = [scene(kind, width, height, seed=seed, pan=0) for seed in range(12)]
    assert not any(measure(clip).warnings for clip in clips)
    monkeypatch.setattr(meter_module, "MIN_GRID_LINES", 0)
    monkeypatch.setattr(meter_module, "MIN_TILE_EDGES", 0)
    assert any(measure(clip).warnings for clip in clips)


def test_a_grid_is_found_from_the_least_size_on_and_a_smaller_clip_says_so():
    assert "16 px grid" in only_warning(measure(with_cell_offsets(scene(width=256, height=160))))
    small = measure(with_cell_offsets(scene(width=224, height=160), sd=5))
    assert (small.warnings, small.seam_ratio > 1.25) == ([], True)
    assert "too small to check for a grid" in small.lines()[0]


def test_lines_beside_the_real_tile_starts_are_no_tile_fault():
    assert measure(with_tile_offsets(scene(), misplaced=3)).warnings == []


def test_the_ratios_follow_their_definitions():
    clip = levels(with_tile_offsets(with_cell_offsets(scene(width=448, height=288))))
    luma = np.stack([np.asarray(Image.fromarray(frame).convert("L"), float) for frame in clip])
    across = {x: np.abs(luma[:, :, x] - luma[:, :, x - 1]).mean() for x in range(1, 448)}
    down = {y: np.abs(luma[:, y] - luma[:, y - 1]).mean() for y in range(1, 288)}
    lines = [*across.items(), *down.items()]
    seam = np.mean([s for at, s in lines if at % 16 == 0]) / np.mean([s for at, s in lines if at % 16])
    edges = across[192] / np.mean([across[x] for x in (160, 176, 208, 224)])
    edges = edges, down[32] / np.mean([down[y] for y in (16, 48, 64)])
    report = measure(clip)
    assert (report.seam_ratio, report.tile_ratio) == pytest.approx((seam, np.median(edges)), rel=0.005)
    assert min(seam, *edges) > 1.25


def test_a_still_may_have_a_little_more_grid():
    frame = with_cell_offsets(scene(frames=1), sd=1.45)
    clip = measure(frame.repeat(6, axis=0))
    assert 1.25 < clip.seam_ratio < 1.4
    assert "grid" in only_warning(clip)
    assert measure(frame.repeat(5, axis=0)).warnings == []


def test_the_cosine_tells_noise_from_a_picture():
    noisy = measure(film=random_film(256, 128))
    assert abs(noisy.cell_cosine) < 0.02
    assert "looks like noise" in only_warning(noisy)
    stripes = random_latents(64, 64)
    stripes.video[:] = torch.tensor([3.0, -2.0, 1.0, -5.0])  # alike downwards, opposite across
    stripes.video[..., 3] *= -1
    assert measure(film=Film((Segment(stripes),))).cell_cosine == pytest.approx((1 - 1 / 3) / 2)


def test_a_bad_latent_is_named_by_its_segment():
    broken = smooth_latents()
    broken.video[0, 0, 0, 0, 0] = math.nan
    film = Film(tuple(map(Segment, (smooth_latents(), random_latents(256, 128), broken))))
    noisy, not_finite = measure(film=film).warnings
    assert "segment 2 looks like noise" in noisy
    assert "segment 3 holds NaN" in not_finite


@pytest.mark.parametrize(("black", "lit", "warns"), [(5, 0, True), (17, 30, True), (3, 19, False)])
def test_black_frames_warn_unless_they_could_be_a_fade(black, lit, warns):
    report = measure([*flat(2, black), *flat(90, lit)])
    assert report.black_frames == black
    assert [f"{black} of {black + lit} frames are black" in w for w in report.warnings] == [True] * warns


@pytest.mark.parametrize(("amplitude", "fault"), [(0, "silent"), (1e-4, "silent"), (3, "clips")])
def test_bad_sound_warns_and_blames_the_right_source(amplitude, fault):
    sound = tone(8000, amplitude)
    assert fault in only_warning(measure(sound=sound))
    assert "soundtrack" not in only_warning(measure(sound=sound))
    own = Film((Segment(smooth_latents()),), Soundtrack(sound))
    assert "soundtrack" in only_warning(measure(sound=sound, film=own))


@pytest.mark.parametrize("amplitude", [0.005, 0.95])
def test_quiet_and_loud_sound_pass(amplitude):
    assert measure(sound=tone(8000, amplitude)).warnings == []


@pytest.mark.parametrize("piece", [1000, 10**6])
def test_levels_are_given_for_each_segment(piece):
    meter = HealthMeter(Film((Segment(smooth_latents()), Segment(smooth_latents(1), overlap=5))))
    second = flat(100, 17)
    second[:, :, 30:62] = 180
    for frame in [*flat(60, 22), *second]:
        meter.add_frame(levels(frame))
    sound = tone(samples_in(39), 0.5)
    sound[:, : samples_in(22)] /= 100
    for start in range(0, sound.shape[1], piece):
        meter.add_sound(sound[:, start : start + piece])
    report = meter.report()
    found = [list(segment.values()) for segment in report.to_json()["segments"]]
    assert found == [pytest.approx(row, abs=0.01) for row in ([22, 60, 0, -49.03], [17, 140, 40, -9.03])]
    assert report.lines()[2] == "Clip 2: brightness 140.0, contrast 40.0, loudness -9.0 dB."


@pytest.mark.parametrize(
    ("height", "width", "seam", "tile"),
    [(1, 1, None, None), (16, 16, None, None), (17, 1, 1, None), (32, 32, 1, None), (32, 272, 1, 1)],
)
def test_tiny_flat_clips_are_measured_as_far_as_they_can_be(height, width, seam, tile):
    report = measure(flat(128, 5, height, width), np.zeros((2, 0), np.float32))
    assert (report.seam_ratio, report.tile_ratio, report.clipped_share) == (seam, tile, None)
    assert report.warnings == []


def test_nothing_at_all_and_broken_sound_still_give_a_report():
    assert measure().lines() == ["Health: no fault found."]
    sound = tone(8000)
    sound[0, :2] = math.nan, math.inf
    assert measure(flat(90, 5), sound).segments[0].loudness == pytest.approx(-15, abs=0.1)


def test_watched_frames_pass_unchanged_and_are_not_kept():
    meter, originals, seen = HealthMeter(), levels(scene(width=64, height=32)), []
    for original in originals:
        meter.add_frame(frame := original.copy())
        assert np.array_equal(frame, original)
        seen.append(weakref.ref(frame))
    del frame
    assert not any(frame() is not None for frame in seen)
    assert meter.report().frames == 6
