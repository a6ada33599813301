"""Every random choice of a run, as a function of its seed and its position, and never of what ran before."""

from dataclasses import dataclass

import numpy as np

from ..base.identity import digest
from .settings import Settings


@dataclass(frozen=True)
class Draw:
    """All that decides one rollout, except the weights."""

    iteration: int  # from 1
    index: int  # within the iteration
    group: int
    row: int  # of the dataset
    start_seed: int  # its group's: the starting noise and the conditions' trace of noise
    seed: int  # its own: the noise within the window
    window: range


def derive_seed(*position: int | str) -> int:
    return int(digest(*position)[:13], 16)  # 52 bits, which every JSON reader keeps exact


def plan_iteration(settings: Settings, iteration: int, rows: int) -> list[Draw]:
    seed, length = settings.seed, settings.window_length
    first = derive_seed(seed, "window", iteration) % (settings.steps - length)  # never reaches the last step
    return [
        Draw(
            iteration,
            index,
            group,
            row,
            derive_seed(seed, "start", iteration, group),
            derive_seed(seed, "rollout", iteration, index),
            range(first, first + length),
        )
        for group, row in enumerate(planned_rows(settings, range(iteration, iteration + 1), rows))
        for index in range(group * settings.group_size, (group + 1) * settings.group_size)
    ]


def planned_rows(settings: Settings, iterations: range, rows: int) -> list[int]:
    """The row of each group of these iterations."""
    return shuffled_rows(settings.seed, iterations, settings.groups, rows)


def shuffled_rows(seed: int, iterations: range, each: int, rows: int) -> list[int]:
    """The rows of these iterations, which take `each`. Every pass over the dataset is shuffled afresh."""
    orders: dict[int, list[int]] = {}
    planned = []
    for number in range((iterations.start - 1) * each, (iterations.stop - 1) * each):
        epoch, position = divmod(number, rows)
        if epoch not in orders:
            generator = np.random.default_rng(derive_seed(seed, "order", epoch))
            orders = {epoch: generator.permutation(rows).tolist()}
        planned.append(orders[epoch][position])
    return planned
