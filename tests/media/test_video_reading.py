import io
import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import Canvas
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.pictures import Fit, Picture
from comfyui_h3.h3.media.video import Excerpt, Video, survey
from comfyui_h3.h3.request.media import Reference
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.harness.media_files import (
    LOSSLESS,
    counting,
    flash_and_click,
    flash_and_click_times,
    footage,
    index_of,
    tag_rotation,
    tone,
    write_video,
)

FRAME = 1 / 24


def conform(source, start=0, frames=124):
    shot = plan_shot(width=64, height=32, frames=frames, allow_untrained_length=True)
    return Reference(read_media(source, "The video").trimmed(start)).conform(shot.shape)


def first_picture(path):
    return survey(read_media(path, "The video"), 5)[0]


def assert_in_step(item, moment):
    flash, click = flash_and_click_times(item)
    assert abs(flash - click) <= FRAME
    assert abs(flash - moment) <= FRAME
    assert abs(click - moment) <= FRAME


@pytest.mark.parametrize("start", [0, 1.37])
@pytest.mark.parametrize(
    "rate", [5, 12, 15, "24000/1001", 24, 25, "30000/1001", 30, 48, 50, "60000/1001", 60, 120, 240]
)
def test_a_flash_and_a_click_stay_in_step_at_any_rate(tmp_path, rate, start):
    times = [index / Fraction(rate) for index in range(int(3 * Fraction(rate)))]
    moment = flash_and_click(tmp_path / "a.mp4", times, 2.31, rate)
    assert_in_step(conform(tmp_path / "a.mp4", start), moment - start)


@pytest.mark.parametrize("start", [0, 1.37])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("seed", range(3))
def test_a_flash_and_a_click_stay_in_step_at_a_variable_rate(tmp_path, seed, suffix, start):
    gaps = np.random.default_rng(seed).choice([1 / 120, 1 / 60, 1 / 30, 1 / 7], 90)
    path = tmp_path / f"a{suffix}"
    moment = flash_and_click(path, [0, *gaps.cumsum()], 2.31, 30, variable=True)
    item = conform(path, start)
    assert_in_step(item, moment - start)
    assert "The video: resampled from a variable frame rate to 24 fps." in item.notes


@pytest.mark.parametrize("start", [0, 4.2])
@pytest.mark.parametrize(
    ("name", "codec", "sound_codec"),
    [
        ("a.mov", "libx264", "pcm_s16le"),
        ("a.mkv", "libx264", "flac"),
        ("a.webm", "libvpx-vp9", "libopus"),
        ("a.ts", "libx264", "aac"),
        ("a.mpg", "mpeg2video", "mp2"),
        ("a.avi", "mpeg4", "pcm_s16le"),
        ("a.avi", "libx264", "pcm_s16le"),
        ("a.flv", "libx264", "aac"),
    ],
)
def test_a_flash_and_a_click_stay_in_step_in_any_container(tmp_path, name, codec, sound_codec, start):
    times = [Fraction(index, 30) for index in range(180)]
    moment = flash_and_click(tmp_path / name, times, 4.5, 30, codec=codec, sound_codec=sound_codec)
    assert_in_step(conform(tmp_path / name, start), moment - start)


@pytest.mark.parametrize(("picture_start", "sound_start"), [(0, 0.7), (0.7, 0), (100, 100)])
def test_streams_that_start_apart_stay_in_step(tmp_path, picture_start, sound_start):
    times = [picture_start + index / 30 for index in range(90)]
    path = tmp_path / "a.mkv"
    moment = flash_and_click(path, times, picture_start + 2, 30, variable=True, sound_start=sound_start)
    assert_in_step(conform(path), moment - picture_start)


@pytest.mark.parametrize("source", [lambda path: path, lambda path: io.BytesIO(path.read_bytes())])
def test_a_start_time_picks_exactly_its_frames(tmp_path, source):
    path = write_video(tmp_path / "naïve 视频.mkv", counting(200), **LOSSLESS)
    excerpt = conform(source(path), start=3, frames=22).visual
    assert [index_of(image) for image in excerpt.read()] == list(range(72, 94))
    assert [index_of(image) for image in excerpt.read(12)] == [72, 84]


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("first", [0, 38, 40])
def test_b_frames_keep_their_order_across_a_seek(tmp_path, name, first):
    def reorder(stream):
        open_groups = "open-gop=1:keyint=20:bframes=3:b-adapt=0:scenecut=0"
        stream.codec_context.options = {"crf": "1", "x264-params": open_groups}

    frames = [np.full((32, 48, 3), 4 * index, np.uint8) for index in range(62)]
    excerpt = conform(write_video(tmp_path / name, frames, prepare=reorder), first / 24).visual
    assert [round(image.getpixel((0, 0))[1] / 4) for image in excerpt.read()] == list(range(first, 62))


def test_only_the_part_needed_is_read(tmp_path):
    class Metered(io.BytesIO):
        count = 0

        def read(self, size=-1):
            data = super().read(size)
            self.count += len(data)
            return data

    frames = np.random.default_rng(0).integers(0, 256, (60, 64, 96, 3), np.uint8)[np.arange(2400) % 60]
    data = write_video(tmp_path / "a.mov", frames, codec="rawvideo", pixels="rgb24").read_bytes()
    file = Metered(data)
    assert len(list(conform(file, start=50, frames=22).visual.read())) == 22
    assert file.count < len(data) / 10


STOPPING_EARLY = """
import pathlib, sys, av
from comfyui_h3.h3.media.files import read_media
av.logging.set_level(av.logging.ERROR)
for _ in range(100):
    read_media(pathlib.Path(sys.argv[1]), "It")
"""


def test_stopping_early_does_not_hang_once_another_library_has_switched_ffmpegs_log_on(tmp_path):
    """Older torchvisions do that when they are imported. It runs apart, since such a hang holds the GIL."""
    path = write_video(tmp_path / "a.mp4", footage(10, 320, 180))
    subprocess.run([sys.executable, "-c", STOPPING_EARLY, path], check=True, timeout=60)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_matrix_is_followed(tmp_path, degrees, is_mirrored):
    stored = footage(5)
    path = write_video(tmp_path / "a.mov", stored, codec="png", pixels="rgb24")
    tag_rotation(path, degrees, is_mirrored)
    upright = np.rot90(stored[0], degrees // 90)
    assert np.array_equal(first_picture(path).image, upright[:, ::-1] if is_mirrored else upright)


@pytest.mark.parametrize("colour_range", [1, 2])
@pytest.mark.parametrize(("tag", "space"), [(1, "ITU709"), (6, "ITU601")])
def test_colour_tags_are_followed(tmp_path, tag, space, colour_range):
    colour = (30, 200, 60)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=24, width=48, height=32, options={"crf": "1"})
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, colour_range
        frame = av.VideoFrame.from_image(Image.new("RGB", (48, 32), colour))
        frame = frame.reformat(format="yuv420p", dst_colorspace=space, dst_color_range=colour_range)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert first_picture(tmp_path / "a.mp4").image.getpixel((9, 9)) == pytest.approx(colour, abs=3)


def test_wide_pixels_are_made_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    picture = first_picture(write_video(tmp_path / "a.mp4", footage(5), prepare=widen))
    assert picture.image.size == (128, 64)
    assert "made square" in picture.notes[0]


def test_transparent_video_is_put_on_white(tmp_path):
    hidden_red = np.full((5, 32, 48, 4), (255, 0, 0, 0), np.uint8)
    item = conform(write_video(tmp_path / "a.mov", hidden_red, codec="png", pixels="rgba"))
    assert {image.getpixel((5, 5)) for image in item.visual.read()} == {(255, 255, 255)}
    assert "The video: transparent parts were filled with white." in item.notes


@pytest.mark.parametrize("suffix", [".gif", ".png"])
def test_an_animation_is_a_video_and_a_single_frame_a_picture(tmp_path, suffix):
    images = [Image.fromarray(frame) for frame in footage(20)]
    images[0].save(tmp_path / f"many{suffix}", save_all=True, append_images=images[1:], duration=100, loop=0)
    images[0].save(tmp_path / f"one{suffix}")
    assert conform(tmp_path / f"many{suffix}").visual.frames == 48
    assert isinstance(read_media(tmp_path / f"one{suffix}", "It"), Picture)


def test_the_content_tells_the_kind_and_not_the_name(tmp_path):
    path = write_video(tmp_path / "a.mp4", footage(5)).rename(tmp_path / "a.png")
    assert isinstance(read_media(path, "It"), Video)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.mp4", "ffconcat version 1.0\nfile real.ts\n"),
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n"),
        ("a.mp4", "<!DOCTYPE html><html>Sign in</html>"),
        ("a.mp4", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
        ("a.mp4", ""),
    ],
)
def test_what_only_poses_as_a_video_is_refused(tmp_path, name, content):
    write_video(tmp_path / "real.ts", footage(24))
    (tmp_path / name).write_text(content)
    with pytest.raises(H3Error, match=rf"The video: .*{name} is (not a picture, video or sound|damaged)"):
        read_media(tmp_path / name, "The video")


@pytest.mark.parametrize("share", [0.3, 0.55, 0.8])
@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", None), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", None)]
)
def test_a_truncated_video_never_passes_silently(tmp_path, name, options, share):
    path = write_video(tmp_path / name, footage(96), sound=tone(4), options=options)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    try:
        told = " ".join(conform(path).notes)
    except H3Error as error:
        told = str(error)
    assert "cut short" in told or "unfinished download" in told


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in tmp_path / "gone.mp4", tmp_path:
        with pytest.raises(H3Error, match="The video: cannot read"):
            read_media(path, "The video")


@pytest.mark.parametrize("start", [-1, 2, 500, float("nan"), float("inf")])
def test_a_start_outside_the_video_is_refused(tmp_path, start):
    with pytest.raises(H3Error, match=f"{start:g} s"):
        conform(write_video(tmp_path / "a.mp4", footage(48)), start)


def test_a_file_that_changed_after_planning_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", footage(24))
    excerpt = Excerpt(read_media(path, "The video"), 24, Canvas(96, 64), Fit.STRETCH)
    write_video(path, footage(24, seed=1))
    os.utime(path, (1, 1))
    with pytest.raises(H3Error, match="has changed since it was loaded"):
        list(excerpt.read())
