"""Dividing rows or clips evenly, as among the ranks of a distributed run."""

from itertools import pairwise


def split_evenly(whole: range, count: int) -> list[range]:
    """Splits a range into `count` consecutive ranges whose lengths differ by at most one."""
    edges = (len(whole) * index // count for index in range(count + 1))
    return [whole[start:stop] for start, stop in pairwise(edges)]
