"""What each of N ranks does in a forward, and how much faster two are than one.

`python -m benchmarks.several_gpus` counts on the meta device, at production size in bfloat16. There is no
process group: each exchange allocates what it would receive, and sends nothing.
`python -m benchmarks.several_gpus speed` times real gloo ranks on loopback, and needs two idle cores. It takes
the median of three pairs of a float32 forward of two blocks, 768 wide, over 3,075 rows, one thread to a rank.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.distributed.joining import joined
from comfyui_h3.h3.distributed.rank_info import RankInfo
from comfyui_h3.h3.distributed.ranks import Ranks
from comfyui_h3.h3.distributed.ulysses import parallel_forward
from comfyui_h3.h3.models.dit.block import BlockConfig
from comfyui_h3.h3.models.dit.network import DiT, Text
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.harness import production
from comfyui_h3.harness.meter import measure

DEPTH = 2
MOST_EXCESS = 0.15  # over 1/N, for N up to 4
PAIRS = 3
_SIGMAS = Sigmas(0.9, 0.7)
# A seventh of the production block's width and heads, so that a forward takes seconds on a core.
_TIMED_BLOCK = BlockConfig(width=768, heads=8, head_dim=128, mlp_width=2048)
_TIMED_CLIP = ClipShape(Canvas(640, 384), 39)


class RankCost(NamedTuple):
    peak_bytes: int
    flops: int
    sent_bytes: int  # to other ranks


def rank_cost(rank: int, count: int, shape: ClipShape = production.CLIP) -> RankCost:
    with torch.device("meta"):
        dit = DiT(replace(production.DIT, depth=DEPTH), dtype=torch.bfloat16)
    latents, text = production.meta_inputs(shape)
    with torch.no_grad():
        text = Text(dit.refine_text(text.states, Runtime()), text.tags)
    ranks, sent = Ranks(RankInfo(rank, count), wire=torch.device("meta")), []

    def send(received, rows, from_each, to_each, group):
        sent.append((sum(to_each) - to_each[rank]) * rows.shape[1:].numel() * rows.itemsize)

    forward = dit if count == 1 else partial(parallel_forward, dit, ranks)
    with patch.object(Ranks, "barrier"), patch("torch.distributed.all_to_all_single", send):
        cost = measure(lambda: forward(latents, _SIGMAS, text, [], Runtime()))
    return RankCost(*cost, sum(sent))


def print_shares() -> None:
    whole = rank_cost(0, 1)
    print(f"A forward of {DEPTH} blocks at {production.CLIP}, on the meta device, with no real process group.")
    print(f"One rank: {whole.peak_bytes / 2**20:,.0f} MiB and {whole.flops / 1e12:.1f} TFLOP.")
    print(f"{'ranks':>5}{'rank':>5}{'MiB':>8}{'× N / one':>11}{'TFLOP':>8}{'× N / one':>11}{'GB sent':>9}")
    worst = 0.0
    for count, shown in (2, range(2)), (4, range(4)), (8, (0, 7)):
        for rank in shown:
            own = rank_cost(rank, count)
            memory, flops = count * own.peak_bytes / whole.peak_bytes, count * own.flops / whole.flops
            worst = max(worst, abs(memory - 1), abs(flops - 1)) if count <= 4 else worst
            print(
                f"{count:5}{rank:5}{own.peak_bytes / 2**20:8.0f}{memory:11.3f}"
                f"{own.flops / 1e12:8.1f}{flops:11.3f}{own.sent_bytes / 1e9:9.2f}"
            )
    verdict = "met" if worst <= MOST_EXCESS else "MISSED"
    print(f"Target: within {MOST_EXCESS:.0%} of 1/N for N up to 4. The worst is {worst:.1%} off: {verdict}.")


@torch.no_grad()
def _time_rank(info: RankInfo) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = replace(production.DIT, block=_TIMED_BLOCK, depth=DEPTH, refiner_depth=0, time_hidden_dim=64)
    dit, shape = DiT(replace(config, time_dim=64)), _TIMED_CLIP
    latents = Latents(torch.randn(shape.video_latent), torch.randn(shape.audio_latent))
    text = Text(torch.randn(65, _TIMED_BLOCK.width), torch.full((65,), Tag.TEXT))
    inputs = latents, _SIGMAS, text, [], Runtime()

    with joined(info, lambda cause: os._exit(1), threading.Event()) as ranks:

        def timed(forward):
            ranks.barrier()
            start = time.perf_counter()
            return forward(), time.perf_counter() - start

        pairs = []
        for _ in range(1 + PAIRS):  # the first warms up
            alone, one = timed(lambda: dit(*inputs) if ranks.is_first else None)
            shared, two = timed(lambda: parallel_forward(dit, ranks, *inputs))
            pairs.append((one, two))
    if info.rank == 0:
        torch.testing.assert_close(shared, alone, rtol=0, atol=1e-4)
        print(f"A float32 forward of {DEPTH} blocks {_TIMED_BLOCK.width} wide, {shape.rows + 65:,} rows:")
        for one, two in pairs[1:]:
            print(f"  one single-threaded rank {one:.2f} s, two {two:.2f} s")
        print(f"Speed-up: {median(one / two for one, two in pairs[1:]):.2f}, the median of {PAIRS} pairs.")


def print_speed_up() -> None:
    with tempfile.TemporaryDirectory() as folder:
        infos = [RankInfo(rank, 2, rank, 2, Path(folder) / "meeting") for rank in range(2)]
        other = multiprocessing.get_context("spawn").Process(target=_time_rank, args=(infos[1],), daemon=True)
        other.start()
        _time_rank(infos[0])
        other.join()


if __name__ == "__main__":
    print_speed_up() if sys.argv[1:] == ["speed"] else print_shares()
