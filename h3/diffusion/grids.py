"""Grids: the noise levels of a run's steps before the streams' shifts, from the first down to 0."""

from collections.abc import Sequence
from itertools import pairwise

from ..base.reporting import H3Error

Grid = tuple[float, ...]

LEAST_DENOISE = 0.01
_SLIVER = 0.25  # of the step that follows it


def describe_grid(levels: Sequence[float]) -> str:
    return ", ".join(f"{level:g}" for level in levels)


def check_grid(levels: Sequence[float]) -> None:
    """Refuses a user's grid unless it falls towards 0. The last 0 may be left out."""
    is_falling = all(higher > lower >= 0 for higher, lower in pairwise(levels))
    if not (levels and LEAST_DENOISE <= levels[0] <= 1 and is_falling):
        raise H3Error(
            f"sigmas is {describe_grid(levels) or 'empty':.200}. Give levels that start between "
            f"{LEAST_DENOISE:g} and 1 and fall towards 0, such as 1,0.75,0.5,0.25,0."
        )


def closed(levels: Sequence[float]) -> Grid:
    """Returns a list of noise levels that ends at 0, so that sampling reaches the clean clip."""
    return tuple(levels) if levels[-1] == 0 else (*levels, 0.0)


def from_level(grid: Grid, first: float) -> Grid:
    """Shortens a noise schedule to start at the level `first`, without wasting a step on a tiny interval."""
    below = [level for level in grid if level < first]
    if first not in grid and len(below) > 1 and first - below[0] < _SLIVER * (below[0] - below[1]):
        del below[0]
    return first, *below
