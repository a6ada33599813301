"""A finished clip on a larger canvas, ready for the end of its schedule to be sampled again."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..base.errors import H3Error
from ..base.progress import Note, Progress, no_progress
from ..diffusion.geometry import CELL, VIDEO_CHANNELS, Canvas, frames_in, nearest_side
from ..media.film import Film
from ..request.shot import Shot
from .decoding import DecodeWindow, decode_frames, to_levels
from .encoding import EncodeFrames

MAX_SCALE = 4.0


def check_scale(scale: float) -> None:
    if not 1 <= scale <= MAX_SCALE:
        raise H3Error(f"A scale of {scale:g} is out of range: use 1 to {MAX_SCALE:g}.")


def check_refinable(shot: Shot, film: Film, video: Tensor) -> None:
    """Refuses a clip that cannot be refined. `video` is its video latent, or an enlargement of that."""
    if shot.edit is not None or film.loops:
        raise H3Error("An edit cannot be refined. Refine the clip first, and edit the refined one.")
    if len(film.segments) > 1 or shot.previous is not None:
        raise H3Error(
            "This clip extends another, and the two would end up in different sizes. "
            "Refine the first clip, and extend the refined one."
        )
    if not video.any():
        raise H3Error("The latent to refine is empty. Take it from a sampler, or from a saved latents file.")
    if video.ndim != 5 or video.shape[:2] != (1, VIDEO_CHANNELS):
        raise H3Error(
            f"The upscaled latent has shape {list(video.shape)}; H3's is [1, {VIDEO_CHANNELS}, T, h, w]."
        )
    for frames in frames_in(video.shape[2]), film.latents.clip_shape().frames:
        if frames != shot.shape.frames:
            raise H3Error(
                f"The latent has {frames} frames, but the shot is {shot.shape}. "
                "Connect the conditioning that the clip was made with."
            )


def refined_canvas(shot: Shot, video: Tensor, scale: float, note: Note) -> Canvas:
    """The canvas to refine on. A latent that is larger than its shot was enlarged, and keeps that size."""
    check_scale(scale)
    height, width = (side * CELL for side in video.shape[-2:])
    own = shot.shape.canvas
    if width < own.width or height < own.height:
        raise H3Error(
            f"The latent is {width}×{height}, smaller than its shot of {own}. "
            "Connect the conditioning that the clip was made with."
        )
    if (width, height) != (own.width, own.height):
        note(f"The latent is enlarged already, from {own} to {width}×{height}, so scale is not used.")
        scale = 1
    return Canvas(nearest_side(width * scale), nearest_side(height * scale))


def enlarge(
    video: Tensor, canvas: Canvas, decode: DecodeWindow, encode: EncodeFrames, progress: Progress = no_progress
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
