"""Clean clips with the statistics of real pictures, and H3's typical faults to put on them."""

from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from comfyui_h3.h3.models.vae.video import tile_starts

KINDS = ("landscape", "foliage", "shapes", "night", "sky", "letterbox")


def _texture(rng, width, height, slope):
    """Noise whose amplitude falls with frequency, as in photographs."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 0.004
    field = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(height, width))) / frequency**slope, (height, width))
    return ((field - field.mean()) / field.std())[..., None] * rng.uniform(0.7, 1.3, 3)


def _shapes(rng, width, height):
    image = Image.new("RGB", (width, height), (150, 140, 120))
    for index in range(40):
        x, y, w, h = rng.integers(0, [width, height, width // 4, height // 4]).tolist()
        draw = ImageDraw.Draw(image).rectangle if index % 2 else ImageDraw.Draw(image).ellipse
        draw((x, y, x + w, y + h), tuple(rng.integers(30, 226, 3).tolist()))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(0.8))) + 1.5 * _texture(rng, width, height, 0.8)


def scene(kind="landscape", width=448, height=288, frames=6, seed=0, pan=3):
    """Frames of [height, width, 3] in float levels. A landscape's steps are about 1.5, as in H3's clips."""
    rng, wide = np.random.default_rng(seed), width + pan * frames
    world = {
        "foliage": lambda: 110 + 35 * _texture(rng, wide, height, 0.9),
        "shapes": lambda: _shapes(rng, wide, height),
        "night": lambda: 12 + 9 * _texture(rng, wide, height, 1.6),
        "sky": lambda: np.linspace(150, 190, height)[:, None, None] + _texture(rng, wide, height, 2.5),
    }.get(kind, lambda: 125 + 35 * _texture(rng, wide, height, 2.1))()
    clip = np.stack([world[:, pan * index :][:, :width] for index in range(frames)])
    if kind == "letterbox":  # with its edges on cell borders
        clip[:, :32] = clip[:, -32:] = 0
    return clip


def _offsets(clip, rows, columns, sd, seed):
    rng, clip = np.random.default_rng(seed), clip.copy()
    for top, bottom in pairwise([*rows, None]):
        for left, right in pairwise([*columns, None]):
            clip[:, top:bottom, left:right] += rng.normal(0, sd, (len(clip), 1, 1, 1))
    return clip


def with_cell_offsets(clip, sd=2, seed=0):
    return _offsets(clip, *(range(0, side, 16) for side in clip.shape[1:3]), sd, seed)


def with_tile_offsets(clip, sd=4, seed=0, misplaced=0):
    starts = ([16 * (start + misplaced) for start in tile_starts(side // 16)] for side in clip.shape[1:3])
    return _offsets(clip, *starts, sd, seed)


def levels(clip):
    return clip.round().clip(0, 255).astype(np.uint8)


def tone(samples, amplitude=0.25):
    """Stereo at 32 kHz, cut off at full scale."""
    wave = amplitude * np.sin(2 * np.pi * 440 * np.arange(samples) / 32_000)
    return np.stack([wave, -wave]).clip(-1, 1).astype(np.float32)
