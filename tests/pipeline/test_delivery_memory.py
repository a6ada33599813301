"""Memory does not grow with a film's length, in any format. The decoders are stand-ins."""

import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import psutil
import pytest

from comfyui_h3.h3.base.memory import releasing_memory
from comfyui_h3.h3.media.files import to_media
from comfyui_h3.h3.media.footage import Footage
from comfyui_h3.harness.films import random_film
from support.stand_in_vaes import delivered, draw

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="relies on glibc's trimming"),
]

SETTLED, LAST = 7, 24  # windows: after each encoder's lookahead is full, and 289 frames later
FILM = random_film(320, 192, 17 * LAST + 5)
ALL_FRAMES = (LAST - SETTLED) * 17 * 320 * 192 * 1.5  # bytes, in their smallest form


def growth(path, codec=None, hoards=False, film=FILM, **conversion):
    resident, hoard = [], []

    def decode(latent):
        with releasing_memory("", latent.device, lambda line: None):
            pixels = draw(latent)
            hoard.append(hoards and (pixels[:17] * 255).byte())
        resident.append(psutil.Process().memory_info().rss)
        return pixels

    delivered(film, path, decode, codec, **conversion)
    # Frames wait for a slow encoder, up to a group of them, so each end is the most of a few windows.
    grown = max(resident[-3:]) - max(resident[SETTLED - 3 : SETTLED])
    print(f"{path.name} {codec or ''}: {grown / 1e6:+.1f} MB, where the frames are {ALL_FRAMES / 1e6:.0f} MB")
    return grown


@pytest.mark.parametrize("name", ["a.mp4", "hevc.mp4", "a.mov", "a.mkv", "a.webm", "%d.png"])
def test_it_stays_flat(tmp_path, name):
    assert growth(tmp_path / name, "hevc" if name == "hevc.mp4" else None) < ALL_FRAMES / 3


def test_it_stays_flat_over_a_video(tmp_path):
    video = to_media(np.zeros((24, 192, 320, 3), np.uint8), "It")
    footage = Footage(video, Fraction(1), (320, 192), Fraction(0), sounds=((1, np.inf),), extends=True)
    assert growth(tmp_path / "extended.mov", film=replace(FILM, footage=footage)) < ALL_FRAMES / 3


@pytest.mark.parametrize(("name", "fps"), [("a.mov", 25), ("a.otio", None)])
def test_it_stays_flat_at_another_size_rate_and_loudness(tmp_path, name, fps):
    assert growth(tmp_path / name, size="360x202", fps=fps, loudness=-14) < ALL_FRAMES / 3


def test_kept_frames_would_show(tmp_path):
    assert growth(tmp_path / "a.mp4", hoards=True) > ALL_FRAMES
