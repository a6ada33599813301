"""Encodes a shot's media with any H3 VAEs: pictures, videos and sounds as conditions, and its soundtrack."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ...base.reporting import Progress, no_progress
from ...diffusion.geometry import SAMPLES_PER_LATENT, Canvas, ClipShape, grid_floor
from ...diffusion.latents import Condition, Latents
from ...media.pictures import Picture
from ...media.video import Excerpt
from ...request.shot import Shot
from ...weights.upscaler import UpscalerPart
from ..deliver.decoding import DecodeFrames

# [frames, height, width, 3] as 8-bit levels, to a normalised latent, or H3-Image's `Condition.posterior`.
EncodeFrames = Callable[[Tensor], Tensor]
# [2, samples] at 32 kHz, a whole number of latents long, to a normalised latent.
EncodeSound = Callable[[Tensor], Tensor]
# Runs a latent upscaler, from a video latent to that of a larger canvas.
Upscale = Callable[[UpscalerPart, Tensor, Canvas, Progress], Tensor]


class ShapeEncoder:
    """A dry run's video encoder, which looks only at the frames' count and size, so that none need be read."""

    def __init__(self, encode: Callable[[int, int, int], Tensor]) -> None:
        self.of_shape = encode  # from the count, the height and the width

    def __call__(self, frames: Tensor) -> Tensor:
        return self.of_shape(*frames.shape[:3])


class Vaes(NamedTuple):
    """The functions of the video and audio VAEs, ours or ComfyUI's, that encode media for sampling."""

    encode_frames: EncodeFrames
    encode_sound: EncodeSound
    decode_frames: DecodeFrames
    watch: Callable[[str], Progress] = lambda stage: no_progress
    upscale: Upscale | None = None


def encode_conditions(
    shot: Shot, encode_frames: EncodeFrames, encode_sound: EncodeSound, progress: Progress = no_progress
) -> list[Condition]:
    """Encodes the shot's media as conditions, with one video's frames in memory at a time."""
    conditions = []
    for item in shot.media:
        video = audio = None
        if item.visual is not None:
            video = encode_visual(encode_frames, item.visual)
        if item.sound is not None:  # padded here, because a stock VAE would crop both ends instead
            padding = -len(item.sound) % SAMPLES_PER_LATENT
            audio = encode_sound(F.pad(torch.from_numpy(item.sound.samples), (0, padding)))
        if video is not None and shot.shape.is_picture:
            conditions.append(Condition.sampled(video, noise=0))
        else:
            conditions.append(Condition(video, audio, item.frame))
        progress(len(conditions), len(shot.media))
    return conditions


def with_small_pictures(shot: Shot, conditions: Sequence[Condition], encode: EncodeFrames) -> list[Condition]:
    """Encodes a shot's keyframes and references again at half size, for the steps at low resolution.

    A reference becomes smaller only if its size follows the canvas.
    """
    small = ClipShape(shot.shape.canvas.halved(), shot.shape.frames)
    anchored = len(shot.media) - len(shot.references)
    pictures = []
    for index, (item, condition) in enumerate(zip(shot.media, conditions, strict=True)):
        if item.visual is not None and index < anchored:  # from the fitted picture, so both are cropped alike
            condition = replace(condition, small=encode_visual(encode, item.visual, small.canvas))
        elif item.visual is not None:
            smaller = shot.references[index - anchored].conform(small)
            if smaller.visual is not None and smaller.rows < item.rows:
                condition = replace(condition, small=encode_visual(encode, smaller.visual))
        pictures.append(condition)
    return pictures


def encode_visual(encode: EncodeFrames, visual: Picture | Excerpt, canvas: Canvas | None = None) -> Tensor:
    """Reads and encodes a picture or a video's excerpt, scaled to any `canvas`."""
    if isinstance(encode, ShapeEncoder) and isinstance(visual, Excerpt):
        size = canvas or visual.canvas
        return encode.of_shape(grid_floor(visual.frames), size.height, size.width)
    levels = visual_levels(visual)
    if canvas is not None:
        levels = torch.from_numpy(np.stack([scaled_levels(frame, canvas) for frame in levels.numpy()]))
    return encode(levels)


def scaled_levels(levels: NDArray[np.uint8], canvas: Canvas) -> NDArray[np.uint8]:
    """Scales one frame of [height, width, 3] to a canvas."""
    return np.asarray(Image.fromarray(levels).resize((canvas.width, canvas.height), Image.Resampling.LANCZOS))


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
    """Returns the empty latents that a clip is sampled into, with its part of any soundtrack filled in."""
    latents, samples = Latents.empty(shot.shape), shot.held_sound
    if samples is None:
        return latents
    return latents._replace(audio=clip_sound(samples, shot.shape, encode_sound))


def clip_sound(samples: NDArray[np.float32], shape: ClipShape, encode: EncodeSound) -> Tensor:
    """Encodes sound, cut or padded to a clip's own number of latents."""
    padding = shape.audio_latent[-1] * SAMPLES_PER_LATENT - samples.shape[1]
    return encode(F.pad(torch.from_numpy(samples), (0, padding))).float()
