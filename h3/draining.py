"""Giving memory back between the stages of a render, and saying how much."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from .devices import release_memory
from .progress import Note

_MIB = 1 << 20


@contextmanager
def draining(stage: str, device: torch.device, log: Note) -> Iterator[None]:
    """After the block, what it no longer uses goes back to the system, allocator caches included."""
    yield
    before = _held(device)
    release_memory(device)
    if sys.platform == "linux":  # glibc keeps freed memory for itself until it is asked
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    amounts = [
        f"{max(0, before[place] - now) // _MIB:,} MiB of {place} ({now // _MIB:,} still held)"
        for place, now in _held(device).items()
    ]
    log(f"{stage} released {' and '.join(amounts)}.")


def _held(device: torch.device) -> dict[str, int]:
    held = {"RAM": psutil.Process().memory_info().rss}
    if device.type == "mps":
        held["GPU memory"] = torch.mps.driver_allocated_memory()
    elif reserved := getattr(torch.get_device_module(device), "memory_reserved", None):
        held["GPU memory"] = reserved(device)
    return held
