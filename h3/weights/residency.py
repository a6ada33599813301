"""Which of the DiT's weights stay on the device outside ComfyUI, and which stream from RAM or their file."""

from collections.abc import Collection

import torch
from torch import nn

from ..base.memory import SPARE_BYTES, free_bytes
from ..models.dit.block import MATRICES
from ..models.prefetch import has_streams
from ..models.working_memory import sampling_bytes
from .parts import DiTPart, layer_bytes

_GOLDEN = 0.618


def streamed_layers(part: DiTPart, dtype: torch.dtype, budget: int) -> set[str]:
    """Chooses the DiT's linear layers to stream, so that the rest takes at most `budget` bytes if it can.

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
        for name in (f"blocks.{block}.{matrix}" for matrix in reversed(part.config.block.matrices)):
            if resident > budget:
                streamed.add(name)
                resident -= sizes[name]
    return streamed


def streamed_blocks(layers: Collection[str]) -> int:
    """Counts the transformer blocks that are at least partly streamed from RAM or disk.

    A block's MLP is the first part of it to be streamed.
    """
    return len({name.split(".")[1] for name in layers if name.startswith("blocks.") and ".mlp." in name})


def weight_budget(
    part: DiTPart, rows: int, device: torch.device, dtype: torch.dtype, text_rows: int = 0
) -> int:
    """Returns the bytes left for weights: the device's free memory, less a forward's over `rows` rows."""
    return free_bytes(device) - forward_bytes(part, rows, device, dtype, text_rows) - SPARE_BYTES


def working_room(part: DiTPart, device: torch.device, dtype: torch.dtype) -> int:
    """Returns the bytes that a card can give a forward's activations, now that the weights are loaded."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    # Half of the spare memory, so that what was left for them at loading still counts if it has wavered.
    return free_bytes(device) - passing_bytes(part, device, dtype) - SPARE_BYTES // 2


def forward_bytes(part: DiTPart, rows: int, device: torch.device, dtype: torch.dtype, text_rows: int) -> int:
    return sampling_bytes(part.config, rows, dtype.itemsize, text_rows) + passing_bytes(part, device, dtype)


def passing_bytes(part: DiTPart, device: torch.device, dtype: torch.dtype) -> int:
    """Estimates the device memory that weights take while in transit.

    Those are the MLP's, as read and as cast or merged, and one block's as they are fetched ahead.
    """
    block = part.config.block
    passing = 3 * block.mlp_width * block.width * (dtype.itemsize + 2)
    if has_streams(device):
        passing += block.matrix_weights * part.weights.dtype(f"blocks.0.{MATRICES[-1]}.weight").itemsize
    return passing
