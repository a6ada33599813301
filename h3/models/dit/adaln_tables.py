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

_MOST_LEVELS = 50  # in the tables at once, or fewer under a soft mask; more levels read the weights again

Outputs = dict[nn.Module, Tensor]  # of the AdaLN and time embedder's layers, at one noise level


def step_runtimes(
    dit: DiT, runtime: Runtime, schedule: Sequence[Sigmas], device: torch.device, clocks: Clocks = USUAL_CLOCKS
) -> Callable[[Sigmas], Runtime]:
    """Returns a function from a step's σ to a runtime with AdaLN precomputed. A pruned DiT needs no tables."""
    if dit.config.is_pruned:
        return lambda sigmas: runtime
    levels = list(schedule[:-1])
    tables: dict[Sigmas, Outputs] = {}

    def runtime_at(sigmas: Sigmas) -> Runtime:
        if sigmas not in tables:
            ahead = levels[levels.index(sigmas) :] if sigmas in levels else [sigmas]
            count = max(1, _MOST_LEVELS * len(Clock) // len(timesteps(sigmas, clocks)))
            tables.clear()
            tables.update(_tabulate(dit, runtime, ahead[:count], device, clocks))
        outputs = tables[sigmas]

        def prepare(layer: nn.Module, like: Tensor) -> AbstractContextManager[Prepared]:
            if layer in outputs:
                return nullcontext(lambda x, rows=None: outputs[layer].to(x.device, non_blocking=True))
            return runtime.prepare(layer, like)

        return replace(runtime, prepare=prepare)

    return runtime_at


def _tabulate(
    dit: DiT, runtime: Runtime, levels: Sequence[Sigmas], device: torch.device, clocks: Clocks
) -> dict[Sigmas, Outputs]:
    """Computes the layers' outputs at each level through `runtime.prepare`, so any LoRA is folded in."""
    tables: dict[Sigmas, Outputs] = {sigmas: {} for sigmas in levels}

    def record(layer: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        with runtime.prepare(layer, inputs[0]) as project:
            # A level at a time, as a forward does it: one larger product would round differently.
            outputs = [project(x) for x in inputs]
        for table, output in zip(tables.values(), outputs, strict=True):
            table[layer] = output.cpu()
        return outputs

    embedder = dit.time_embedder
    steps = (torch.tensor(timesteps(sigmas, clocks), dtype=torch.float32, device=device) for sigmas in tables)
    times = [time_waves(t, embedder.frequencies) for t in steps]
    for layer in embedder.proj_in, embedder.proj_out:
        times = [F.silu(output) for output in record(layer, times)]
    for adaln in dit.modules():
        if isinstance(adaln, AdaLN):
            record(adaln.linear, [time.to(adaln.dtype) for time in times])
    return tables
