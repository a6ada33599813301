from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from ..draining import draining
from ..keeping.store import Store
from ..parallel.ranks import Ranks
from ..progress import Note, Progress, unheard, unwatched


@dataclass(frozen=True)
class Context:
    """Where the stages compute, and whom they tell."""

    device: torch.device
    dtype: torch.dtype
    watch: Callable[[str], Progress] = lambda stage: unwatched
    note: Note = unheard
    weight_budget: int | None = None  # bytes of DiT weights on the device; None for all that fit
    log: Note = unheard  # what happened, where `note` is about the result
    store: Store | None = None  # where work is kept
    low_memory: bool = False
    ranks: Ranks = field(default_factory=Ranks)  # the processes that share the work
    ram_budget: int | None = None  # bytes of the other DiT weights in RAM; None for all that fit

    def own_share(self, free_bytes: int) -> int:
        """A GPU is one rank's own, but a machine's RAM serves all of its ranks."""
        return free_bytes // (self.ranks.place.local_ranks if self.device.type == "cpu" else 1)

    def draining(self, stage: str) -> AbstractContextManager[None]:
        return draining(stage, self.device, self.log)
