"""Puts a finished film on a larger canvas, ready for the end of its schedule to be sampled again."""

from dataclasses import replace
from itertools import count

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..base.progress import Progress, no_progress
from ..diffusion.geometry import CELL, Canvas, frames_in
from ..diffusion.latents import Condition, Masks
from ..media.film import Film
from ..models.dit.network import Text
from .deliver.decoding import DecodeFrames, decode_frames, to_levels
from .encode.media import EncodeFrames
from .sample.passes import Take


def refining_take(film: Film, index: int, prompt: str, text: Text, conditions: list[Condition]) -> Take:
    """Returns the take for a clip's second pass. Its sound is held, and it follows the refined clip before."""
    segment = film.segments[index]
    masks = Masks.holding_sound(segment.latents)
    return Take(index, prompt, text, conditions, masks, awaits_ending=index > 0 and segment.continues)


def enlarge_film(
    film: Film,
    canvas: Canvas,
    decode: DecodeFrames,
    encode: EncodeFrames,
    progress: Progress,
    last: Tensor | None = None,
) -> Film:
    """Enlarges a film's latents to a canvas, a clip at a time. `last` replaces the last clip's video latent."""
    done, total = count(1), sum(segment.overlap for segment in film.segments) + film.frames
    segments, videos = [], [segment.latents.video for segment in film.segments]
    videos[-1] = videos[-1] if last is None else last
    for segment, own in zip(film.segments, videos, strict=True):
        video = enlarge(own, canvas, decode, encode, lambda *_: progress(next(done), total))
        segments.append(replace(segment, latents=segment.latents._replace(video=video).to("cpu")))
    return replace(film, segments=tuple(segments))


def enlarge(
    video: Tensor, canvas: Canvas, decode: DecodeFrames, encode: EncodeFrames, progress: Progress = no_progress
) -> Tensor:
    """Resizes a video latent through pixels: a mean of two cells is not the latent of what lies between."""
    if video.shape[-2:] == (canvas.height // CELL, canvas.width // CELL):
        return video
    levels = np.empty((frames_in(video.shape[2]), canvas.height, canvas.width, 3), np.uint8)
    for index, frame in enumerate(decode_frames(decode, video)):
        image = Image.fromarray(to_levels(frame).numpy())
        levels[index] = np.asarray(image.resize((canvas.width, canvas.height), Image.Resampling.LANCZOS))
        progress(index + 1, len(levels))
    return encode(torch.from_numpy(levels))
