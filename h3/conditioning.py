"""A shot's media as the conditions that the DiT sees."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from .geometry import SAMPLES_PER_LATENT, grid_floor
from .latents import Condition
from .media.pictures import Picture
from .media.sound import Sound
from .media.video import Excerpt
from .progress import Progress, unwatched
from .shot import Shot

# [frames, height, width, 3] as 8-bit levels, to a normalised latent.
EncodeFrames = Callable[[Tensor], Tensor]
# [2, samples] at 32 kHz, a whole number of latents long, to a normalised latent.
EncodeSound = Callable[[Tensor], Tensor]


def as_frames(*images: Image) -> Tensor:
    """[frames, height, width, 3] in 0 to 1."""
    return torch.from_numpy(np.array(images)) / 255


def encode_conditions(
    shot: Shot,
    encode_frames: EncodeFrames,
    encode_sound: EncodeSound,
    progress: Progress = unwatched,
) -> list[Condition]:
    """One video's frames are in memory at a time."""
    conditions = []
    for item in shot.media:
        video = None if item.visual is None else encode_frames(visual_levels(item.visual))
        audio = None if item.sound is None else encode_sound(_samples(item.sound))
        conditions.append(Condition(video, audio, item.frame))
        progress(len(conditions), len(shot.media))
    return conditions


def visual_levels(visual: Picture | Excerpt) -> Tensor:
    if isinstance(visual, Picture):
        return torch.from_numpy(np.array(visual.image))[None]
    excerpt = replace(visual, frames=grid_floor(visual.frames))
    frames = np.empty((excerpt.frames, excerpt.canvas.height, excerpt.canvas.width, 3), np.uint8)
    for index, image in enumerate(excerpt.read()):
        frames[index] = np.asarray(image)
    return torch.from_numpy(frames)


def _samples(sound: Sound) -> Tensor:
    # Padded here, because a stock VAE would crop both ends instead.
    return F.pad(torch.from_numpy(sound.samples), (0, -len(sound) % SAMPLES_PER_LATENT))
