"""This process's rank in a job, and where the ranks find each other. Known without importing torch."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from ..base.reporting import H3Error

_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
WORKER_VARIABLE = "H3_WORKER"
MOST_DEVICES = 64


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # among those of this machine
    local_world_size: int = 1
    rendezvous: Path | None = None  # a file for the ranks of one machine to meet in; else torchrun's address

    @classmethod
    def under_torchrun(cls) -> "RankInfo | None":
        values = [os.environ.get(name, "") for name in _VARIABLES]
        if not all(value.isdecimal() for value in values):
            return None
        rank, ranks, local_rank, local_world_size = map(int, values)
        return cls(rank, ranks, local_rank, local_world_size) if ranks > 1 else None

    @classmethod
    def as_worker(cls) -> "RankInfo | None":
        """Returns this process's rank if it is one of several workers that we started, and else None."""
        if WORKER_VARIABLE not in os.environ:
            return None
        info = cls(*json.loads(os.environ[WORKER_VARIABLE]))
        return info._replace(rendezvous=info.rendezvous and Path(info.rendezvous))


ALONE = RankInfo()


def check_devices(count: int) -> None:
    if not 1 <= count <= MOST_DEVICES:
        raise H3Error(f"--devices is {count}. Give a number of GPUs, from 1 to {MOST_DEVICES}.")


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        *counts, last = (str(count) for count in range(1, heads + 1) if heads % count == 0)
        raise H3Error(
            f"{ranks} devices cannot share the model's {heads} attention heads equally. "
            f"Use {', '.join(counts)}{' or ' if counts else ''}{last}."
        )
