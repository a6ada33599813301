"""Decides when each block of a file's sound plays, from timestamps that may wobble, drift or leave gaps.

A block's lag is its timestamp less the length of all the sound before it. In a clean file that is constant.
A gap or a drift moves it for good, while a capture device or a coarse clock makes it go up and down.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice, tee
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# In seconds.
_TOLERANCE = 0.02  # by which sound may be off its timestamps: half a frame
_ROUNDING = 0.003  # a timestamp this close to where its neighbours put it is taken as exact
_MOST_WOBBLE = 0.1  # from the earliest to the latest
_LOOK_AHEAD = 2

_MOST_BLOCKS = 200  # that are looked at on each side


class SoundBlock(NamedTuple):
    time: Fraction
    samples: NDArray[np.float32]  # [samples, channels]
    rate: int
    layout: str

    @property
    def end(self) -> Fraction:
        return self.time + Fraction(len(self.samples), self.rate)


def steadied(blocks: Iterable[SoundBlock]) -> Iterator[SoundBlock]:
    """Corrects the jitter in audio timestamps, so that each block follows the last but real gaps stay."""
    (lagged,) = tee(_with_lags(blocks), 1)
    before: deque[float] = deque(maxlen=_MOST_BLOCKS)
    time = None
    for block, lag in lagged:
        if time is None or abs(block.time - time) > _TOLERANCE:
            # From a copy, so that the loop still gets them. A copy that stayed would hold all later blocks.
            ahead = [lag, *_lags_until(tee(lagged)[1], block.time + _LOOK_AHEAD)]
            time = _start(block, time, before, ahead)
        placed = block._replace(time=time)
        yield placed
        time = placed.end
        before.append(lag)


def _with_lags(blocks: Iterable[SoundBlock]) -> Iterator[tuple[SoundBlock, float]]:
    played = Fraction(0)
    for block in blocks:
        yield block, float(block.time - played)
        played += block.end - block.time


def _lags_until(coming: Iterator[tuple[SoundBlock, float]], stop: Fraction) -> Iterator[float]:
    for block, lag in islice(coming, _MOST_BLOCKS):
        yield lag
        if block.end > stop:
            return


def _start(
    block: SoundBlock, follows: Fraction | None, before: Sequence[float], ahead: Sequence[float]
) -> Fraction:
    """Decides when a block of decoded sound starts, so that jitter in its timestamp leaves no gap.

    It starts at `follows`, where the last one ended, or else by the lags from its own on.
    """
    wobble, offsets = _wobble(np.array([*before, *ahead])), np.array(ahead) - ahead[0]
    alike = offsets[np.abs(offsets) <= wobble]  # which leaves out those beyond a gap
    stamped = block.time
    if abs(alike.mean()) > _ROUNDING:
        stamped += Fraction(round(alike.mean() * block.rate), block.rate)
    if follows is None:
        return stamped
    comes_back = offsets.min() <= follows - block.time <= offsets.max()
    doubt = wobble / math.sqrt(len(alike))  # large just before a gap or the end, with few to go by
    return follows if comes_back or abs(stamped - follows) <= _TOLERANCE + doubt else stamped


def _wobble(lags: NDArray[np.float64]) -> float:
    """Measures the jitter in a sound's timestamps: how far they err both ways. Gaps and drift go one way."""
    rise, fall = lags - np.minimum.accumulate(lags), np.maximum.accumulate(lags) - lags
    return float(min(rise.max(), fall.max(), _MOST_WOBBLE))
