"""FastH3's video sparse attention (VSA, arXiv 2505.13389), on comfy-kitchen's sparse kernel.

The fine branch reads the tiles whose mean key best fits a tile's mean query. The coarse one attends among
the tiles' means, and the block adds it through a learned gate. The kernel could add it too, but would need
the gate of every row at once.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...diffusion.packing import TILE_ROWS, Tiles
from ..kitchen import Obstacle, trial
from ..runtime import GatedAttention, Runtime, torch_attention
from .approximate import sparse_kernel, sparse_obstacle, sparse_trial_input

KEPT_FRACTION = 0.1  # of the picture's cubes


def with_vsa(runtime: Runtime, tiles: Tiles) -> Runtime:
    """Returns a runtime that uses FastH3's sparse attention over `tiles`, which are on the device.

    A group of heads also exists in tiles, so it is half the usual size.
    """
    gated = GatedAttention(partial(video_sparse_attention, tiles), tiles.slots // TILE_ROWS)
    return replace(runtime, gated=gated, group_heads=max(1, runtime.group_heads // 2))


def video_sparse_attention(tiles: Tiles, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    parts = [_tiled(part, tiles) for part in (query, key, value)]
    mean_query, mean_key, mean_value = (_tile_means(part, tiles).transpose(1, 2) for part in parts)
    coarse = torch_attention(mean_query, mean_key, mean_value)
    everywhere = [0, tiles.prefix]  # the prompt, conditions and sound read every row, and every row reads them
    fine = sparse_kernel(
        *parts,
        topk_ratio=KEPT_FRACTION,
        tail=False,
        block_len=tiles.lengths,
        sink_blocks=everywhere,
        sink_q=everywhere,
    )
    del parts
    return fine.index_select(1, tiles.slots), coarse[0].to(fine.dtype)


def vsa_obstacle(device: torch.device, dtype: torch.dtype, head_dim: int, tiles: Tiles) -> Obstacle:
    return sparse_obstacle(device, dtype, head_dim, len(tiles.rows), _trial)


def _tiled(part: Tensor, tiles: Tiles) -> Tensor:
    """Reorders [1, heads, rows, head_dim] into tiles, as [1, slots, heads, head_dim] with empty slots at 0."""
    return part.transpose(1, 2).index_select(1, tiles.rows).index_fill_(1, tiles.empty, 0)


def _tile_means(part: Tensor, tiles: Tiles) -> Tensor:
    return part.unflatten(1, (-1, TILE_ROWS)).sum(2, dtype=torch.float32) / tiles.lengths[:, None, None]


@trial("video sparse attention")
def _trial(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    starts, grid = (70, 200), (7, 10, 13)  # no run and no side fills its tiles
    parts = sparse_trial_input(starts[-1] + math.prod(grid), starts[-1], 5, device, dtype)
    return video_sparse_attention(Tiles.cut(starts, grid).to(device), *parts)[0], torch_attention(*parts)
