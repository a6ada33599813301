"""Every form in which Python users hold a picture, a video or a sound gives the same media."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.files import to_media, to_picture
from comfyui_h3.h3.media.sound import read_sound
from comfyui_h3.h3.media.video import survey
from comfyui_h3.harness.media_files import tone
from comfyui_h3.harness.pictures import picture

PIXELS = np.array(picture(48, 32))
TENSOR = torch.from_numpy(PIXELS)


@pytest.mark.parametrize(
    "given",
    [
        Image.fromarray(PIXELS),
        Image.fromarray(PIXELS).convert("RGBA"),
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.uint16) * 257,
        PIXELS[..., ::-1].copy()[..., ::-1],
        TENSOR.permute(2, 0, 1),
        (TENSOR.permute(2, 0, 1)[None] / 255).requires_grad_(),
        (TENSOR[None] / 255).half(),
        [PIXELS],
    ],
    ids=lambda given: f"{type(given).__name__} {getattr(given, 'dtype', '')}",
)
def test_a_picture(given):
    assert np.array_equal(to_media(given, "It").image, PIXELS)


def test_a_grey_picture_and_a_photo_that_is_stored_on_its_side(tmp_path):
    assert np.array_equal(to_picture(PIXELS[..., 0], "It").image, PIXELS[..., [0, 0, 0]])
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    upright = to_picture(Image.open(tmp_path / "a.png"), "It")
    assert np.array_equal(upright.image, PIXELS) and upright.notes == to_picture(tmp_path / "a.png", "It").notes


@pytest.mark.parametrize(
    ("given", "frames"),
    [
        ([Image.fromarray(PIXELS)] * 6, 6),
        (np.stack([PIXELS] * 6), 6),
        ((TENSOR.permute(2, 0, 1).expand(6, -1, -1, -1), 12), 12),
        (([PIXELS] * 10, 29.97), 8),
    ],
    ids=["images", "array", "tensor at 12 fps", "arrays at 29.97 fps"],
)
def test_a_video(given, frames):
    first, count = survey(to_media(given, "It"), 100)
    assert np.array_equal(first.image, PIXELS) and count == frames


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.transpose,
        torch.from_numpy,
        lambda s: torch.from_numpy(s)[None],
        lambda s: np.int16(s * 2**15),
    ],
    ids=["channels first", "channels last", "tensor", "batch of one", "int16"],
)
def test_a_sound(form):
    assert np.allclose(
        read_sound(to_media((form(tone(0.1)), 32_000), "It"), 10**6).samples, tone(0.1), atol=2**-15
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (PIXELS.astype(np.float32), "Give floats from 0 to 1, or uint8"),
        (PIXELS.astype(np.int64), "Give floats from 0 to 1, or uint8"),
        (PIXELS / 127.5 - 1, "Give floats from 0 to 1, or uint8"),
        (PIXELS * np.nan, "NaN"),
        (tone(0.1), r"A sound is \(samples, rate\)"),
        (tone(0.1)[0], r"A sound is \(samples, rate\)"),
        ((tone(0.1), 32), "sample rate of 32 Hz"),
        ((tone(0.1) * 2**15, 32_000), "floats from -1 to 1"),
        ((np.int64(tone(0.1) * 2**15), 32_000), "floats from -1 to 1"),
        (([PIXELS] * 6, 0), "frame rate of 0"),
        (("a.mp4", 1.5), "Trim"),
        (b"bytes", "Give a path, a PIL image"),
        (None, "Give a path, a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_be_misread_is_refused(given, words):
    with pytest.raises(H3Error, match=words):
        to_media(given, "It")
