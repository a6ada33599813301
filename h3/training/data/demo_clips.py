"""Draws the demo model's world: one object crosses a dark picture, with a tone that follows it.

The pitch rises with the object's height, and the tone's stereo position is the object's. A path is
[frames, 2]: the object's x and y, each from 0 to 1 over the room that it has. A `scale` multiplies the
sides of the picture and of the object, whose edge stays as many pixels wide.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...base.writing import make_folder, whole_file
from ...diffusion.geometry import FPS, SAMPLE_RATE, samples_in
from ...media.writer import write_frames
from ...weights.demo import CANVAS, DIRECTIONS, HEIGHT, WIDTH

BACKGROUND = 0.10, 0.11, 0.16
RADIUS = 15  # pixels
SPEED = 1 / 120  # of the room, in each frame
# Multiples of 40 Hz, which repeat exactly in every sound latent. Between two, both sound.
TONES = tuple(range(320, 881, 80))
LOUDNESS = 0.4
_EDGE = 3  # pixels over which the object fades into the background
_WEAVE_STEP = 4 / 255
_BOX_SIDE = 0.87  # of a ball's diameter, for the same area
# The clips to fine-tune on show a thing that the demo model has never seen.
WORD, COLOUR = "zib", (0.90, 0.20, 0.90)  # a magenta ball
CLIPS, CLIP_FRAMES = 16, 39


def start_of(direction: str, generator: np.random.Generator) -> Tensor:
    """Picks a random start for the object, near the side that it moves away from, in any lane."""
    lead, lane = 0.1 * generator.random(), generator.random()
    return torch.tensor([{1: lead, -1: 1 - lead, 0: lane}[step] for step in DIRECTIONS[direction]])


def straight_path(start: Tensor, direction: str, frames: int) -> Tensor:
    """Returns the path of an object that moves at a steady speed until it meets the wall."""
    return (start + SPEED * torch.arange(frames)[:, None] * torch.tensor(DIRECTIONS[direction])).clamp(0, 1)


def centres(path: Tensor) -> Tensor:
    """Converts a path from fractions of the room to the object's centre in pixels."""
    return RADIUS + path * (torch.tensor([WIDTH, HEIGHT]) - 2 * RADIUS)


def coverage(shape: str, path: Tensor, pixel: int = 1, scale: int = 1) -> Tensor:
    """Returns how much of each pixel the object covers, as [frames, height, width].

    A larger `pixel` gives a coarser picture.
    """
    x, y = scale * centres(path).T[:, :, None, None]
    across = (torch.arange(pixel / 2, scale * WIDTH, pixel) - x).abs()
    down = (torch.arange(pixel / 2, scale * HEIGHT, pixel)[:, None] - y).abs()
    if shape == "box":
        inside = _BOX_SIDE * scale * RADIUS - torch.maximum(across, down)
    else:
        inside = scale * RADIUS - (across.square() + down.square()).sqrt_()
    return inside.div_(_EDGE).add_(0.5).clamp_(0, 1)


def weave(height: int, width: int) -> Tensor:
    """Returns a fine texture for every frame, with the same step between any two pixels and a mean of 0.

    The health meter weighs seams against a picture's own detail. Without any, the VAE's would seem large.
    """
    down, across = (((torch.arange(side) % 8) - 4).abs() - 2 for side in (height, width))
    return _WEAVE_STEP * (down[:, None] + across)


def draw(colour: Sequence[float], shape: str, path: Tensor, scale: int = 1) -> Tensor:
    """Draws the frames of an object on its path, as [frames, height, width, 3] in 0 to 1."""
    covered = coverage(shape, path, scale=scale)
    flat = torch.lerp(torch.tensor(BACKGROUND), torch.tensor(colour), covered[..., None])
    return (flat + weave(scale * HEIGHT, scale * WIDTH)[..., None]).clamp(0, 1)


def amplitudes(path: Tensor, seconds: Tensor) -> Tensor:
    """Returns each tone's amplitude at the given times along a path, as [tones, left and right, times]."""
    shown_at = (np.arange(len(path)) + 0.5) / FPS
    x, y = (torch.from_numpy(np.interp(seconds.numpy(), shown_at, axis.numpy())).float() for axis in path.T)
    pitches = (1 - ((1 - y) * (len(TONES) - 1) - torch.arange(len(TONES))[:, None]).abs()).clamp(min=0)
    right = 0.1 + 0.8 * x
    return LOUDNESS * pitches[:, None] * torch.stack([1 - right, right])


def play(path: Tensor) -> Tensor:
    """Synthesises the stereo sound that follows an object's path, as [2, samples]."""
    seconds = torch.arange(samples_in(len(path)), dtype=torch.float64) / SAMPLE_RATE
    waves = torch.sin(2 * math.pi * torch.tensor(TONES)[:, None, None] * seconds).float()
    return (amplitudes(path, seconds) * waves).sum(0)


def caption(direction: str) -> str:
    return f"A {WORD} moves {direction}."


def write_novel_clips(folder: Path) -> Path:
    """Writes the demo's fine-tuning clips that the folder lacks, each with its caption beside it."""
    make_folder(folder)
    for number in range(CLIPS):
        direction = list(DIRECTIONS)[number % len(DIRECTIONS)]
        clip = folder / f"{WORD}-{number + 1:02}.mp4"
        if not clip.exists():
            path = straight_path(start_of(direction, np.random.default_rng(number)), direction, CLIP_FRAMES)
            frames = (255 * draw(COLOUR, "ball", path)).round().byte().numpy()
            if not clip.with_suffix(".txt").exists():
                with whole_file(clip.with_suffix(".txt")) as file:
                    file.write(f"{caption(direction)}\n".encode())
            with whole_file(clip) as file:
                write_frames(file, CANVAS, frames, play(path).numpy())
    return folder
