"""The context that every stage of a render is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..base.memory import releasing_memory
from ..base.reporting import Callback, Note, Progress, no_notes, no_progress
from ..distributed.ranks import Ranks
from .forecast.timings import Timings
from .network_cache import NetworkCache
from .store import Store


@dataclass(frozen=True)
class Context:
    """The device, precision, memory budgets and reporting callbacks that a render's stages share."""

    device: torch.device
    dtype: torch.dtype
    watch: Callable[[str], Progress] = lambda stage: no_progress
    note: Note = no_notes
    weight_budget: int | None = None  # bytes of DiT weights on the device; None for all that fit
    log: Note = no_notes  # what happened, where `note` is about the result
    store: Store | None = None  # for resuming, and for encoded prompts
    ranks: Ranks = field(default_factory=Ranks)  # the processes that share the work
    ram_budget: int | None = None  # bytes of the other DiT weights in RAM; None for all that fit
    networks: NetworkCache | None = None  # without one, each stage lets its network go
    stop_if_cancelled: Callable[[], None] = lambda: None
    tell: Callback = lambda event: None  # takes a whole event, such as a rank's
    preview_colours: torch.Tensor | None = None  # with these, each sampling step's event has a preview

    def per_rank(self, free_bytes: int) -> int:
        """Returns this rank's share of the free memory: a GPU is its own, but RAM serves a machine's ranks."""
        return free_bytes // (self.ranks.info.local_world_size if self.device.type == "cpu" else 1)

    @property
    def timings(self) -> Timings:
        """How long work took on this device. Without a store, nothing is known or kept."""
        return Timings(None, self.device) if self.store is None else self.store.timings(self.device)

    @contextmanager
    def releasing_memory(self, stage: str) -> Iterator[None]:
        """Runs a stage of a render, which is timed, and frees its memory afterwards."""
        with self.timings.timing_stage(stage), releasing_memory(stage, self.device, self.log):
            yield
