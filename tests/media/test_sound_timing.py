"""Sound as capture devices stamp it: wobble leaves it unbroken, while gaps and drift keep it on time."""

import weakref
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

from comfyui_h3.h3.media.files import read_media, read_track
from comfyui_h3.h3.media.sound import read_sound
from comfyui_h3.h3.media.sound_timing import SoundBlock, steadied
from comfyui_h3.harness.media_files import hiss
from support.captures import BLOCK, WOBBLES, write_capture
from support.compare import told

RATE, MINUTE = 32_000, 60 * 32_000
SOUND = hiss(150 * BLOCK)


def retimed(lags):
    """Each block's lag once it is placed, at 48 kHz."""
    samples, length = np.zeros((1024, 1), np.float32), Fraction(1024, 48_000)
    stamps = (index * length + Fraction(round(lag * 48_000), 48_000) for index, lag in enumerate(lags))
    blocks = steadied(SoundBlock(stamp, samples, 48_000, "mono") for stamp in stamps)
    return np.array([float(block.time - index * length) for index, block in enumerate(blocks)])


def test_blocks_that_have_played_are_not_held():
    given = (SoundBlock(Fraction(n, 50), np.zeros((960, 1), np.float32), 48_000, "mono") for n in range(5000))
    placed = steadied(given)
    played = [weakref.ref(block.samples) for block in islice(placed, 4000)]
    assert sum(samples() is not None for samples in played) < 100


@pytest.mark.parametrize("wobble", WOBBLES)
def test_wobbling_sound_is_the_clean_sound_from_any_start(tmp_path, wobble):
    track = read_track(write_capture(tmp_path / "a.mkv", SOUND, WOBBLES[wobble](150)), "It")
    sound = read_sound(track, MINUTE)
    assert np.array_equal(sound.samples, SOUND) and sound.notes == ()
    for start in 0.3, 2, 4.1:
        part = read_sound(track.trimmed(start), MINUTE).samples
        assert np.array_equal(part, SOUND[:, -part.shape[1] :])
        assert abs((SOUND.shape[1] - part.shape[1]) / RATE - start) < 0.01


def test_wobbling_sound_is_resampled_in_one_piece(tmp_path):
    def read(name, lags):
        return read_sound(read_track(write_capture(tmp_path / name, SOUND, lags, 48_000), "It"), MINUTE).samples

    assert np.array_equal(read("a.mkv", WOBBLES["random"](150)), read("b.mkv", np.zeros(150)))


def test_a_videos_wobbling_sound_stays_with_its_picture(tmp_path):
    lags = 0.5 + WOBBLES["wave"](150)
    video = read_media(write_capture(tmp_path / "a.mkv", SOUND, lags, frames=130), "It")
    before, heard = np.split(read_sound(video.track, MINUTE).samples, [-SOUND.shape[1]], axis=1)
    assert np.array_equal(heard, SOUND) and not before.any()
    assert abs(before.shape[1] / RATE - 0.5) < 0.003


@pytest.mark.parametrize("seed", range(20))
def test_no_draw_of_the_wobble_breaks_a_sound_even_at_its_end(seed):
    lags = np.random.default_rng(seed).uniform(-0.021, 0.021, 40 + 10 * seed)
    lags[0], lags[-1] = -0.021, 0.021
    assert np.ptp(retimed(lags)) == 0


def test_one_wild_timestamp_breaks_nothing():
    assert not retimed(10.0 * (np.arange(300) == 150)).any()


@pytest.mark.parametrize("at", [1, 5, 70, 149])
@pytest.mark.parametrize("gap", [0.032, 0.5])
def test_a_gap_among_exact_timestamps_is_silence_in_its_place(tmp_path, gap, at):
    sound = read_sound(
        read_track(write_capture(tmp_path / "a.mkv", SOUND, gap * (np.arange(150) >= at)), "It"), MINUTE
    )
    assert np.array_equal(sound.samples, np.insert(SOUND, [at * BLOCK] * round(gap * RATE), 0, axis=1))
    assert told(sound.notes, "silence", "gap")


@pytest.mark.parametrize("wobble", WOBBLES)
@pytest.mark.parametrize("gap", [0.1, 3, -0.1])
def test_a_jump_among_wobbling_timestamps_is_the_only_break(wobble, gap):
    true = gap * (np.arange(300) >= 140)
    placed = retimed(true + WOBBLES[wobble](300))
    assert np.flatnonzero(np.diff(placed)).tolist() == [139] and np.abs(placed - true).max() < 0.01


@pytest.mark.parametrize("wobble", [0, 1])
@pytest.mark.parametrize("drift", [3e-4, -3e-4, 1e-2])
def test_a_long_drifting_recording_stays_within_a_frame_with_few_breaks(drift, wobble):
    true = drift * np.arange(14_000 if abs(drift) < 1e-3 else 1000) * 1024 / 48_000
    placed = retimed(true + wobble * WOBBLES["random"](len(true)))
    assert np.abs(placed - true).max() < 1 / 24 < abs(true[-1]) / 2
    assert np.count_nonzero(np.diff(placed)) <= abs(true[-1]) / 0.02


def test_a_clock_that_counts_whole_frames_leaves_sound_unbroken():
    times = np.arange(500) * 1024 / 48_000
    assert np.ptp(retimed(np.floor(times * 24) / 24 - times)) == 0
