"""CPU time of a forward through one production-width block: 2,154 rows, float32, one thread.

The layers before and after the block are included. Ours and ComfyUI's run in three pairs, in alternating order,
and the median counts. The others run once, beside the middle pair.
"""

import time
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from comfyui_h3.h3.diffusion.geometry import STILL_FRAMES, ClipShape
from comfyui_h3.harness import production
from comfyui_h3.harness.contenders import Contenders, Forward, Request
from comfyui_h3.harness.peers import COMFYUI, DIFFUSERS, LOW_MEMORY, OURS, has_comfyui, has_diffusers

ROWS = 2154
PAIRS = 3


class Seconds(NamedTuple):
    products: float
    attention: float
    rest: float


class _Profile(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.products = self.attention = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        start = time.process_time()
        result = func(*args, **(kwargs or {}))
        name, taken = func.overloadpacket.__name__, time.process_time() - start
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.products += taken
        elif "scaled_dot_product" in name:
            self.attention += taken
        return result


@torch.no_grad()
def _timed(forward: Forward, request: Request) -> Seconds:
    start = time.process_time()
    with _Profile() as profile:
        forward(request)
    total = time.process_time() - start
    return Seconds(profile.products, profile.attention, total - profile.products - profile.attention)


def figures() -> dict[str, list[Seconds]]:
    """For each implementation at hand, its forwards in order."""
    torch.set_num_threads(1)
    config, cpu = replace(production.DIT, depth=1), torch.device("cpu")
    contenders, shape = Contenders(config, cpu, torch.float32), ClipShape(production.CANVAS, STILL_FRAMES)
    paired = {OURS: contenders.ours()} | ({COMFYUI: contenders.comfyui()} if has_comfyui() else {})
    single = {LOW_MEMORY: contenders.ours(low_memory=True)}
    single |= {DIFFUSERS: contenders.diffusers()} if has_diffusers() else {}
    forwards = paired | single
    for forward in forwards.values():  # imports, and the first touch of each weight
        _timed(forward, Request.random(config, production.SPECK, 1, cpu))

    request = Request.random(config, shape, ROWS - shape.rows, cpu)
    runs: dict[str, list[Seconds]] = {name: [] for name in forwards}
    for pair in range(PAIRS):
        for name in [*list(paired)[:: -1 if pair % 2 else 1], *(single if pair == PAIRS // 2 else ())]:
            runs[name].append(_timed(forwards[name], request))
    return runs


def ratio(runs: list[Seconds], peer: list[Seconds]) -> float:
    """The median over pairs, or a single run against the peer's middle one."""
    beside = peer if len(runs) == len(peer) else [peer[len(peer) // 2]] * len(runs)
    return median(sum(ours) / sum(theirs) for ours, theirs in zip(runs, beside, strict=True))


def profile_table(runs: dict[str, list[Seconds]]) -> list[str]:
    lines = ["| CPU seconds | Each forward | Matrix products | Attention | The rest |", "|---" * 5 + "|"]
    for name, times in runs.items():
        parts = " | ".join(f"{median(part):.2f}" for part in zip(*times, strict=True))
        lines.append(f"| {name} | {', '.join(f'{sum(run):.2f}' for run in times)} | {parts} |")
    return lines


if __name__ == "__main__":
    print(*profile_table(figures()), sep="\n")
