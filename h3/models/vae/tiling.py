"""The video VAE's spatial tiles. They are part of the model: any other size changes the picture."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor

from ...diffusion.geometry import CELL

TILE_CELLS = 256 // CELL
_MIN_OVERLAP_CELLS = 64 // CELL


def tile_starts(cells: int) -> list[int]:
    """Returns where the VAE's tiles begin along one side of the picture, in latent cells."""
    if cells <= TILE_CELLS:
        return [0]
    longest_stride = TILE_CELLS - _MIN_OVERLAP_CELLS
    gaps = math.ceil((cells - TILE_CELLS) / longest_stride)
    stride, longer = divmod(cells - TILE_CELLS, gaps)
    return [0, *accumulate(stride + 1 if gap >= gaps - longer else stride for gap in range(gaps))]


def fade_in(tensor: Tensor, previous: Tensor, dim: int) -> None:
    """Cross-fades from `previous` to the start of `tensor` along the negative `dim`, in place."""
    length = previous.shape[dim]
    weight = torch.arange(length, dtype=tensor.dtype, device=tensor.device) / length
    start = tensor.narrow(dim, 0, length)
    start.copy_(torch.lerp(previous, start, weight.view(length, *[1] * (-dim - 1))))


def encode_tiled(network: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """Encodes pixels tile by tile. As in the reference, each fades in against its unfaded neighbours."""
    result = beside = None
    above: dict[int, Tensor] = {}
    for rows, columns, tile in _tiles(network, pixels, CELL, 1):
        kept_height, kept_width = len(rows), len(columns)
        for_below, for_right = tile[..., kept_height:, :].clone(), tile[..., kept_width:].clone()
        if rows.start:
            fade_in(tile, above[columns.start], dim=-2)
        if columns.start:
            assert beside is not None
            fade_in(tile, beside, dim=-1)
        above[columns.start], beside = for_below, for_right

        if result is None:
            result = tile.new_empty(*tile.shape[:-2], *(side // CELL for side in pixels.shape[-2:]))
        result[..., rows.start : rows.stop, columns.start : columns.stop] = tile[..., :kept_height, :kept_width]
    assert result is not None
    return result


def decode_tiled(network: Callable[[Tensor], Tensor], latent: Tensor, at_once: int = 1) -> Tensor:
    """Decodes a latent tile by tile. Each fades in against the picture so far, so overlaps leave no step."""
    result = beside = None
    composed = reach = 0  # how far down the rows of tiles before this one go, and this one
    for rows, columns, tile in _tiles(network, latent, 1, at_once):
        top, left, right = rows.start * CELL, columns.start * CELL, columns.stop * CELL
        if result is None:
            result = tile.new_empty(*tile.shape[:-2], *(side * CELL for side in latent.shape[-2:]))
        if left:
            assert beside is not None
            fade_in(tile, beside, dim=-1)
        else:
            composed, reach = reach, top + tile.shape[-2]
        beside, kept = tile[..., right - left :].clone(), tile[..., : right - left]
        if top:
            fade_in(kept, result[..., top:composed, left:right], dim=-2)
        result[..., top:reach, left:right] = kept
        del tile, kept  # they would keep their batch alive beside the next
    assert result is not None
    return result


def _tiles(
    network: Callable[[Tensor], Tensor], source: Tensor, cell: int, at_once: int
) -> Iterator[tuple[range, range, Tensor]]:
    """Yields the network's result for each tile of [batch, ..., height, width]. A latent cell is `cell` wide.

    With it come the cells from the tile's start to the next one's.
    """
    size = TILE_CELLS * cell
    spans = list(product(*(_tile_spans(side // cell) for side in source.shape[-2:])))
    inputs = [source[..., y.start * cell :, x.start * cell :][..., :size, :size] for y, x in spans]
    results = _in_batches(network, inputs, at_once)
    for rows, columns in spans:
        yield rows, columns, next(results)


def _tile_spans(cells: int) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([*tile_starts(cells), cells])]


def _in_batches(network: Callable[[Tensor], Tensor], tiles: Sequence[Tensor], at_once: int) -> Iterator[Tensor]:
    for first in range(0, len(tiles), at_once):
        batch = tiles[first : first + at_once]
        if len(batch) == 1:
            yield network(batch[0])
        else:
            yield from network(torch.cat(list(batch))).chunk(len(batch))
