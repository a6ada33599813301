"""The video VAE's spatial tiles. They are part of the model: any other size or blend changes the picture."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor

from ..geometry import CELL

TILE_CELLS = 256 // CELL
_MIN_OVERLAP_CELLS = 64 // CELL


def tile_starts(cells: int) -> list[int]:
    """Where the tiles of one side begin, in latent cells."""
    if cells <= TILE_CELLS:
        return [0]
    longest_stride = TILE_CELLS - _MIN_OVERLAP_CELLS
    gaps = math.ceil((cells - TILE_CELLS) / longest_stride)
    stride, longer = divmod(cells - TILE_CELLS, gaps)
    return [0, *accumulate(stride + (gap >= gaps - longer) for gap in range(gaps))]


def fade_in(tensor: Tensor, previous: Tensor, dim: int) -> None:
    """Cross-fade from `previous` to the start of `tensor` along the negative `dim`, in place."""
    length = previous.shape[dim]
    weight = torch.arange(length, dtype=tensor.dtype, device=tensor.device) / length
    start = tensor.narrow(dim, 0, length)
    start.copy_(torch.lerp(previous, start, weight.view(length, *[1] * (-dim - 1))))


def run_tiled(
    network: Callable[[Tensor], Tensor], source: Tensor, cell_in: int, cell_out: int, at_once: int = 1
) -> Tensor:
    """Run `network` on the tiles of [batch, ..., height, width], `at_once` in a call, and blend the results.

    A latent cell is `cell_in` wide in the source and `cell_out` wide in the result.
    """
    height, width = (side // cell_in for side in source.shape[-2:])
    tile_in = TILE_CELLS * cell_in
    corners = product(*([start * cell_in for start in tile_starts(side)] for side in (height, width)))
    tiles = _in_batches(network, [source[..., y : y + tile_in, x : x + tile_in] for y, x in corners], at_once)
    result = None
    above: dict[int, Tensor] = {}
    for top, bottom in pairwise([*tile_starts(height), height]):
        beside = None
        for left, right in pairwise([*tile_starts(width), width]):
            tile = next(tiles)
            kept_height, kept_width = (bottom - top) * cell_out, (right - left) * cell_out
            # Neighbours fade in against this tile as it was before its own blending.
            for_below, for_right = tile[..., kept_height:, :].clone(), tile[..., kept_width:].clone()
            if left in above:
                fade_in(tile, above[left], dim=-2)
            if beside is not None:
                fade_in(tile, beside, dim=-1)
            above[left], beside = for_below, for_right

            if result is None:
                result = tile.new_empty(*tile.shape[:-2], height * cell_out, width * cell_out)
            kept = tile[..., :kept_height, :kept_width]
            result[..., top * cell_out : bottom * cell_out, left * cell_out : right * cell_out] = kept
            del tile, kept  # they would keep their batch alive beside the next
    assert result is not None
    return result


def _in_batches(network: Callable[[Tensor], Tensor], tiles: Sequence[Tensor], at_once: int) -> Iterator[Tensor]:
    for first in range(0, len(tiles), at_once):
        batch = tiles[first : first + at_once]
        if len(batch) == 1:
            yield network(batch[0])
        else:
            yield from network(torch.cat(list(batch))).chunk(len(batch))
