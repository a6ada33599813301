"""Previews of a clip while it is sampled, for next to no work: a pixel for each latent cell."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ...diffusion.geometry import CELL, GROUP_LATENTS

_CELLS, _PATCHES = 16, 8  # to a side of the test card, which is then one of the VAE's tiles
_RIDGE = 0.01  # keeps out the channels that the card barely moves, and a real picture does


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
    middle = video.shape[2] // 2 // GROUP_LATENTS * GROUP_LATENTS  # a group's first latent is one frame
    return ((_cells(video[0, :, middle]) @ colours).clamp(0, 1) * 255).round().byte().numpy()


def _cells(latent: Tensor) -> Tensor:
    return F.pad(latent.to("cpu", torch.float32).movedim(0, -1), (0, 1), value=1)
