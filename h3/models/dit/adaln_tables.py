"""The AdaLN layers' outputs, precomputed for a schedule to stand in for two fifths of the official DiT."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...diffusion.packing import USUAL_CLOCKS, Clock, Clocks, timesteps
from ...diffusion.schedule import Sigmas
from ..runtime import Prepared, Runtime
from .block import AdaLN
from .network import DiT, time_waves

_MOST_LEVELS = (
    50  # in the tables at once, or fewer under a soft mask; a longer schedule reads the weights again
)


def step_runtimes(
    dit: DiT, runtime: Runtime, schedule: Sequence[Sigmas], device: torch.device, clocks: Clocks = USUAL_CLOCKS
) -> Callable[[Sigmas], Runtime]:
    """Returns a function from a step's σ to a runtime with AdaLN precomputed. A pruned DiT needs no tables."""
    if dit.config.is_pruned:
        return lambda sigmas: runtime
    return AdaLNTables(dit, runtime, schedule[:-1], device, clocks).runtime


class AdaLNTables:
    """The AdaLN outputs, precomputed for each step through `runtime.prepare`, so any LoRA is folded in."""

    def __init__(
        self,
        dit: DiT,
        runtime: Runtime,
        levels: Sequence[Sigmas],
        device: torch.device,
        clocks: Clocks = USUAL_CLOCKS,
    ) -> None:
        self._dit, self._runtime, self._levels, self._device = dit, runtime, list(levels), device
        self._clocks = clocks
        self._tables: dict[Sigmas, dict[nn.Module, Tensor]] = {}

    def runtime(self, sigmas: Sigmas) -> Runtime:
        """Returns a runtime that looks up the AdaLN and time embedder outputs at `sigmas`, with no weights."""
        if sigmas not in self._tables:
            ahead = self._levels[self._levels.index(sigmas) :] if sigmas in self._levels else [sigmas]
            self._tables.clear()
            count = max(1, _MOST_LEVELS * len(Clock) // len(timesteps(sigmas, self._clocks)))
            self._tables = self._tabulate(ahead[:count])
        outputs = self._tables[sigmas]

        def prepare(layer: nn.Module, like: Tensor) -> AbstractContextManager[Prepared]:
            if layer in outputs:
                return nullcontext(lambda x, rows=None: outputs[layer].to(x.device, non_blocking=True))
            return self._runtime.prepare(layer, like)

        return replace(self._runtime, prepare=prepare)

    def _tabulate(self, levels: Sequence[Sigmas]) -> dict[Sigmas, dict[nn.Module, Tensor]]:
        tables: dict[Sigmas, dict[nn.Module, Tensor]] = {sigmas: {} for sigmas in levels}

        def record(layer: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
            with self._runtime.prepare(layer, inputs[0]) as project:
                # A level at a time, as a forward does it: one larger product would round differently.
                outputs = [project(x) for x in inputs]
            for table, output in zip(tables.values(), outputs, strict=True):
                table[layer] = output.cpu()
            return outputs

        embedder = self._dit.time_embedder
        steps = (
            torch.tensor(timesteps(sigmas, self._clocks), dtype=torch.float32, device=self._device)
            for sigmas in tables
        )
        times = [time_waves(t, embedder.frequencies) for t in steps]
        for layer in embedder.proj_in, embedder.proj_out:
            times = [F.silu(output) for output in record(layer, times)]
        for adaln in self._dit.modules():
            if isinstance(adaln, AdaLN):
                record(adaln.linear, [time.to(adaln.dtype) for time in times])
        return tables
