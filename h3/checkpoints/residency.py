"""Which of the DiT's weights stay on the device outside ComfyUI, and which stream from RAM or their file."""

from collections.abc import Collection
from pathlib import Path

import psutil
import torch
from torch import nn

from ..memory import sampling_bytes
from ..models.dit_block import MATRICES
from ..models.prefetch import has_streams
from .parts import DiTPart, layer_bytes

_SPARE_BYTES = 1 << 30  # kernels' workspaces and the allocator's gaps
_RAM_SHARE = 0.8  # of what is available; the rest is for other programs and the file cache
_SPARE_RAM = 4 << 30  # the weights on their way, the LoRAs and the latents
_GOLDEN = 0.618
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def streamed_layers(part: DiTPart, dtype: torch.dtype, budget: int) -> set[str]:
    """The linear layers to leave out, so that the rest takes at most `budget` bytes if it can.

    They are spread over the depth, so that the blocks between them give their transfers time.
    """
    network = part.build(dtype)
    sizes = layer_bytes(network, part.weights)
    linears = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    # These run once for a whole clip.
    once = ("condition_proj", "token_refiner.", "time_embedder.")
    streamed = {
        name for name in linears if name.startswith(once) or ("adaln" in name and not part.config.is_pruned)
    }
    resident = sum(size for name, size in sizes.items() if name not in streamed)
    last = part.config.depth - 1
    for block in sorted(range(part.config.depth), key=lambda block: (last - block) * _GOLDEN % 1):
        for name in (f"blocks.{block}.{matrix}" for matrix in reversed(MATRICES)):
            if resident > budget:
                streamed.add(name)
                resident -= sizes[name]
    return streamed


def streamed_blocks(layers: Collection[str]) -> int:
    """How many blocks have their MLP among these layers, which is the first of them to be streamed."""
    return len({name.split(".")[1] for name in layers if name.startswith("blocks.") and ".mlp." in name})


def weight_budget(
    part: DiTPart, rows: int, device: torch.device, dtype: torch.dtype, text_rows: int = 0
) -> int:
    """What the device has free, less what a forward over `rows` packed rows needs."""
    block = part.config.block
    # The MLP's weights, as read and as cast or merged, and one block's as they are fetched ahead.
    held = 3 * block.mlp_width * block.width * (dtype.itemsize + 2)
    if has_streams(device):
        held += block.matrix_weights * part.weights.dtype(f"blocks.0.{MATRICES[-1]}.weight").itemsize
    return (
        free_bytes(device) - sampling_bytes(part.config, rows, dtype.itemsize, text_rows) - held - _SPARE_BYTES
    )


def ram_budget(device: torch.device) -> int:
    """For the weights that the device has no room for. A CPU and Apple's GPU have no second kind of memory."""
    return 0 if device.type in ("cpu", "mps") else max(0, _free_ram() - _SPARE_RAM)


def free_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), _free_ram())
    return _free_ram() if device.type == "cpu" else torch.get_device_module(device).mem_get_info(device)[0]


def _free_ram() -> int:
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return int(available * _RAM_SHARE)
