"""Encodes a shot's media with any H3 VAEs: pictures, videos and sounds as conditions, and its soundtrack."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ...base.reporting import Progress, no_progress
from ...diffusion.geometry import SAMPLES_PER_LATENT, ClipShape, grid_floor
from ...diffusion.latents import Condition, Latents
from ...media.pictures import Picture
from ...media.video import Excerpt
from ...request.shot import Shot
from ..deliver.decoding import DecodeFrames

# [frames, height, width, 3] as 8-bit levels, to a normalised latent.
EncodeFrames = Callable[[Tensor], Tensor]
# [2, samples] at 32 kHz, a whole number of latents long, to a normalised latent.
EncodeSound = Callable[[Tensor], Tensor]


class Vaes(NamedTuple):
    """The VAEs, ours or a host's, as the functions that ready a shot for sampling."""

    encode_frames: EncodeFrames
    encode_sound: EncodeSound
    decode_frames: DecodeFrames
    watch: Callable[[str], Progress] = lambda stage: no_progress


def encode_conditions(
    shot: Shot, encode_frames: EncodeFrames, encode_sound: EncodeSound, progress: Progress = no_progress
) -> list[Condition]:
    """Encodes the shot's media as conditions, with one video's frames in memory at a time."""
    conditions = []
    for item in shot.media:
        video = audio = None
        if item.visual is not None:
            video = encode_frames(visual_levels(item.visual))
        if item.sound is not None:  # padded here, because a stock VAE would crop both ends instead
            padding = -len(item.sound) % SAMPLES_PER_LATENT
            audio = encode_sound(F.pad(torch.from_numpy(item.sound.samples), (0, padding)))
        conditions.append(Condition(video, audio, item.frame))
        progress(len(conditions), len(shot.media))
    return conditions


def visual_levels(visual: Picture | Excerpt) -> Tensor:
    """Reads a picture or a video's excerpt as [frames, height, width, 3] in 8-bit levels."""
    if isinstance(visual, Picture):
        return torch.from_numpy(np.array(visual.image))[None]
    excerpt = replace(visual, frames=grid_floor(visual.frames))
    frames = np.empty((excerpt.frames, excerpt.canvas.height, excerpt.canvas.width, 3), np.uint8)
    for index, image in enumerate(excerpt.read()):
        frames[index] = np.asarray(image)
    return torch.from_numpy(frames)


def unsampled(shot: Shot, encode_sound: EncodeSound) -> Latents:
    """Returns a shot's latents before sampling: empty, but for its part of any soundtrack."""
    latents, samples = Latents.empty(shot.shape), shot.held_sound
    if samples is None:
        return latents
    return latents._replace(audio=clip_sound(samples, shot.shape, encode_sound))


def clip_sound(samples: NDArray[np.float32], shape: ClipShape, encode: EncodeSound) -> Tensor:
    """Encodes sound, cut or padded to a clip's own number of latents."""
    padding = shape.audio_latent[-1] * SAMPLES_PER_LATENT - samples.shape[1]
    return encode(F.pad(torch.from_numpy(samples), (0, padding))).float()
