"""Previews of a clip while it is sampled, for little work: a pixel for each latent cell, or from taeh3."""

import math
from collections.abc import Callable, Sequence
from io import BytesIO
from itertools import cycle, islice

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ...diffusion.geometry import CELL, FPS, GROUP_LATENTS, LATENT_SPANS, OFFICIAL_AREA
from ...models.vae.tiny_decoder import TinyDecoder

_CELLS, _PATCHES = 16, 8  # to a side of the test card, which is then one of the VAE's tiles
_RIDGE = 0.01  # keeps out the channels that the card barely moves, and a real picture does
_MOST_CELLS = 1.1 * OFFICIAL_AREA / CELL**2  # of a frame that the tiny decoder is given
_LONGEST_SIDE, _LONGEST_LOSSLESS = 448, 96  # pixels


def fit_colours(encode: Callable[[Tensor], Tensor]) -> Tensor:
    """Fits the [channels + 1, 3] matrix from a latent cell to its colour, by encoding a test card."""
    patches = torch.rand(1, 3, _PATCHES, _PATCHES, generator=torch.Generator("cpu").manual_seed(0))
    card = F.interpolate(patches, size=(_CELLS * CELL,) * 2)
    cells = _cells(encode((card * 255).byte().movedim(1, -1))[0, :, 0]).flatten(0, 1)
    colours = F.avg_pool2d(card, CELL)[0].flatten(1).T
    ridge = _RIDGE * len(cells) * torch.eye(cells.shape[1])
    ridge[-1, -1] = 0
    return torch.linalg.solve(cells.T @ cells + ridge, cells.T @ colours)


def preview(colours: Tensor, video: Tensor) -> NDArray[np.uint8]:
    """Returns a frame near the middle of a video latent, as [height, width, 3] levels."""
    return np.array(coloured_frames(colours, middle_latent(video))[0])


def middle_latent(video: Tensor) -> Tensor:
    middle = video.shape[2] // 2 // GROUP_LATENTS * GROUP_LATENTS  # a group's first latent is one frame
    return video[:, :, middle : middle + 1]


def coloured_frames(colours: Tensor, video: Tensor) -> list[Image.Image]:
    """Returns a frame for each latent of a video, with a pixel for each cell."""
    return [_image(frame) for frame in _cells(video[0]) @ colours]


def decoded_frames(decoder: TinyDecoder, video: Tensor) -> list[Image.Image]:
    """Returns a frame for each latent of a video, from the tiny decoder and at the size of a preview."""
    scale = math.sqrt(_MOST_CELLS / math.prod(video.shape[3:]))
    if scale < 1:  # which blurs, but bounds the memory
        video = F.interpolate(video, scale_factor=(1, scale, scale), mode="area")
    frames = []
    for pixels in decoder.frames(video):
        if pixels.shape != (3, *(CELL * side for side in video.shape[3:])):
            raise ValueError(f"The decoder makes frames of {list(pixels.shape)}, so it is not H3's")
        small = F.avg_pool2d(pixels.float(), math.ceil(max(pixels.shape) / _LONGEST_SIDE))
        frames.append(_image(small.movedim(0, -1)))
    return frames


def as_animation(frames: Sequence[Image.Image]) -> bytes:
    """Encodes a frame for each latent of a clip as a WebP that loops at the clip's own speed."""
    durations = [round(1000 * span / FPS) for span in islice(cycle(LATENT_SPANS), len(frames))]
    is_tiny = max(frames[0].size) <= _LONGEST_LOSSLESS  # where each pixel's colour counts
    file = BytesIO()
    frames[0].save(
        file, "WEBP", save_all=True, append_images=frames[1:], duration=durations, lossless=is_tiny, method=0
    )
    return file.getvalue()


def _image(pixels: Tensor) -> Image.Image:
    return Image.fromarray((pixels.nan_to_num().clamp(0, 1) * 255).round().byte().cpu().numpy())


def _cells(latent: Tensor) -> Tensor:
    return F.pad(latent.to("cpu", torch.float32).movedim(0, -1), (0, 1), value=1)
