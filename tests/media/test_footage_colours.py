"""An edit is of one piece with what it keeps, whatever the source's colour standard or scan."""

from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import no_progress
from comfyui_h3.h3.diffusion.geometry import samples_in
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.footage import Footage
from comfyui_h3.h3.media.footage_writer import write_footage
from comfyui_h3.harness.colour_files import BT2020, HLG, P3, PQ, encoded, write_coded
from comfyui_h3.harness.media_files import combed, write_interlaced

GREEN, FRAMES = np.array((40, 180, 60)), 5


def pictures(video):
    return np.stack([frame.load().image for frame in video.frames(Fraction(0), print)])


def repainted(path):
    """Its left half replaced by what the model saw there: the file that results, and the notes."""
    video, file, notes = read_media(path, "It"), BytesIO(), []
    seen = pictures(video)
    rows = np.broadcast_to(np.array([1, 0], np.uint8), (2, 1, 2))
    footage = Footage(video, Fraction(FRAMES, 24), (seen.shape[2], seen.shape[1]), Fraction(0), rows)
    silence = np.zeros((2, samples_in(FRAMES)), np.float32)
    settings = {"crf": 4, "tags": {}, "progress": no_progress, "note": notes.append}
    write_footage(file, footage, lambda first: iter(seen[first:]), FRAMES, silence, **settings)
    return file, " ".join(notes)


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [
        ((32, 64), BT2020, (BT2020, BT2020, PQ)),
        ((32, 64), BT2020, (BT2020, BT2020, HLG)),
        ((32, 64), 1, (1, P3, 1)),
        ((640, 160), 1, (2, 2, 2)),
    ],
    ids=["PQ", "HLG", "P3", "untagged HD"],
)
def test_edited_and_kept_pixels_show_the_same_colour(tmp_path, size, matrix, tags):
    is_tagged = tags[1] != 2
    colour = encoded((GREEN / 255) ** 2.4, *tags[1:]) if is_tagged else GREEN / 255
    path = write_coded(tmp_path / "a.mp4", np.full((*size, 3), colour), matrix, tags, 10 if is_tagged else 8)
    file, notes = repainted(path)
    result = pictures(read_media(file, "It"))
    edited, kept = result[:, :, 4], result[:, :, -4]
    assert np.abs(edited - GREEN).max() <= 3 >= np.abs(kept - GREEN).max()
    assert ("written as SDR" in notes) == is_tagged
    with av.open(BytesIO(file.getvalue())) as container:
        written = container.streams.video[0].codec_context
        assert (written.colorspace, written.color_primaries, written.color_trc) in [(1, 1, 1), (1, 2, 2)]


def test_what_is_kept_of_an_interlaced_video_is_deinterlaced_too(tmp_path):
    stored, fields = combed(FRAMES)
    file, _ = repainted(write_interlaced(tmp_path / "a.mp4", stored))
    with av.open(BytesIO(file.getvalue())) as container:
        frames = list(container.decode(video=0))
    assert not any(frame.interlaced_frame for frame in frames)
    result = np.stack([frame.to_ndarray(format="rgb24") for frame in frames]).astype(int)
    for half in np.s_[:, :, :48], np.s_[:, :, 48:]:
        assert np.abs(result - fields)[half].mean() < 2
        assert np.abs(stored.astype(int) - fields)[half].mean() > 10
