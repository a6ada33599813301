"""Which of a job's processes this one is, and where they meet. Known without importing torch."""

import os
from pathlib import Path
from typing import NamedTuple

from ..errors import H3Error

_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"


class Place(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # among those of this machine
    local_ranks: int = 1
    meeting: Path | None = None  # a file for the ranks of one machine to meet in; else torchrun's address

    @classmethod
    def under_torchrun(cls) -> "Place | None":
        values = [os.environ.get(name, "") for name in _VARIABLES]
        if not all(value.isdecimal() for value in values):
            return None
        rank, ranks, local_rank, local_ranks = map(int, values)
        return cls(rank, ranks, local_rank, local_ranks) if ranks > 1 else None


ALONE = Place()


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        *counts, last = (str(count) for count in range(1, heads + 1) if heads % count == 0)
        raise H3Error(
            f"{ranks} devices cannot share the model's {heads} attention heads equally. "
            f"Use {', '.join(counts)}{' or ' * bool(counts)}{last}."
        )
