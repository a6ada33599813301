"""Enlarges a video latent with the latent upscaler, which is loaded for that and then let go."""

import torch
from torch import Tensor

from ...base.memory import release_memory
from ...base.reporting import H3Error, Progress, no_progress
from ...diffusion.geometry import CELL, Canvas
from ...models.upscaler import Size
from ...models.upscaler_slabs import upscale_in_slabs, upscaling_work_bytes
from ...weights.upscaler import UpscalerPart

MOST_FACTOR = 4  # that it was trained for


def check_factors(source: Canvas, target: Canvas) -> None:
    """Refuses an enlargement unless each side grows 1 to 4 times. The two factors may differ."""
    factors = target.width / source.width, target.height / source.height
    if min(factors) < 1 or max(factors) > MOST_FACTOR:
        raise H3Error(
            f"The latent upscaler makes each side 1 to {MOST_FACTOR} times as long, so it cannot turn {source} "
            f"into {target}. Use a size from {source} to "
            f"{MOST_FACTOR * source.width}×{MOST_FACTOR * source.height}."
        )


def upscaling_bytes(part: UpscalerPart, latent_frames: int, canvas: Canvas, dtype: torch.dtype) -> int:
    """Estimates the bytes that `upscale` needs on its device, for the weights and the work."""
    return part.size(dtype) + upscaling_work_bytes(part.config, latent_frames, _cells(canvas), dtype)


def upscale(
    part: UpscalerPart,
    video: Tensor,
    canvas: Canvas,
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress = no_progress,
) -> Tensor:
    """Enlarges a normalised latent of [1, 24, time, height, width] to a canvas, as float32 on the CPU.

    `dtype` is the device's `compute_dtype`. A latent that has the canvas's size comes back unchanged.
    """
    source = Canvas(video.shape[4] * CELL, video.shape[3] * CELL)
    check_factors(source, canvas)
    video = video.to("cpu", torch.float32)
    if source == canvas:
        return video
    enlarged = upscale_in_slabs(part.load(device, dtype), video, _cells(canvas), progress)
    release_memory(device)
    if video.isfinite().all() and not enlarged.isfinite().all():
        raise H3Error(f"{part.weights.path} gave values that are no numbers. It is damaged: download it again.")
    return enlarged


def _cells(canvas: Canvas) -> Size:
    return canvas.height // CELL, canvas.width // CELL
