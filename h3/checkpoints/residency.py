"""Which of the DiT's weights stay on the device outside ComfyUI, and which stream from their file."""

from collections.abc import Collection
from pathlib import Path

import psutil
import torch
from torch import nn

from ..memory import sampling_bytes
from .parts import DiTPart, layer_bytes

_SPARE_BYTES = 1 << 30  # kernels' workspaces and the allocator's gaps
_RAM_SHARE = 0.8  # of what is available; the rest is for other programs and the file cache
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def streamed_layers(part: DiTPart, dtype: torch.dtype, budget: int) -> set[str]:
    """The linear layers to leave in the file, so that the rest takes at most `budget` bytes if it can."""
    network = part.build(dtype)
    sizes = layer_bytes(network, part.weights)
    linears = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    # These run once for a whole clip.
    once = ("condition_proj", "token_refiner.", "time_embedder.")
    streamed = {
        name for name in linears if name.startswith(once) or ("adaln" in name and not part.config.is_pruned)
    }
    resident = sum(size for name, size in sizes.items() if name not in streamed)
    for name in reversed(linears):
        if resident > budget and name.startswith("blocks.") and name not in streamed:
            streamed.add(name)
            resident -= sizes[name]
    return streamed


def streamed_blocks(layers: Collection[str]) -> int:
    """How many blocks have their MLP among these layers, which is the first of them to be streamed."""
    return len({name.split(".")[1] for name in layers if name.startswith("blocks.") and ".mlp." in name})


def weight_budget(part: DiTPart, rows: int, device: torch.device, dtype: torch.dtype) -> int:
    """What the device has free, less what a forward over `rows` packed rows needs."""
    block = part.config.block
    held = 3 * block.mlp_width * block.width * (dtype.itemsize + 2)  # the MLP's weights, as read and as cast
    return free_bytes(device) - sampling_bytes(block, rows, dtype.itemsize) - held - _SPARE_BYTES


def free_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), _free_ram())
    return _free_ram() if device.type == "cpu" else torch.get_device_module(device).mem_get_info(device)[0]


def _free_ram() -> int:
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return int(available * _RAM_SHARE)
