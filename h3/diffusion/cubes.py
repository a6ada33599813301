"""The packed sequence in the tiles of FastH3's attention: the picture in cubes, and all else in plain runs."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .geometry import PATCH
from .packing import Packed

CUBE_SIDE = 4
TILE_ROWS = CUBE_SIDE**3
_EMPTY = -1


class Tiles(NamedTuple):
    """The packed rows' places in FastH3's attention tiles, whose `TILE_ROWS` slots fill from the front."""

    rows: Tensor  # [slots], the row in each slot, or any row in an empty one
    empty: Tensor  # the slots that hold no row
    slots: Tensor  # [rows], the slot of each row
    lengths: Tensor  # [tiles], in int32
    prefix: int  # how many tiles come before the picture's

    @classmethod
    def of(cls, packed: Packed, video_shape: Sequence[int]) -> "Tiles":
        frames, height, width = video_shape[2:]
        starts = sorted(span.start for span in (*packed.video, *packed.audio))
        return cls.cut(starts, (frames, height // PATCH, width // PATCH))

    @classmethod
    def cut(cls, starts: Sequence[int], grid: Sequence[int]) -> "Tiles":
        """Tiles a sequence whose spans after the text begin at `starts`. The last is a picture of `grid`."""
        runs = [torch.arange(start, stop, device="cpu") for start, stop in pairwise([0, *starts])]
        prefix = torch.cat([F.pad(run, (0, -len(run) % TILE_ROWS), value=_EMPTY) for run in runs])
        picture = starts[-1] + torch.arange(math.prod(grid), device="cpu").view(*grid)
        padding = [edge for side in reversed(grid) for edge in (0, -side % CUBE_SIDE)]
        cubes = rearrange(
            F.pad(picture, padding, value=_EMPTY),
            "(t a) (h b) (w c) -> (t h w) (a b c)",
            **dict.fromkeys("abc", CUBE_SIDE),
        )
        tiles = torch.cat([prefix.view(-1, TILE_ROWS), cubes])
        lengths = (tiles != _EMPTY).sum(1)
        is_filled = (torch.arange(TILE_ROWS, device="cpu") < lengths[:, None]).flatten()
        in_order = tiles[tiles != _EMPTY]
        rows = torch.zeros_like(tiles).flatten().masked_scatter(is_filled, in_order)
        slots = is_filled.nonzero()[in_order.argsort(), 0]
        return cls(rows, (~is_filled).nonzero()[:, 0], slots, lengths.int(), len(tiles) - len(cubes))

    def to(self, device: torch.device) -> "Tiles":
        rows, empty, slots, lengths = (part.to(device) for part in self[:4])
        return Tiles(rows, empty, slots, lengths, self.prefix)
