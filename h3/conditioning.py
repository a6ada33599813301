"""A shot's media as the conditions that the DiT sees."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from .conformed import Conformed
from .geometry import SAMPLES_PER_LATENT, grid_floor
from .latents import Condition
from .media.pictures import Picture
from .media.video import Excerpt
from .progress import Progress, unwatched
from .shot import Shot

# [frames, height, width, 3], as 8-bit levels or as floats in 0 to 1, to a normalised latent.
EncodeFrames = Callable[[Tensor], Tensor]
# [2, samples] at 32 kHz, a whole number of latents long, to a normalised latent.
EncodeSound = Callable[[Tensor], Tensor]


def as_frames(image: Image) -> Tensor:
    return torch.from_numpy(np.array(image))[None] / 255


def encode_conditions(
    shot: Shot,
    encode_frames: EncodeFrames,
    encode_sound: EncodeSound | None = None,
    progress: Progress = unwatched,
) -> list[Condition]:
    """One video's frames are in memory at a time. Only a shot with sound needs `encode_sound`."""
    conditions = []
    for item in shot.media:
        video = None if item.visual is None else encode_frames(_frames(item.visual))
        conditions.append(Condition(video, _encode_sound(item, encode_sound), item.frame))
        progress(len(conditions), len(shot.media))
    return conditions


def _frames(visual: Picture | Excerpt) -> Tensor:
    if isinstance(visual, Picture):
        return as_frames(visual.image)
    excerpt = replace(visual, frames=grid_floor(visual.frames))
    frames = np.empty((excerpt.frames, excerpt.canvas.height, excerpt.canvas.width, 3), np.uint8)
    for index, image in enumerate(excerpt.read()):
        frames[index] = image
    return torch.from_numpy(frames)


def _encode_sound(item: Conformed, encode: EncodeSound | None) -> Tensor | None:
    if item.sound is None:
        return None
    assert encode is not None
    # Padded here, because a stock VAE would crop both ends instead.
    return encode(F.pad(torch.from_numpy(item.sound.samples), (0, -len(item.sound) % SAMPLES_PER_LATENT)))
