"""A widened video has new margins, and all of its own pixels and sound, as ffmpeg reads the written file."""

import numpy as np
import pytest

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import Canvas
from comfyui_h3.h3.media.files import to_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.margins import Margins
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.h3.pipeline.placements.edit_plan import Editing
from comfyui_h3.h3.pipeline.placements.widening import Widening
from comfyui_h3.h3.request.edit import video_source
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.harness.colour_files import write_coded
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, hiss, write_video
from support import ffprobe
from support.command import h3, refusal
from support.stand_in_vaes import delivered

SMALL = {"num_frames": 22, "allow_untrained_length": True, "steps": 1, "callback": lambda event: None}
FLAGS = "--prompt=Rain.", "--frames=22", "--allow-untrained-length", "--steps=1"


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


@pytest.fixture(scope="module")
def upright(tmp_path_factory):
    """36×64 in lossless 4:2:0 at 25 fps, longer than one window, with sound at 48 kHz."""
    path, sound = tmp_path_factory.mktemp("upright") / "upright.mkv", hiss(48_000)
    return write_video(
        path, footage(25, 36, 64), 25, codec="ffv1", sound=sound, sound_rate=48_000, sound_codec="flac"
    )


def planes(path, left=0, width="iw"):
    return ffprobe.ffmpeg("-i", path, "-vf", f"crop={width}:ih:{left}:0", "-an", "-f", "rawvideo", "-")


def test_9_to_16_becomes_16_to_9_with_every_source_pixel_and_sample(tiny, upright, tmp_path):
    result = h3("edit", upright, "--widen=16:9", *FLAGS, "--model", tiny, "-o", path := tmp_path / "wide.mkv")
    (picture,) = ffprobe.streams(path, "video")
    assert (picture["width"], picture["height"], picture["r_frame_rate"]) == (112, 64, "25/1")
    assert planes(path, 38, 36) == planes(upright) != planes(path, 36, 36)
    assert np.array_equal(ffprobe.samples(path), ffprobe.samples(upright))
    frames = ffprobe.frames(path)
    assert min(frames[:, :, :38].std(), frames[:, :, -38:].std()) > 5
    assert result["edit"]["widen"] == "16:9" and any("36×64 becomes 112×64" in line for line in result["notes"])


def test_a_video_of_odd_size_becomes_taller_around_its_own_pixels(pipe, tmp_path):
    source = footage(5, 61, 33)
    clip = pipe.edit((source, 30), "Rain.", widen="2:3", **SMALL)
    clip.save(path := tmp_path / "tall.mkv")
    assert (clip.width, clip.height, clip.fps) == (61, 93, 30) and not ffprobe.streams(path, "audio")
    assert np.array_equal(ffprobe.frames(path, "rgb48le")[:, 30:63], source.astype(np.uint16) * 257)
    assert np.array_equal(np.stack([*clip.frames()])[:, 30:63], source)


def test_a_video_that_changes_its_size_on_the_way_keeps_its_first(pipe, tmp_path):
    for side, level in (32, 60), (48, 180):
        write_video(tmp_path / f"{side}.mp4", np.full((3, side, side, 3), level, np.uint8), 24)
    (parts := tmp_path / "parts.txt").write_text("file 32.mp4\nfile 48.mp4\n", encoding="utf-8")
    ffprobe.ffmpeg("-f", "concat", "-i", parts, "-c", "copy", source := tmp_path / "call.mp4")
    delivered(pipe.edit(source, "Rain.", widen="3:1", **SMALL)._film, path := tmp_path / "wide.mkv")
    middle = ffprobe.frames(path)[:, :, 32:64].astype(int)
    assert np.abs(middle - np.repeat([60, 180], 3)[:, None, None, None]).max() <= 3


@pytest.mark.parametrize(
    ("size", "shape", "result", "canvas"),
    [
        ((1080, 1920), "16:9", (3412, 1920), (1344, 768)),
        ((1920, 1080), "9:16", (1920, 3412), (768, 1344)),
        ((1440, 1080), "16:9", (1920, 1080), (1344, 768)),
        ((1920, 1080), "1.85:1", (2000, 1080), (1376, 736)),
    ],
)
def test_the_model_holds_exactly_the_rows_that_show_the_whole_source(size, shape, result, canvas):
    frame = np.zeros((size[1], size[0], 3), np.uint8)
    frame[:8] = frame[-8:] = frame[:, :8] = frame[:, -8:] = 255
    shot = plan_shot().placed(Widening(Editing(video_source(to_media([frame, frame], "It"))), shape))
    edit = shot.placement
    assert (edit.footage.size, shot.shape.canvas) == (result, Canvas(*canvas))
    seen = np.asarray(next(edit.source.pictures(0, 1, shot.shape.canvas, False)))[..., 0]
    is_held = (edit.rows == 0).all(0).repeat(32, 0).repeat(32, 1)
    held = seen[is_held.any(1)][:, is_held.any(0)]
    assert (
        min(edge.min() for edge in (held[0], held[-1], held[:, 0], held[:, -1])) > 200 > held[9:-9, 9:-9].max()
    )
    assert abs(held.shape[1] * size[1] / (held.shape[0] * size[0]) - 1) < 0.07


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_the_margins_meet_the_source_in_its_own_colours(kind):
    """The model's copy of a plain sky is six levels off, which would show as a line."""
    own, scale = np.full((128, 72, 3), 120, np.uint8), np.iinfo(kind).max // 255
    made = np.full((64, 128, 3), 126 * scale, kind)
    line = Margins((72, 128), 78, False, Canvas(128, 64)).around(made, own)[64, :, 0] / scale
    line[78:150] = 120
    assert np.abs(np.diff(line)).max() <= 1 and line[0] == line[-1] == 126


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"widen": "9:16"}, "9:16 already"),
        ({"widen": "wide"}, "not an aspect ratio"),
        ({"widen": "16:9", "start": 0.2, "loop": True}, "Remove the range and loop"),
        ({"widen": "16:9", "keep": "picture"}, "Remove keep"),
        ({"widen": "16:9", "denoise": 0.5}, "Set it to 1"),
        ({"widen": "16:9", "width": 96, "height": 96}, "is not 16:9"),
        ({"widen": "1:1"}, "Give a width of 96 or more"),
        ({"fit": "pad"}, "--widen 16:9"),
    ],
)
def test_what_cannot_be_widened_is_refused(pipe, upright, keywords, words):
    with pytest.raises(H3Error, match=words):
        pipe.edit(upright, "Rain.", **SMALL | keywords)


def test_latents_are_refused_with_the_way_to_widen_them(tiny, tmp_path):
    save_film(Film((Segment(random_latents()),)), latents := tmp_path / "one.h3latent")
    message = refusal("edit", latents, "--widen=21:9", *FLAGS, "--model", tiny, "-o", tmp_path / "wide.mp4")
    assert "h3 decode LATENTS -o clip.mkv" in message


def test_hdr_stays_hdr_with_its_own_levels(pipe, tmp_path):
    ramp = np.linspace(0.4, 0.45, 32)[:, None] * np.ones((64, 1, 3))
    source = write_coded(tmp_path / "hdr.mp4", ramp, 9, (9, 9, 18), 10)
    pipe.edit(source, "Rain.", widen="3:2", **SMALL).save(path := tmp_path / "wide.mkv")
    assert ffprobe.streams(path, "video")[0]["color_transfer"] == "arib-std-b67"
    own, wide = (ffprobe.frames(file, "rgb48le").astype(int) for file in (source, path))
    assert np.abs(wide[:, :, 32:64] - own).max() < 257  # one level of 8 bits, between two conversions from YUV
