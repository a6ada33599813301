"""An edited or extended video in each format. The film is a stand-in's smooth ramp."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.container import stated_end
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.footage import Footage
from comfyui_h3.h3.media.video import video_seconds
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import counting, tone, write_video
from support.stand_in_vaes import delivered, pictures_in, sound_in

COLOUR = np.array([30, 140, 60], np.uint8)
SOUND = tone(1, 44_100, (110, 170))
GREYS = torch.linspace(0.8, 0.82, 64)[:, None].expand(22, 32, 64, 3)  # six levels of 8 bits


def greys(latent):
    return GREYS.clone()


def filmed(path, width=80, height=36, rate=30, sound=SOUND, **settings):
    frames = np.broadcast_to(COLOUR, (round(rate), height, width, 3))
    return write_video(path, frames, rate, sound=sound, sound_rate=44_100, sound_codec="pcm_f32le", **settings)


def over(path, **footage):
    """A film of 22 frames that starts half a second into the video."""
    video = read_media(path, "It")
    size = next(video.frames(Fraction(0), print)).load().image.size
    footage = Footage(video, video_seconds(video), size, Fraction(1, 2), **footage)
    return Film((Segment(random_latents()),), footage=footage)


def extended(path):
    return over(path, sounds=((1, np.inf),), extends=True)


def inpainted(path):
    """Its right half, from half a second on."""
    return over(path, rows=np.array([[[0, 1]]] * 7, np.uint8))


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "rate"),
    [
        ("a.mp4", None, "yuv420p", 44_100),
        ("a.mp4", "hevc", "yuv420p10le", 44_100),
        ("a.mov", None, "yuv422p10le", 44_100),
        ("a.mkv", None, "gbrp16le", 44_100),
        ("a.webm", None, "yuv420p", 48_000),
    ],
)
def test_an_extension_trimmed_in_each_format(tmp_path, name, codec, pixels, rate):
    delivered(extended(filmed(tmp_path / "v.mov")), path := tmp_path / name, greys, codec, trim_to=1.3)
    with av.open(path) as file:
        picture, tags = (
            file.streams.video[0],
            next(file.decode(video=0)) and file.streams.video[0].codec_context,
        )
        assert (tags.pix_fmt, tags.width, picture.guessed_rate) == (pixels, 80, 30)
        assert stated_end(picture) == Fraction(13, 10)
        if pixels != "yuv420p" or name == "a.webm":
            assert (tags.color_primaries, tags.color_trc, tags.colorspace) == (1, 1, int(name != "a.mkv"))
    frames = read_media(path, "It").frames(Fraction(0), print)
    shown = np.array([np.asarray(frame.load().image).mean((0, 1)) for frame in frames])
    assert len(shown) == 39 and np.abs(shown[:30] - COLOUR).max() < 5 and np.abs(shown[30:] - 206.5).max() < 3
    heard, heard_rate = sound_in(path)
    assert (heard_rate, heard.shape[1]) == (rate, round(1.3 * rate))
    assert np.abs(heard - tone(1.3, rate, (110, 170)))[:, : rate * 9 // 10].mean() < 0.01


def test_lossless_formats_equal_the_frames_and_keep_the_decoders_depth(tmp_path):
    film = inpainted(source := filmed(tmp_path / "v.mov", 81, 37, codec="png", pixels="rgb24"))
    assert "cannot hold" not in delivered(film, tmp_path / "a.mkv", greys)
    deep = pictures_in(tmp_path / "a.mkv", "gbrp16le")
    assert np.array_equal(deep, list(Playback(film).frames(greys, print, bits=16)))
    assert np.array_equal(deep[:12], pictures_in(source)[:12].astype(np.uint16) * 257)
    assert len(np.unique(deep[-1, :, 60:])) > 15

    delivered(film, tmp_path / "%02d.png", greys)
    levels = np.array([Image.open(path) for path in sorted(tmp_path.glob("*.png"))])
    assert np.array_equal(levels, list(Playback(film).frames(greys, print)))
    assert np.abs(levels - deep / 257).max() <= 1 and len(np.unique(levels[-1, :, 60:])) < 5
    assert np.allclose(Playback(film).images(greys, 14, 20), deep[14:20] / 65_535)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_a_ten_bit_video_keeps_its_levels(tmp_path, name):
    ramp = torch.linspace(0, 1, 1024)[:, None].expand(22, 32, 1024, 3)
    delivered(Film((Segment(random_latents(1024, 32)),)), source := tmp_path / "v.mov", lambda _: ramp.clone())
    assert "cannot hold its 10-bit" in delivered(inpainted(source), tmp_path / "a.mp4", greys, "h264")
    assert "cannot hold" not in delivered(inpainted(source), tmp_path / name, greys)
    if name == "a.mkv":
        kept, own = pictures_in(tmp_path / name, "gbrp16le")[:, 0, :, 1] / 65_535, ramp[0, 0, :, 0].numpy()
    else:
        kept, own = (luma_in(path) / 1023 for path in (tmp_path / name, source))
        own = own[0]
    assert len(np.unique(kept[0])) > 700 and np.abs(kept[0] - own).max() < 0.002
    assert np.abs(kept[-1] - own)[:300].max() < 0.002 < 0.1 < np.abs(kept[-1] - own)[700:].max()


def luma_in(path):
    with av.open(path) as file:
        return np.array([np.frombuffer(frame.planes[0], np.uint16)[:1024] for frame in file.decode(video=0)])


def test_sound_alone_keeps_its_rate_and_a_silent_video_is_refused(tmp_path):
    delivered(inpainted(filmed(tmp_path / "v.mov")), tmp_path / "a.flac", decode=None)
    heard, rate = sound_in(tmp_path / "a.flac")
    assert rate == 44_100 and np.abs(heard - SOUND).max() < 1e-6
    with pytest.raises(H3Error, match="It is silent"):
        delivered(inpainted(filmed(tmp_path / "s.mov", sound=None)), tmp_path / "s.wav")


def test_a_kept_picture_is_trimmed_at_its_own_frames(tmp_path):
    film = over(filmed(tmp_path / "v.mov", rate=Fraction(30_000, 1001)), sounds=((0.5, 1),))
    notes = delivered(film, path := tmp_path / "a.mp4", decode=None, trim_to=0.75)
    assert "ends at 0.734 s" in notes and "encoded again" in notes
    with av.open(path) as file:
        assert [float(stated_end(each)) for each in file.streams] == pytest.approx(
            [22 * 1.001 / 30] * 2, abs=2e-5
        )


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", None), ("a.mp4", "hevc"), ("a.mov", None)])
def test_a_varying_frame_rate_gives_its_true_last_frame_and_an_exact_length(tmp_path, name, codec):
    times = [Fraction(tick, 30) for tick in (*range(12), 15, 20, 25, 29)]
    frames = counting(16, 64, 32) * 15
    film = over(write_video(tmp_path / "v.mov", frames, 30, times=times, codec="png", pixels="rgb24"))
    assert np.allclose(255 * Playback(film).images(None), frames)
    assert np.allclose(255 * Playback(film).images(None, -1), frames[-1:])
    delivered(film, tmp_path / name, decode=None, codec=codec, trim_to=0.8)
    with av.open(tmp_path / name) as file:
        assert (file.streams.video[0].frames, stated_end(file.streams.video[0])) == (14, Fraction(4, 5))


@pytest.mark.parametrize("codec", [None, "hevc"])
@pytest.mark.parametrize(
    "ticks",
    [(*range(30), 35, 41, 47, 53, 59), (0, 10, 20, *range(30, 60)), (*range(58), 59), range(60)],
    ids=["slows", "quickens", "drops one", "steady"],
)
def test_an_mp4_states_the_true_length_however_the_frame_rate_varies(tmp_path, ticks, codec):
    times = [Fraction(tick, 30) for tick in ticks]
    frames = counting(len(times), 64, 32)
    source = write_video(tmp_path / "v.mov", frames, 30, times=times, codec="png", pixels="rgb24")
    delivered(over(source), path := tmp_path / "a.mp4", decode=None, codec=codec)
    assert video_seconds(read_media(path, "It")) == 2
    with av.open(path) as file:
        stream = file.streams.video[0]
        assert (stream.frames, stated_end(stream)) == (len(times), 2)
        if len(times) == 60:
            assert stream.codec_context.has_b_frames  # which keep the file small


@pytest.mark.parametrize(("start", "slower"), [(0.1, 0), (0.3, 0), (0, 10)], ids=["0.1 s", "0.3 s", "20 fps"])
def test_an_mp4_states_the_true_length_if_an_end_differs_by_part_of_a_frame(tmp_path, start, slower):
    times = [Fraction(tick, 24) for tick in range(120)] + [5 + Fraction(tick, 20) for tick in range(slower)]
    frames = counting(len(times), 64, 32)
    film = over(write_video(tmp_path / "v.mov", frames, 24, times=times, codec="png", pixels="rgb24"))
    video = film.footage.video.trimmed(start)
    footage = replace(film.footage, video=video, seconds=video_seconds(video))
    delivered(replace(film, footage=footage), tmp_path / "a.mp4", decode=None)
    with av.open(tmp_path / "a.mp4") as file:
        stated = stated_end(file.streams.video[0])
    assert float(stated) == pytest.approx(times[-1] + 1 / 24 - start, abs=1e-4)


@pytest.mark.parametrize("name", ["a.mov", "a.mp4"])
def test_a_last_frame_that_stands_still_keeps_its_length(tmp_path, name):
    film = over(write_video(tmp_path / "v.mov", counting(6, 64, 32), 30, codec="png", pixels="rgb24"))
    for seconds in film.footage.seconds, Fraction(2):
        delivered(replace(film, footage=replace(film.footage, seconds=seconds)), tmp_path / name, None)
        with av.open(tmp_path / name) as file:
            assert (file.streams.video[0].frames, stated_end(file.streams.video[0])) == (6, seconds)
