"""Laying a film over the user's video, for each kind of video, with a plain white film and no model."""

from fractions import Fraction
from io import BytesIO
from itertools import repeat

import av
import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import no_progress
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape, samples_in
from comfyui_h3.h3.media.files import read_media, to_media
from comfyui_h3.h3.media.footage_writer import write_footage
from comfyui_h3.h3.media.sound import read_sound
from comfyui_h3.h3.media.video import video_seconds
from comfyui_h3.h3.media.writer import write_frames
from comfyui_h3.h3.pipeline.placements.edit_plan import Editing, plan_edit
from comfyui_h3.h3.request.edit import video_source
from comfyui_h3.harness.media_files import tone, write_video
from support.captures import BLOCK, WOBBLES, write_capture

COLOUR = 30, 140, 60
WHITE = np.full((32, 64, 3), 255, np.uint8)
HUM = 0.5  # the film's sound, which no source has


def plain(count):
    return np.broadcast_to(np.array(COLOUR, np.uint8), (count, 36, 64, 3))


def written(video, start=None, end=None, **request):
    """The result as a video, with its bytes, and the notes."""
    edit = plan_edit(Editing(video_source(video), start, end, **request), ClipShape(Canvas(64, 32), 56), None)
    file, notes, sound = BytesIO(), [], np.full((2, samples_in(edit.frames)), HUM, np.float32)
    settings = {"crf": 10, "tags": {}, "progress": no_progress, "note": notes.append}
    write_footage(file, edit.footage, lambda first: repeat(WHITE), edit.frames, sound, **settings)
    return read_media(file, "It"), file.getvalue(), "\n".join(notes)


def colours(video):
    """Each frame's time and its mean colour."""
    frames = [
        (float(f.start), np.asarray(f.load().image).mean((0, 1))) for f in video.frames(Fraction(0), print)
    ]
    return tuple(map(np.array, zip(*frames, strict=True)))


def tagged_709(stream):
    tags = stream.codec_context
    tags.colorspace = tags.color_primaries = tags.color_trc = 1


@pytest.mark.parametrize(
    ("name", "rate", "settings"),
    [
        ("v.mp4", Fraction(24_000, 1001), {"prepare": tagged_709}),
        ("v.mp4", 60, {"pixels": "yuvj420p"}),
        ("v.mp4", 12, {"pixels": "yuv420p10le"}),
        ("v.mov", 25, {"codec": "prores", "pixels": "yuv422p10le", "sound_codec": "pcm_s16le"}),
        ("v.webm", 30, {"codec": "libvpx-vp9", "sound_codec": "libopus"}),
        ("v.avi", 25, {"codec": "mpeg4", "sound_codec": "mp3"}),
        ("v.ts", 25, {}),
    ],
)
def test_each_kind_keeps_its_colours_times_and_sound(tmp_path, name, rate, settings):
    path = write_video(
        tmp_path / name, plain(round(3 * rate)), rate, sound=tone(3, 48_000), sound_rate=48_000, **settings
    )
    source = read_media(path, "It")
    (times, own), own_sound = colours(source), read_sound(source.track, 90_000).samples

    result, _, _ = written(source, start=1, end=1.55)
    shown_at, shown = colours(result)
    assert shown_at == pytest.approx(times, abs=1e-3)
    assert shown[(times >= 1) & (times < 1.55)].min() > 250
    assert np.abs(shown - own)[(times < 0.89) | (times > 1.8)].max() <= 3
    heard = read_sound(result.track, 90_000).samples
    assert np.abs(heard[:, 34_000:49_000].mean() - HUM) < 0.02
    assert np.abs(heard - own_sound)[:, 60_000:].max() < 0.03

    result, _, notes = written(source, keep="picture")
    assert ("encoded again" in notes) == (name in ("v.mov", "v.avi", "v.ts"))
    assert np.abs(colours(result)[1] - own).max() <= (3 if "encoded again" in notes else 0)

    result, _, _ = written(source, keep="sound")
    assert np.abs(read_sound(result.track, 90_000).samples - own_sound)[:, 8000:].max() < 0.03


@pytest.mark.parametrize("channels", [1, 6])
def test_sound_keeps_its_channels(tmp_path, channels):
    sound = tone(2, 48_000, hertz=[100] * channels)
    source = read_media(
        write_video(tmp_path / "v.mov", plain(48), sound=sound, sound_rate=48_000, sound_codec="pcm_f32le"),
        "It",
    )
    with av.open(BytesIO(written(source, keep="picture", end=0.5)[1])) as file:
        heard = np.concatenate([piece.to_ndarray() for piece in file.decode(audio=0)], axis=1)
    assert len(heard) == channels and np.abs(heard[:, 40_000:90_000] - sound[:, 40_000:90_000]).max() < 0.03


@pytest.mark.parametrize(("codec", "wobble"), [("aac", "random"), ("aac", "wave"), ("pcm_f32le", "random")])
@pytest.mark.parametrize("edit", [{"keep": "sound"}, {"end": 0.5}], ids=["kept", "edited"])
def test_sound_whose_timestamps_wobble_is_written_unbroken(tmp_path, codec, wobble, edit):
    sound, lags = tone(3, 48_000, (100, 100))[:, : 140 * BLOCK], WOBBLES[wobble](140)
    source = read_media(write_capture(tmp_path / "v.mkv", sound, lags, 48_000, codec, frames=72), "It")
    heard = read_sound(written(source, **edit)[0].track, 90_000).samples[:, 32_000:]
    assert heard.std() > 0.17 and np.abs(np.diff(heard)).max() < 0.01  # the tone's own steps are 0.005


def test_a_trimmed_video_gives_only_its_part(tmp_path):
    ramp = np.linspace(0, 0.4, 4 * 32_000, dtype=np.float32)[None].repeat(2, 0)
    frames = plain(120) + np.arange(120, dtype=np.uint8)[:, None, None, None] // 2
    source = read_media(write_video(tmp_path / "v.mov", frames, 30, sound=ramp, sound_codec="pcm_f32le"), "It")
    result, _, _ = written(source.trimmed(1, 2), end=0.5)
    assert video_seconds(result) == 2
    assert np.abs(colours(result)[1][30:] - colours(source)[1][60:90]).max() <= 2
    assert np.abs(read_sound(result.track, 60_000).samples - ramp[:, 32_000:92_000])[:, 32_000:].max() < 0.01


def test_a_loop_at_another_rate_covers_both_ends_of_a_video_in_memory():
    source = to_media((plain(100), 30), "It")
    times, shown = colours(written(source, loop=True)[0])
    assert len(times) == 100 and shown[(times < 0.7) | (times > 2.64)].min() > 250
    assert np.abs(shown[(times > 1.5) & (times < 2.4)] - COLOUR).max() <= 3


def test_a_file_in_memory_gives_what_it_gives_from_disk(tmp_path):
    """It is long enough that the readers of picture and sound each come back for more."""
    frames = np.random.default_rng(0).integers(0, 256, (96, 36, 64, 3), np.uint8)
    path = write_video(tmp_path / "v.mkv", frames, codec="ffv1", sound=tone(4), sound_codec="pcm_f32le")
    sources = path, BytesIO(path.read_bytes())
    on_disk, in_memory = (written(read_media(source, "It"), end=0.5)[1] for source in sources)
    assert on_disk == in_memory


def test_aac_adds_no_click_where_a_loop_joins():
    sound = np.roll(tone(1), 20, axis=1)  # whole periods, which start far from zero

    def error(loops):
        write_frames(file := BytesIO(), Canvas(64, 32), [WHITE] * 24, sound, loops=loops)
        file.seek(0)
        with av.open(file) as played:
            assert played.streams.audio[0].duration == 32_000
            heard = np.concatenate([piece.to_ndarray() for piece in played.decode(audio=0)], axis=1)
        return np.abs(np.roll(heard[:, :32_000] - sound, 50, axis=1)[:, :100]).max()

    assert error(True) < 0.01 < error(False)
