"""Dividing rows or clips evenly, as among the ranks of a distributed run."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar, cast

Items = TypeVar("Items", bound=Sequence[object])


def split_evenly(whole: Items, count: int) -> list[Items]:
    """Splits a range or a list into `count` consecutive parts whose lengths differ by at most one."""
    edges = (len(whole) * index // count for index in range(count + 1))
    return [cast(Items, whole[start:stop]) for start, stop in pairwise(edges)]
