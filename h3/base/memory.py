"""How much memory is free, giving it back between the stages of a render, and telling when it ran out."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from . import nvml
from .progress import Note

_MIB = 1 << 20
_RAM_FRACTION = 0.8  # of what is available; the rest is for other programs and the file cache
_SPARE_RAM = 4 << 30  # the weights on their way, the LoRAs and the latents
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
SPARE_BYTES = 1 << 30  # on the device: kernels' workspaces and the allocator's gaps
OUT_OF_MEMORY = (
    "Ran out of memory. Close other programs, use smaller references, or pass --device cpu, and run it again: "
    "it goes on from any work that was kept."
)


def free_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), _free_ram())
    if device.type == "cpu":
        return _free_ram()
    free = torch.get_device_module(device).mem_get_info(device)[0]
    card = nvml.card_memory(device) if device.type == "cuda" else None
    return free if card is None else min(free, card.free)


def _free_ram() -> int:
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return int(available * _RAM_FRACTION)


def ram_budget(device: torch.device) -> int:
    """Bytes of RAM for offloaded weights. A CPU and Apple's GPU have no second memory, so get none."""
    return 0 if device.type in ("cpu", "mps") else max(0, _free_ram() - _SPARE_RAM)


def release_memory(device: torch.device) -> None:
    """Give back what the last stage left in the allocator's cache."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    if device.type == "cuda":  # the pinned RAM that weights passed through
        getattr(torch._C, "_host_emptyCache", int)()


def trim_heap() -> None:
    """Gives freed RAM back to the system. glibc keeps it for itself until it is asked."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def is_out_of_memory(error: Exception) -> bool:
    """Whether the error is a failed allocation. Only CUDA has an exception of its own for that."""
    signs = "out of memory", "can't allocate memory", "not enough memory", "status_alloc_failed"
    is_named = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def releasing_memory(stage: str, device: torch.device, log: Note) -> Iterator[None]:
    """After the block, what it no longer uses goes back to the system, allocator caches included."""
    yield
    before = _used(device)
    release_memory(device)
    trim_heap()
    amounts = [
        f"{max(0, before[kind] - now) // _MIB:,} MiB of {kind} ({now // _MIB:,} still held)"
        for kind, now in _used(device).items()
    ]
    log(f"{stage} released {' and '.join(amounts)}.")


def _used(device: torch.device) -> dict[str, int]:
    used = {"RAM": psutil.Process().memory_info().rss}
    if device.type == "mps":
        used["GPU memory"] = torch.mps.driver_allocated_memory()
    elif reserved := getattr(torch.get_device_module(device), "memory_reserved", None):
        used["GPU memory"] = reserved(device)
    return used
