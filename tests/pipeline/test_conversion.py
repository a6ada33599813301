"""A delivery's size, frame rate and loudness, as ffprobe and ffmpeg find them. The decoders are stand-ins."""

from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_h3.h3.diffusion.geometry import latent_at
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.footage import Footage
from comfyui_h3.h3.media.sound import Recording
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.media.video import video_seconds
from comfyui_h3.harness.films import random_film, random_latents
from support.ffprobe import ffmpeg, ffprobe, frames, loudness, packets, samples, streams
from support.stand_in_vaes import delivered

SPEED = 2  # pixels in a frame of the film
TIME = np.arange(96_000) / 48_000
TONE = np.stack([np.sin(2 * np.pi * 440 * TIME)] * 2)
NOISE = np.random.default_rng(0).normal(size=TONE.shape)
CLICKS = 0.9 * np.stack([np.arange(96_000) % 24_000 == 999] * 2)


def rolling(frames, **segment):
    """A clip for `ball`. Its latents count its frames."""
    latents = random_latents(128, 64, frames)
    for frame in reversed(range(frames)):
        latents.video[:, :, latent_at(frame)] = frame
    return Segment(latents, **segment)


def ball(latent, start=20, speed=SPEED):
    """Draws a white disc that starts at the left, and moves right at an even speed."""
    centres = start + speed * (latent[0, 0, 0, 0, 0] + torch.arange(22))
    distance = torch.hypot(torch.arange(128) - centres[:, None, None], torch.arange(64.0)[:, None] - 31.5)
    return (10 - distance).clamp(0, 1)[..., None].repeat(1, 1, 1, 3)


def places(path):
    weights = frames(path)[..., 1].clip(30).astype(float).sum(1) - 30 * streams(path, "video")[0]["height"]
    return weights @ np.arange(weights.shape[1]) / weights.sum(1)


def sung(sound, frames=39):
    song = Recording(sound.astype(np.float32), 48_000)
    return replace(random_film(32, 32, frames), soundtrack=Soundtrack(song.samples[:, :64_000], own=song))


def test_1920x1080_at_25_fps_and_minus_14_lufs(tmp_path):
    notes = delivered(
        random_film(), path := tmp_path / "a.mp4", size="1920x1080", fps=25, loudness=-14, trim_to=0.5
    )
    picture, sound = ffprobe(path)["streams"]
    assert (picture["width"], picture["height"], picture["pix_fmt"]) == (1920, 1080, "yuv420p")
    assert (picture["avg_frame_rate"], picture["duration"]) == ("25/1", sound["duration"])
    assert loudness(path)[0] == pytest.approx(-14, abs=0.5)
    assert all(words in notes for words in ("middle 57×32 and scaled to 1920×1080", "24 to 25 fps", "LUFS"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"), [("a.mp4", "54x96"), ("a.mov", "55x97"), ("a.mp4", "45x31"), ("%d.png", "48x16")]
)
def test_a_size_is_filled_from_the_middle_and_a_disc_stays_round(tmp_path, name, size):
    film = Film((rolling(39, overlap=22),))  # which starts with the disc in the middle
    notes = delivered(film, tmp_path / name, ball, size=size, trim_to=1 / 24)
    (disc,) = frames(tmp_path / name.replace("%d", "1"))[..., 1] > 127
    height, width = disc.shape
    assert f"{width}x{height}" == size and ("4:4:4" in notes) == (size == "45x31")
    rows, columns = disc.nonzero()
    across = 19 * max(width / 128, height / 64)
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == pytest.approx((across, across), abs=1.5)
    assert (rows.mean(), columns.mean()) == pytest.approx((height / 2 - 0.5, width / 2 - 0.5), abs=1.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fps", "rate", "name"),
    [
        (23.976, "24000/1001", "a.mp4"),
        (25, "25/1", "a.mov"),
        (29.97, "30000/1001", "a.mp4"),
        (50, "50/1", "a.webm"),
        (59.94, "60000/1001", "a.mov"),
        (12, "12/1", "a.mkv"),
    ],
)
def test_motion_is_even_and_in_time_at_any_rate(tmp_path, fps, rate, name):
    film = replace(Film((rolling(22),)), soundtrack=sung(CLICKS).soundtrack)
    delivered(film, path := tmp_path / name, partial(ball, start=12, speed=5), fps=fps, crf=10)
    found, count = places(path), round(22 / 24 * Fraction(rate))
    assert (streams(path, "video")[0]["r_frame_rate"], len(found)) == (rate, count)
    steps = np.diff(found) / (5 * 24 / fps)  # where a repeated frame gives 0, and a dropped one 2
    assert 0.6 < steps.min() <= steps.max() < 1.4
    times = [float(packet["pts_time"]) for packet in packets(path)]
    assert np.abs((found - 12) / 5 - 24 * np.array(times)).max() < 1
    heard = samples(path)[0]
    assert len(heard) == pytest.approx(count / Fraction(rate) * 48_000, abs=1)
    assert 24_000 + heard[24_000:].argmax() == pytest.approx(24_999, abs=2)


def test_no_frame_mixes_two_shots_and_the_cut_stays_in_place(tmp_path):
    delivered(Film((rolling(22, spare=10), rolling(5))), path := tmp_path / "a.mkv", ball, fps=60)
    found = places(path)
    assert found[[0, 29, 30, -1]] == pytest.approx([20, 20 + 11 * SPEED, 20, 20 + 4 * SPEED], abs=0.05)


@pytest.mark.parametrize(
    ("fps", "shown", "taken"),
    [(12, (5, 4, 5), [0, 2, 0, 2, 0, 2, 4]), (6, (4, 1, 5, 2), [0, 0, 0])],
    ids=["odd lengths", "a shot too short for a frame"],
)
def test_every_nth_frame_adds_none_at_the_end_of_a_shot(tmp_path, fps, shown, taken):
    film = Film(tuple(rolling(5, spare=5 - count) for count in shown))
    delivered(film, path := tmp_path / "a.mov", ball, fps=fps)
    assert (places(path) - 20) / SPEED == pytest.approx(taken, abs=0.1)
    picture, sound = (float(stream["duration"]) for stream in ffprobe(path)["streams"])
    assert picture == pytest.approx(sound, abs=0.001)


@pytest.mark.slow
def test_a_loop_goes_round_evenly_and_keeps_all_its_sound(tmp_path):
    film = Film((rolling(22, overlap=5),), loops=True)

    def swinging(latent):
        return ball(latent)[5 + (torch.arange(22) - 5).remainder(17).sub(8.5).abs().int()]

    delivered(film, path := tmp_path / "a.mov", swinging, fps=60)
    found = places(path)
    assert abs(found[0] - found[-1]) == pytest.approx(SPEED * 17 / len(found), abs=0.25)
    assert samples(path).shape[1] == round(17 / 24 * 32_000)


def test_made_up_frames_keep_more_than_8_bits(tmp_path):
    greys = torch.linspace(0.8, 0.82, 64)[:, None].expand(22, 32, 64, 3)  # six levels of 8 bits
    delivered(random_film(frames=5), path := tmp_path / "a.mkv", lambda latent: greys.clone(), fps=60)
    assert np.abs(frames(path, "rgb48le") - 65_535 * greys[0].numpy()).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sound", "target", "said"),
    [
        ("a.wav", 1e-5 * NOISE, -14, "turned up by 7"),
        ("a.mp4", 0.9 * TONE, -23, "turned down by"),
        ("a.webm", 0.2 * NOISE, -14, "turned down by"),  # which loses 1 LU of it
        ("a.mov", 0.01 * TONE + CLICKS, -14, "peaks were limited"),
        ("a.mp4", 0.3 * NOISE * np.exp(-30 * (TIME % 0.5)), -14, "peaks were limited"),
    ],
    ids=["quiet", "loud", "hiss", "clicks", "drums"],
)
def test_the_loudness_is_met_under_the_true_peak_limit(tmp_path, name, sound, target, said):
    notes = delivered(sung(sound), path := tmp_path / name, loudness=target)
    level, peak = loudness(path)
    assert level == pytest.approx(target, abs=0.5) and peak <= -1
    assert said in notes and "Warning" not in notes


def test_the_limiter_moves_no_sound_and_a_gain_changes_nothing_else(tmp_path):
    delivered(sung(0.01 * TONE + CLICKS), path := tmp_path / "a.wav", loudness=-14)
    heard = samples(path)[0]
    assert len(heard) == 78_000 and np.abs(np.diff(heard[:20_000])).argmax() in (998, 999)
    delivered(sung(0.01 * NOISE), path, loudness=-23)
    gain = samples(path).std() / (0.01 * NOISE[:, :78_000]).std()
    assert np.abs(samples(path) - gain * 0.01 * NOISE[:, :78_000]).max() < 1e-6 and gain > 2


@pytest.mark.slow
def test_short_silent_and_hopeless_sounds_are_told_of(tmp_path):
    path = tmp_path / "a.wav"
    assert "Warning" not in delivered(sung(0.01 * TONE), path, loudness=-14, trim_to=10 / 24)
    assert loudness(path)[0] == pytest.approx(-14, abs=0.5)
    assert "as if it repeated" in delivered(sung(0.01 * TONE, 5), path, loudness=-14)
    assert loudness(path, "-stream_loop", 5)[0] == pytest.approx(-14, abs=0.5)
    assert "silent, so it stays" in delivered(sung(0 * TONE), path, loudness=-14) and not samples(path).any()
    assert "too peaky to reach -14" in delivered(sung(CLICKS), path, loudness=-14) and loudness(path)[1] <= -1


def test_what_a_file_cannot_take_is_told(tmp_path):
    asked = {"size": "64x64", "fps": 30, "loudness": -14}
    notes = delivered(random_film(), tmp_path / "a.wav", **asked)
    assert "size is not used" in notes and "fps is not used" in notes and "scaled" not in notes
    assert samples(tmp_path / "a.wav").shape[1] == round(22 / 24 * 32_000)
    assert "loudness is not used" in delivered(random_film(frames=5), tmp_path / "%d.png", **asked)
    assert [Image.open(path).size for path in tmp_path.glob("*.png")] == [(64, 64)] * 6


def over(path, **footage):
    """An edit of a video that changes nothing, unless `footage` says so."""
    video = read_media(path, "It")
    return replace(
        random_film(), footage=Footage(video, video_seconds(video), (128, 64), Fraction(0), **footage)
    )


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    """A second of the disc in 10-bit HLG at 59.94 fps, with a timecode and two sound tracks."""
    folder = tmp_path_factory.mktemp("filmed")
    delivered(Film((rolling(39),)), folder / "ball.mov", ball, fps=59.94, trim_to=1)
    tones = [part for hertz in (440, 660) for part in ("-f", "lavfi", "-i", f"sine={hertz}:r=48000:d=1.001")]
    hlg = "-color_primaries", "bt2020", "-color_trc", "arib-std-b67", "-colorspace", "bt2020nc"
    picture = "-c:v", "libx264", "-crf", 5, "-pix_fmt", "yuv420p10le", *hlg, "-timecode", "10:00:00;30"
    ffmpeg("-i", folder / "ball.mov", *tones, "-map", "0:v", "-map", 1, "-map", 2, *picture, folder / "a.mov")
    return folder / "a.mov"


@pytest.mark.slow
@pytest.mark.parametrize(("fps", "timecode"), [(25, "10:00:00:12"), (29.97, "10:00:00;15")])
def test_footage_is_converted_and_keeps_all_else(filmed, tmp_path, fps, timecode):
    notes = delivered(over(filmed), path := tmp_path / "a.mp4", size="192x96", fps=fps, loudness=-14)
    (picture,), steps = streams(path, "video"), np.diff(places(path)) / (1.5 * SPEED * 24 / fps)
    assert (picture["width"], picture["height"], int(picture["nb_frames"])) == (192, 96, round(fps))
    assert (picture["pix_fmt"], picture["color_transfer"]) == ("yuv420p10le", "arib-std-b67")
    assert picture["tags"]["timecode"] == timecode and 0.6 < steps.min() <= steps.max() < 1.4
    white, own = (np.median(frames(each, "yuv444p10le")[..., 0].max((1, 2))) for each in (path, filmed))
    assert white == pytest.approx(own, rel=0.08)
    assert loudness(path)[0] == pytest.approx(-14, abs=0.5) and "only its main sound track" in notes
    hashes = [[packet["data_hash"] for packet in packets(each, "a:1")] for each in (path, filmed)]
    assert hashes[0] == hashes[1]


@pytest.mark.slow
def test_footage_is_still_copied_where_nothing_else_is_asked(filmed, tmp_path):
    delivered(over(filmed), path := tmp_path / "a.mp4", size="128x64", fps=59.94, loudness=-20)
    assert [each["data_hash"] for each in packets(path)] == [each["data_hash"] for each in packets(filmed)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.mov"])
def test_eight_channels_are_limited_and_reach_the_loudness(tmp_path, name):
    peaky = "aevalsrc=0.02*sin(3000*t)+0.1*lt(mod(t\\,0.5)\\,0.001):c=7.1:s=48000:d=1"
    made = "-f", "lavfi", "-i", "testsrc2=s=64x32:d=1", "-f", "lavfi", "-i", peaky
    ffmpeg(*made, "-pix_fmt", "yuv420p", "-c:a", "pcm_s24le", source := tmp_path / "in.mov")
    notes = delivered(over(source), path := tmp_path / name, loudness=-7)
    assert streams(path, "audio")[0]["channels"] == 8 and "limited" in notes
    assert loudness(path)[0] == pytest.approx(-7, abs=0.5)


@pytest.mark.slow
def test_a_varying_rate_becomes_steady(filmed, tmp_path):
    uneven = "-vf", "select=not(between(n\\,20\\,24))", "-vsync", "vfr", "-an"
    ffmpeg("-i", filmed, *uneven, source := tmp_path / "uneven.mp4")
    film = over(source)
    notes = delivered(film, path := tmp_path / "a.mp4", fps=float(film.footage.video.rate))
    gaps = [np.diff([packet["pts"] for packet in packets(each)]) for each in (path, source)]
    assert np.ptp(gaps[0]) == 0 < np.ptp(gaps[1]) and "from a varying rate" in notes
    assert places(path)[[0, -1]] == pytest.approx(places(source)[[0, -1]], abs=0.3)
