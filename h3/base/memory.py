"""Measuring free memory, releasing it between the stages of a render, and recognising out-of-memory errors."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from .reporting import Note

_MIB = 1 << 20
_RAM_FRACTION = 0.8  # of what is available; the rest is for other programs and the file cache
_SPARE_RAM = 4 << 30  # the weights on their way, the LoRAs and the latents
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
SPARE_BYTES = 1 << 30  # on the device: kernels' workspaces and the allocator's gaps
OUT_OF_MEMORY = (
    "Ran out of memory. Close other programs, use smaller references, or pass --device cpu, and run it again: "
    "it goes on from any work that was kept."
)


class CardMemory(NamedTuple):
    used: int
    free: int


def free_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), _free_ram())
    if device.type == "cpu":
        return _free_ram()
    free = torch.get_device_module(device).mem_get_info(device)[0]
    card = card_memory(device) if device.type == "cuda" else None
    return free if card is None else min(free, card.free)


def _free_ram() -> int:
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return int(available * _RAM_FRACTION)


def ram_budget(device: torch.device) -> int:
    """Returns the bytes of RAM for offloaded weights: 0 on a CPU or MPS, which have no second memory."""
    return 0 if device.type in ("cpu", "mps") else max(0, _free_ram() - _SPARE_RAM)


def release_memory(device: torch.device) -> None:
    """Frees the memory that the last stage left in PyTorch's allocator caches."""
    gc.collect()
    empty_caches(device)


def empty_caches(device: torch.device) -> None:
    """Empties PyTorch's allocator caches, without the full garbage collection that is slow in a large host."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    if device.type == "cuda" and hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()  # the pinned RAM that weights passed through


def trim_heap() -> None:
    """Returns freed RAM to the operating system, since glibc keeps it for itself until it is asked."""
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "malloc_trim"):
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    """Says whether an error is a failed allocation. Only CUDA has an exception of its own for that."""
    signs = "out of memory", "can't allocate memory", "not enough memory", "status_alloc_failed"
    is_named = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def releasing_memory(stage: str, device: torch.device, log: Note, collects: bool = True) -> Iterator[None]:
    """Frees unused memory, allocator caches included, when the `with` block ends, and logs how much.

    A stage that leaves no tensor in a reference cycle can turn `collects` off, and skip the garbage collection.
    """
    yield
    before = _used(device)
    if collects:
        gc.collect()
    empty_caches(device)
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


def card_memory(device: torch.device) -> CardMemory | None:
    """Returns a GPU's used and free bytes. None if NVML is missing, as with AMD, or does not know the GPU."""
    library = _library()
    if library is None:
        return None
    # By its identity, since CUDA_VISIBLE_DEVICES and CUDA's own order change a card's number.
    name = f"GPU-{torch.cuda.get_device_properties(device).uuid}".encode()
    handle, sizes = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    if library.nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle)):
        return None
    if library.nvmlDeviceGetMemoryInfo(handle, sizes):
        return None
    _, free, used = sizes
    return CardMemory(used, free)


@cache
def _library() -> Any:
    try:
        library = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library
