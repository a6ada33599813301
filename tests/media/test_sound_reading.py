from fractions import Fraction

import av
import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.files import read_media, read_track
from comfyui_h3.h3.media.sound import SoundBlock, Track, read_sound, track_from_array
from comfyui_h3.harness.media_files import footage, hiss, tone, write_sound, write_video

MINUTE = 60 * 32_000


def decibels(samples, ideal):
    """Signal to error, away from the ends, where a resampler has nothing to go on."""
    inner = slice(500, min(samples.shape[1], ideal.shape[1]) - 500)
    return 10 * np.log10((ideal[:, inner] ** 2).sum() / ((samples[:, inner] - ideal[:, inner]) ** 2).sum())


@pytest.mark.parametrize("rate", [8_000, 11_025, 16_000, 22_050, 44_100, 48_000, 96_000, 192_000])
def test_resampling_keeps_tones_pure_and_on_time(tmp_path, rate):
    given = tone(1, rate)
    for track in (
        track_from_array(given, rate, "It"),
        read_track(write_sound(tmp_path / "a.wav", given, rate), "It"),
    ):
        sound = read_sound(track, MINUTE)
        assert abs(len(sound) - 32_000) <= 1
        assert decibels(sound.samples, tone(1)) >= 80
        assert decibels(sound.samples[:, 1:], tone(1)) < 30  # one sample late


def test_stereo_at_32_khz_is_untouched(tmp_path):
    given = hiss(50_001)
    sound = read_sound(read_track(write_sound(tmp_path / "a.wav", given), "It"), MINUTE)
    assert np.array_equal(sound.samples, given)
    assert sound.notes == ()


@pytest.mark.parametrize(
    ("name", "codec", "quality"),
    [
        ("a.wav", "pcm_u8", 25),
        ("a.wav", "pcm_s16le", 70),
        ("a.wav", "pcm_s24le", 80),
        ("a.wav", "pcm_f64le", 80),
        ("a.flac", "flac", 70),
        ("a.mp3", "libmp3lame", 20),
        ("a.m4a", "aac", 20),
        ("a.opus", "libopus", 20),
    ],
)
@pytest.mark.parametrize("start", [0, 1.25])
def test_any_format_is_read_from_any_start(tmp_path, name, codec, quality, start):
    pitches = 443.3, 617.9
    track = read_media(write_sound(tmp_path / name, tone(2, 48_000, pitches), 48_000, codec), "It")
    sound = read_sound(track.trimmed(start), 16_000)
    assert len(sound) == 16_000
    assert decibels(sound.samples, tone(2, hertz=pitches)[:, int(start * 32_000) :]) >= quality


@pytest.mark.parametrize(
    ("dtype", "scale", "zero"), [("uint8", 2**7, 128), ("int16", 2**15, 0), ("int32", 2**31, 0)]
)
def test_integer_samples_are_scaled(dtype, scale, zero):
    sound = read_sound(track_from_array(np.rint(tone(1) * scale + zero).astype(dtype), 32_000, "It"), MINUTE)
    assert np.abs(sound.samples - tone(1)).max() <= 1 / 128


@pytest.mark.parametrize("channels", [3, 5, 6, 7, 8])
def test_the_centre_reaches_both_sides(channels):
    given = tone(1, hertz=[440 * (channel == 2) for channel in range(channels)])
    sound = read_sound(track_from_array(given, 32_000, "It"), MINUTE)
    assert np.allclose(sound.samples, tone(1, hertz=(440, 440)) / np.sqrt(2), atol=1e-4)


def test_eight_planar_channels_are_read(tmp_path):
    path = write_sound(tmp_path / "a.m4a", tone(1, 48_000, (0, 0, 440, 0, 0, 0, 0, 0)), 48_000, "aac")
    assert decibels(read_sound(read_track(path, "It"), MINUTE).samples, tone(1, hertz=(440, 440)) / 2**0.5) > 20


def test_a_loud_downmix_is_turned_down_and_not_clipped():
    sound = read_sound(track_from_array(4 * tone(1, hertz=[440] * 6), 32_000, "It"), MINUTE)
    assert np.allclose(sound.samples, 4 * tone(1, hertz=(440, 440)), atol=1e-3)
    assert "turned down by 7.7 dB" in sound.notes[-1]


def test_a_gap_and_a_change_of_rate_leave_later_sound_on_time():
    def blocks(moment, note):
        yield SoundBlock(Fraction(0), tone(1).T, 32_000, "stereo")
        yield SoundBlock(Fraction(2), tone(1).T, 32_000, "stereo")
        yield SoundBlock(Fraction(3), tone(1, 48_000).T, 48_000, "stereo")

    seconds = np.split(read_sound(Track("It", blocks), MINUTE).samples, 4, axis=1)
    assert not seconds[1].any()
    assert np.array_equal(seconds[2], tone(1))
    assert decibels(seconds[3], tone(1)) >= 80


def test_a_long_track_is_read_only_as_far_as_needed():
    read = []

    def blocks(moment, note):
        for second in range(int(moment), 3600):
            read.append(second)
            yield SoundBlock(Fraction(second), tone(1).T, 32_000, "stereo")

    sound = read_sound(Track("It", blocks).trimmed(1800), 5 * 32_000)
    assert read == list(range(1799, 1806))
    assert sound.notes == ("It: cut to the part from 1800.00 to 1805.00 s.",)


def test_cover_art_does_not_make_a_song_a_video(tmp_path):
    with av.open(str(tmp_path / "a.flac"), "w") as container:
        audio = container.add_stream("flac", rate=32_000)
        cover = container.add_stream("png", width=96, height=64, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic.value
        container.mux([*cover.encode(av.VideoFrame.from_ndarray(footage(1)[0])), *cover.encode(None)])
        frame = av.AudioFrame.from_ndarray(tone(1), format="fltp")
        frame.sample_rate = 32_000
        container.mux([*audio.encode(frame), *audio.encode(None)])
    with av.open(str(tmp_path / "a.flac")) as container:
        assert container.streams.video
    assert isinstance(read_media(tmp_path / "a.flac", "It"), Track)


def test_a_silent_video_is_no_track(tmp_path):
    with pytest.raises(H3Error, match="has no sound track"):
        read_track(write_video(tmp_path / "a.mp4", footage(5)), "It")


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.full((2, 9000), np.nan), 32_000, "NaN"),
        (np.full((2, 9000), np.inf), 44_100, "NaN"),
        (np.zeros((9000, 2)), 32_000, "9000 channels"),
        (np.zeros(9000), 32_000, "shape"),
        (np.zeros((2, 9000)), 0, "0 Hz"),
    ],
)
def test_what_is_no_sound_is_refused(samples, rate, message):
    with pytest.raises(H3Error, match=message):
        read_sound(track_from_array(samples, rate, "It"), MINUTE)
