"""Every random choice of a training run, made from its seed and its position, never from what ran before."""

from dataclasses import dataclass

import numpy as np

from ..base.identity import digest
from .settings import RewardSettings


@dataclass(frozen=True)
class RolloutPlan:
    """The plan of one rollout: all that decides it except the weights, such as its prompt and its seeds."""

    iteration: int  # from 1
    index: int  # within the iteration
    group: int
    row: int  # of the dataset
    start_seed: int  # its group's: the starting noise and the conditions' trace of noise
    seed: int  # its own: the noise within the window
    window: range


def derive_seed(*position: int | str) -> int:
    return int(digest(*position)[:13], 16)  # 52 bits, which every JSON reader keeps exact


def plan_iteration(settings: RewardSettings, iteration: int, rows: int) -> list[RolloutPlan]:
    """Plans the rollouts of one iteration, group by group, for a dataset of so many `rows`."""
    seed, length = settings.seed, settings.window_length
    first = derive_seed(seed, "window", iteration) % (settings.steps - length)  # never reaches the last step
    window = range(first, first + length)
    plans = []
    for group, row in enumerate(shuffled_rows(seed, range(iteration, iteration + 1), settings.groups, rows)):
        start_seed = derive_seed(seed, "start", iteration, group)
        for index in range(group * settings.group_size, (group + 1) * settings.group_size):
            own_seed = derive_seed(seed, "rollout", iteration, index)
            plans.append(RolloutPlan(iteration, index, group, row, start_seed, own_seed, window))
    return plans


def shuffled_rows(seed: int, iterations: range, each: int, rows: int) -> list[int]:
    """Returns the dataset rows for some iterations, `each` for each one. Every epoch is shuffled afresh."""
    orders: dict[int, list[int]] = {}
    planned = []
    for number in range((iterations.start - 1) * each, (iterations.stop - 1) * each):
        epoch, position = divmod(number, rows)
        if epoch not in orders:
            generator = np.random.default_rng(derive_seed(seed, "order", epoch))
            orders = {epoch: generator.permutation(rows).tolist()}
        planned.append(orders[epoch][position])
    return planned
