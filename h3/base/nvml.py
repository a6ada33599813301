"""Reading a GPU's memory use from NVIDIA's driver (NVML), which counts all programs.

Under Windows, CUDA's own figure drifts from the truth. NVML comes with the driver, so nothing is installed.
"""

import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple

import torch


class CardMemory(NamedTuple):
    used: int
    free: int


def card_memory(device: torch.device) -> CardMemory | None:
    """Returns a GPU's used and free bytes. None if NVML is missing, as with AMD, or does not know the GPU."""
    if (library := _library()) is None:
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
