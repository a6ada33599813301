"""The three measures of H3's typical faults. `docs/health.md` defines them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ....diffusion.geometry import CELL
from ....models.vae.tiling import tile_starts

# For one axis of the picture: the mean absolute luma step from each line of pixels to the next.
Steps = NDArray[np.float64]

_FLOOR = 0.01  # levels added to both sides of a ratio, so that a flat picture gives 1
_VISIBLE = 0.25  # levels; on a nearly flat picture rounding alone gives large ratios
_OUTLIERS = 1 / 4  # the fraction of the grid's lines that may be real edges, such as a letterbox's


class Contrast(NamedTuple):
    """The mean luma step across some lines of pixels, and the step on other lines to compare it with."""

    on: float
    beside: float

    @property
    def ratio(self) -> float:
        return (self.on + _FLOOR) / (self.beside + _FLOOR)

    def exceeds(self, limit: float) -> bool:
        return self.ratio > limit and self.on - self.beside > _VISIBLE


def seams(axes: Sequence[Steps], without_outliers: bool = False) -> Contrast | None:
    """Measures a grid in the picture: the luma steps between latent cells against those within them."""
    on = np.concatenate([steps[CELL - 1 :: CELL] for steps in axes])
    beside = np.concatenate([np.delete(steps, np.s_[CELL - 1 :: CELL]) for steps in axes])
    if not len(on):
        return None
    if without_outliers:
        on, beside = (np.sort(s)[: max(1, math.floor(len(s) * (1 - _OUTLIERS)))] for s in (on, beside))
    return Contrast(float(on.mean()), float(beside.mean()))


def tile_edges(axes: Sequence[Steps], distances: Sequence[int] = (CELL, 2 * CELL)) -> list[Contrast]:
    """Compares the luma step at each VAE tile's start with nearby lines: by default, those on a 16 px grid."""
    if any((len(steps) + 1) % CELL for steps in axes):
        return []  # not a size that the VAE makes
    edges = []
    for steps in axes:
        for start in tile_starts((len(steps) + 1) // CELL)[1:]:
            line = start * CELL - 1
            around = [line + side * distance for distance in distances for side in (-1, 1)]
            edges.append(Contrast(float(steps[line]), float(steps[[at for at in around if at >= 0]].mean())))
    return edges


@torch.no_grad()
def cell_cosine(video: Tensor) -> float:
    """Returns the mean cosine of a video latent's cells with their right and lower neighbours: 0 for noise."""
    means = []
    for frame in video[0].unbind(1):
        unit = F.normalize(frame.float(), dim=0)
        pairs = (unit[:, :, 1:] * unit[:, :, :-1], unit[:, 1:] * unit[:, :-1])
        means.append(torch.cat([pair.sum(0).flatten() for pair in pairs]).mean())
    return torch.stack(means).mean().item()
