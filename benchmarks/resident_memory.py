"""How far some work raises the resident memory of a fresh process. Linux only."""

import ctypes
import multiprocessing
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

# Makes the work ready, outside the measurement. It must be picklable.
Prepare = Callable[[], Callable[[], object]]


def rise_gib(label: str, prepare: Prepare) -> float:
    rise = in_fresh_process(_rise_here, prepare)
    print(f"{label}: {rise:.3f} GiB", file=sys.stderr, flush=True)  # a whole run takes minutes
    return rise


def _rise_here(prepare: Prepare) -> float:
    torch.set_num_threads(1)
    work = prepare()
    ctypes.CDLL(None).malloc_trim(0)  # else what preparing freed would be reused unseen
    with torch.inference_mode():
        return rise_during(work)


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def rise_during(work: Callable[[], object]) -> float:
    """In GiB, in this process."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_gib("VmRSS")
    work()
    return _status_gib("VmHWM") - before


def _status_gib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 2**20
