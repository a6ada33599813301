"""Crop Video before a reference, a guide or Extend. Newer hosts keep the crop beside the file's name."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from comfyui_h3.harness.media_files import LOSSLESS, footage, write_video
from support.compare import told
from support.stages import call

pytestmark = pytest.mark.usefixtures("comfyui")

FRAMES = footage(22, 128, 96)
CROP = 40, 20, 64, 32


def loaded(path, **edits):
    """The VIDEO with the private fields that ComfyUI 0.45's `as_cropped` leaves."""
    from comfy_api.latest import InputImpl

    video = InputImpl.VideoFromFile(str(path))
    vars(video).update({f"_VideoFromFile__{name}": value for name, value in edits.items()})
    return video


def first_frame(video):
    from comfyui_h3.nodes.host.media import to_video

    return np.asarray(next(to_video(video, "Video").frames(Fraction(0), print)).load().image)


@pytest.mark.parametrize("node", ["shot.AddReference", "shot.AddGuide", "placements.Extend"])
def test_the_nodes_see_only_the_cropped_part(tmp_path, node):
    def seen(video):
        shot = call("shot.NewShot", width=64, height=32, num_frames=39, allow_untrained_length=True)[0]
        result = call(node, shot=shot, video=video)
        shot = result[0]
        (item,) = shot.media or shot.placement.pieces(shot.shape.canvas, shot.guide_fit)
        return np.stack([*item.visual.read()]), result.ui["notes"]

    whole = write_video(tmp_path / "whole.mkv", FRAMES, **LOSSLESS)
    part = write_video(tmp_path / "part.mkv", np.ascontiguousarray(FRAMES[:, 20:52, 40:104]), **LOSSLESS)
    frames, notes = seen(loaded(whole, crop=CROP))
    assert np.array_equal(frames, seen(loaded(part, crop=None))[0])
    assert not np.array_equal(frames, seen(loaded(whole))[0])
    assert told(notes, "cropped to 64×32")


def test_a_crop_is_measured_on_the_upright_picture(tmp_path):
    path = write_video(
        tmp_path / "phone.mov",
        FRAMES,
        codec="png",
        pixels="rgb24",
        rotation=90,
    )
    assert np.array_equal(first_frame(loaded(path, crop=(8, 70, 64, 32))), np.rot90(FRAMES[0])[70:102, 8:72])


def test_a_crop_is_measured_in_stored_pixels(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "wide.mp4", FRAMES, prepare=widen)
    assert np.array_equal(first_frame(loaded(path, crop=CROP)), first_frame(loaded(path))[20:52, 80:208])


def test_an_edit_that_we_do_not_know_is_left_to_the_host(tmp_path):
    video = loaded(write_video(tmp_path / "whole.mkv", FRAMES, **LOSSLESS), operations=[("invert",)])
    parts = video.get_components()
    parts.images = 1 - torch.from_numpy(FRAMES) / 255
    video.get_components = lambda: parts
    assert np.array_equal(first_frame(video), 255 - FRAMES[0])
