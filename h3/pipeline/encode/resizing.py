"""Takes a video latent to another canvas: with the latent upscaler, or else through pixels."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...base.reporting import Progress, no_progress
from ...diffusion.geometry import CELL, Canvas, frames_in
from ...diffusion.schedule import NO_UPSCALER
from ...media.film import Film, Segment
from ...weights.upscaler import UpscalerPart
from ..deliver.decoding import decode_frames, to_levels
from .media import ShapeEncoder, Vaes, scaled_levels

UPSCALER = "upscaler"  # among a clip's settings


def upscaler_name(upscaler: UpscalerPart | None) -> str:
    return NO_UPSCALER if upscaler is None else upscaler.weights.path.name


@dataclass(frozen=True)
class LatentResizer:
    """The VAE and the latent upscaler, if any, as low resolution first uses them to change a clip's size."""

    vaes: Vaes
    upscaler: UpscalerPart | None

    @property
    def settings(self) -> dict[str, str]:
        return {UPSCALER: upscaler_name(self.upscaler)}

    def shrink(self, video: Tensor, canvas: Canvas) -> Tensor:
        return through_pixels(video, canvas, self.vaes)

    def enlarge(self, video: Tensor, canvas: Canvas) -> Tensor:
        return enlarge(video, canvas, self.vaes, self.upscaler, self.vaes.watch("Enlarging"))


def enlarge(
    video: Tensor, canvas: Canvas, vaes: Vaes, upscaler: UpscalerPart | None, progress: Progress = no_progress
) -> Tensor:
    """Enlarges a video latent to a canvas, as float32 on the CPU."""
    if video.shape[-2:] == (canvas.height // CELL, canvas.width // CELL):
        return video.to("cpu", torch.float32)
    if upscaler is None:
        return through_pixels(video, canvas, vaes, progress)
    assert vaes.upscale is not None
    return vaes.upscale(upscaler, video, canvas, progress)


def enlarged_film(film: Film, canvas: Canvas, vaes: Vaes, upscaler: UpscalerPart | None) -> Film:
    """Returns a film with each of its segments enlarged to a canvas."""
    progress, segments = vaes.watch("Enlarging"), list[Segment]()

    def advance(done: int, total: int) -> None:
        progress(100 * len(segments) + 100 * done // total, 100 * len(film.segments))

    for segment in film.segments:
        video = enlarge(segment.latents.video, canvas, vaes, upscaler, advance)
        segments.append(replace(segment, latents=segment.latents._replace(video=video).to("cpu")))
    return replace(film, segments=tuple(segments))


def through_pixels(video: Tensor, canvas: Canvas, vaes: Vaes, progress: Progress = no_progress) -> Tensor:
    """Decodes, scales and encodes a video latent, since the latents of two cells cannot be averaged."""
    levels = np.empty((frames_in(video.shape[2]), canvas.height, canvas.width, 3), np.uint8)
    for index, frame in enumerate(decode_frames(vaes.decode_frames, video)):
        if not isinstance(vaes.encode_frames, ShapeEncoder):
            levels[index] = scaled_levels(to_levels(frame).numpy(), canvas)
        progress(index + 1, len(levels))
    return vaes.encode_frames(torch.from_numpy(levels)).to("cpu", torch.float32)
