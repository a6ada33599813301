"""Footage at any rate keeps its motion and its timing, through a model that repeats what it saw."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from comfyui_h3.h3.base.reporting import no_notes, no_progress
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape, samples_in
from comfyui_h3.h3.media.files import read_media, to_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.footage_writer import write_footage
from comfyui_h3.h3.media.pictures import Fit
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.h3.pipeline.placements.edit_plan import Editing
from comfyui_h3.h3.pipeline.placements.extension import after_video
from comfyui_h3.h3.request.edit import video_source
from comfyui_h3.h3.request.media import Guide
from comfyui_h3.h3.request.request import Delivery
from comfyui_h3.h3.request.shot import Shot
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import LOSSLESS, counting, index_of, tone, write_video
from support import ffprobe

CANVAS = Canvas(128, 32)
NTSC = Fraction(60_000, 1001)
VARYING = [Fraction(tick, 60) for tick in range(48) if tick % 7 not in (3, 4)]


def spots(places):
    """Frames of a soft spot, at each of these distances from the left."""
    down, across = np.mgrid[:32, :128]
    levels = [30 + 200 * np.exp(-((across - x) ** 2 + (down - 16) ** 2) / 30) for x in map(float, places)]
    return np.rint(levels).astype(np.uint8)[..., None].repeat(3, 3)


def places_in(frames):
    weights = (frames[..., 1].astype(float) - 40).clip(0).sum(1)
    return weights @ np.arange(128) / weights.sum(1)


def written(path, footage, pictures, heard=None):
    """Writes a film of these pictures, whose sound decodes to `heard`, over the footage."""
    heard = np.zeros((2, samples_in(len(pictures))), np.float32) if heard is None else heard
    played = Playback(Film((Segment(random_latents(frames=len(pictures))),), footage=footage))
    sound = played.own_sound(lambda latent: torch.from_numpy(heard), no_notes).numpy()
    format = Delivery().format_over(path, footage)
    settings = {"crf": 18, "tags": {}, "progress": no_progress, "note": no_notes, "format": format}
    with path.open("wb") as file:
        write_footage(
            file, played.footage, lambda first: iter(pictures[first:]), len(pictures), sound, **settings
        )
    return path


def repeated(source, path, frames, **asked):
    """Writes an edit whose film is what the model saw and heard, with the blue taken out as a mark."""
    shot = Shot(ClipShape(CANVAS, frames)).placed(Editing(video_source(read_media(source, "It")), **asked))
    edit = shot.placement
    seen = [np.array(image) for image in edit.source.pictures(edit.first, edit.frames, CANVAS, edit.loops)]
    heard = edit.source.samples(Fraction(edit.first, 24), samples_in(edit.frames), edit.loops)
    return written(path, edit.footage, [pixels * np.uint8([1, 1, 0]) for pixels in seen], heard)


@pytest.mark.parametrize("rate", [12, 25, 30, NTSC, 120, None], ids=str)
def test_every_frame_of_an_edit_is_new_and_shows_its_own_moment(tmp_path, rate):
    times = VARYING if rate is None else [index / Fraction(rate) for index in range(round(rate * 0.8))]
    places = np.array([15 + 120 * float(time) for time in times])
    source = write_video(tmp_path / "in.mkv", spots(places), rate or 60, times=times, **LOSSLESS)
    frames = ffprobe.frames(repeated(source, tmp_path / "out.mkv", 39))
    assert len(frames) == len(times) and frames[..., 2].max() < 8
    errors = np.abs(places_in(frames) - places)
    print(f"{rate}: at most {errors[:-3].max():.2f} px off, with steps of {np.diff(places).min():.1f}")
    # The model sees a gap's last frame again, and the video's last stands still.
    assert (np.median(errors) if rate is None else errors[:-3].max()) < 0.4
    assert (np.diff(places_in(frames)) > 0).all()


def test_a_loop_of_an_odd_number_of_fast_frames_is_even_across_its_join(tmp_path):
    places = 14 + 0.6 * ((np.arange(151) + 75) % 151)
    source = write_video(tmp_path / "in.mkv", spots(places), NTSC, **LOSSLESS)
    frames = ffprobe.frames(repeated(source, tmp_path / "out.mkv", 73, loop=True, start_time=2.3, end_time=0.2))
    join = np.roll(frames, 10, axis=0)[:20]
    assert join[..., 2].max() < 8 and np.abs(np.diff(places_in(join)) - 0.6).max() < 0.3


@pytest.mark.parametrize(("rate", "count", "added"), [(12, 12, 8), (25, 23, 17), (NTSC, 45, 33)], ids=str)
def test_an_extension_goes_on_at_the_videos_own_speed(tmp_path, rate, count, added):
    step = 90 / (count + added)
    source = write_video(tmp_path / "in.mkv", spots(15 + step * np.arange(count)), rate, **LOSSLESS)
    shot = Shot(ClipShape(CANVAS, 22)).placed(after_video(read_media(source, "It"), 5))
    (piece,) = shot.placement.pieces(CANVAS, Fit.STRETCH)
    seen = places_in(np.array([*piece.visual.read()]))
    speed = (seen[-2] - seen[-10]) / 8
    film = spots([*seen, *(seen[-2] + speed * np.arange(2, 19))])
    frames = ffprobe.frames(written(tmp_path / "out.mkv", shot.placement.footage(shot), film))
    assert len(frames) == count + added and np.abs(np.diff(places_in(frames)) - step).max() < 0.3 * step


@pytest.mark.parametrize("rate", [Fraction(24_000, 1001), 25, NTSC], ids=str)
def test_sound_keeps_its_pitch_for_the_model_and_stays_within_a_frame(tmp_path, rate):
    sound, clicks = tone(1.2, hertz=(400, 400)) / 10, np.array([0.2, 0.55, 0.9])
    for click in clicks:
        sound[:, round(32_000 * click) :][:, :320] += 3 * tone(0.01, hertz=(2000, 2000))
    source = write_video(tmp_path / "in.mkv", spots([60] * round(1.2 * rate)), rate, sound=sound, **LOSSLESS)
    result = ffprobe.samples(repeated(source, tmp_path / "out.mkv", 39))[0]
    loud = np.flatnonzero(np.abs(result) > 0.3) / 32_000
    found = loud[np.diff(loud, prepend=-1) > 0.1]
    print(f"{rate}: clicks are off by {np.round(1000 * (found - clicks), 1)} ms")
    assert np.abs(found - clicks).max() < 1 / rate
    heard = video_source(read_media(source, "It")).samples(Fraction(0), 32_000, False)[0]
    for samples in heard, result[:32_000]:
        assert np.abs(np.fft.rfft(samples))[:1000].argmax() == pytest.approx(400, abs=2)


def test_a_guide_lands_on_its_moment_and_keeps_its_speed():
    source = video_source(to_media((counting(120, 128, 32), 30), "It"))
    shot = Shot(ClipShape(CANVAS, 56)).placed(Editing(source, 2, 3))
    (guide,) = shot.with_guides(Guide(to_media((counting(44, 128, 32), 60), "A guide"), 48)).conformed_guides
    assert guide.frame == 60 and [index_of(image) for image in guide.visual.read()] == list(range(0, 44, 2))
