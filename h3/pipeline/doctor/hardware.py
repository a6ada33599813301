"""The doctor's checks of PyTorch's build, the card and the RAM, and of where H3's weights will find room."""

from collections.abc import Iterator
from typing import NamedTuple

import psutil
import torch

from ...base.memory import SPARE_BYTES, free_bytes, ram_budget
from ...diffusion.geometry import DEFAULT_FRAMES, Canvas, ClipShape
from ...models import kitchen
from ...models.dit.block import BlockConfig
from ...models.dit.network import DiTConfig
from ...models.working_memory import sampling_bytes
from ...weights.parts import DiTPart, layer_bytes
from .packages import INSTALL_PYTORCH
from .report import Finding

# The released model, pruned, for the checks that need no file.
H3 = DiTConfig(
    BlockConfig(width=5376, heads=56, head_dim=128, mlp_width=14336),
    depth=50,
    refiner_depth=2,
    text_dim=5120,
    time_input_dim=0,
    time_hidden_dim=0,
    time_dim=8,
    time_table_rows=1025,
)
USUAL_CLIP = ClipShape(Canvas(1344, 768), DEFAULT_FRAMES)
TEXT_ROWS = 512  # of a full prompt
USUAL_ROWS = USUAL_CLIP.rows + TEXT_ROWS

_GIB = 1 << 30
_FIRST_WITH_KERNELS = 7, 5  # the RTX 20 series. CUDA 13 has dropped the cards before it
_MUCH_HELD = 2 * _GIB  # more of a card than a desktop takes


class Room(NamedTuple):
    """How many of the model's blocks find room in each place, while the usual clip is sampled."""

    fits: bool  # whether the device holds the clip's working memory, weights aside
    on_device: int
    in_ram: int
    from_file: int


def check_pytorch(device: torch.device) -> Finding:
    """Checks that PyTorch was built for a GPU and finds one, in a build that the fast kernels can use."""
    version = torch.__version__
    if device.type == "cpu":
        return _without_card(version)
    if device.type != "cuda":
        return Finding("pytorch", "ok", f"PyTorch {version} runs on the device {device.type}.")
    if torch.version.hip:
        return Finding("pytorch", "ok", f"PyTorch {version} is built for ROCm {torch.version.hip}.")
    if kitchen.needs_later_cuda() and torch.cuda.get_device_capability(device) >= _FIRST_WITH_KERNELS:
        return Finding(
            "pytorch",
            "problem",
            f"PyTorch {version} is built for CUDA {torch.version.cuda}, and the fast kernels need CUDA 13.",
            "Update the NVIDIA driver, and install PyTorch again:",
            INSTALL_PYTORCH,
        )
    return Finding("pytorch", "ok", f"PyTorch {version} is built for CUDA {torch.version.cuda}.")


def _without_card(version: str) -> Finding:
    if torch.accelerator.is_available() or torch.cuda.is_available():
        return Finding(
            "pytorch",
            "warning",
            f"PyTorch {version} has a GPU, but is set to run on the CPU, where a clip takes days.",
            "Start ComfyUI without its CPU option, or choose the GPU as the device.",
        )
    if torch.version.cuda or torch.version.hip:
        return Finding(
            "pytorch",
            "problem",
            f"PyTorch {version} is built for a GPU and finds none. On a CPU, a clip takes days.",
            "Install or update the card's driver, and check that CUDA_VISIBLE_DEVICES does not hide the card.",
        )
    return Finding(
        "pytorch",
        "problem",
        f"PyTorch {version} is a CPU-only build, which cannot use a card. On a CPU, a clip takes days.",
        "Install PyTorch again. These commands are for an NVIDIA card, and pytorch.org has the others.",
        INSTALL_PYTORCH,
    )


def check_card(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    """Reports a CUDA or ROCm card, and warns if other programs hold much of it."""
    if device.type != "cuda":
        return
    card, free = torch.cuda.get_device_properties(device), _free_of_others(device)
    precision = str(dtype).removeprefix("torch.")
    yield Finding(
        "card",
        "ok",
        f"The card is {card.name}, of compute capability {card.major}.{card.minor}. It has "
        f"{card.total_memory / _GIB:.1f} GiB, with {free / _GIB:.1f} free, and computes in {precision}.",
    )
    held = card.total_memory - free
    if held > _MUCH_HELD:
        text = f"Other programs hold {held / _GIB:.1f} GiB of the card."
        yield Finding("card", "warning", text, "Close them before a render.")


def check_ram() -> Finding:
    ram = psutil.virtual_memory()
    text = f"The machine has {ram.total / _GIB:.1f} GiB of RAM, with {ram.available / _GIB:.1f} free."
    return Finding("ram", "ok", text)


def room_for(part: DiTPart | None, device: torch.device, dtype: torch.dtype) -> Room:
    """Calculates where the blocks of a model find room. Without one, it is for the usual int8 file."""
    config, block_bytes = H3, H3.block.matrix_weights
    if part is not None:
        config, sizes = part.config, layer_bytes(part.build(dtype), part.weights)
        block_bytes = sum(sizes[f"blocks.0.{matrix}"] for matrix in config.block.matrices)
    # Weights on their way: a block that is fetched ahead, and an MLP as it is cast or merged.
    passing = block_bytes + 3 * config.block.mlp_width * config.block.width * (dtype.itemsize + 2)
    working = sampling_bytes(config, USUAL_ROWS, dtype.itemsize, TEXT_ROWS) + passing + SPARE_BYTES
    left = _free_of_others(device) - working
    on_device = min(config.depth, max(0, left) // block_bytes)
    ram = ram_budget(device)
    if device.type == "cuda":  # a host lets go of the models that it holds
        ram += psutil.Process().memory_info().rss
    in_ram = min(config.depth - on_device, ram // block_bytes)
    return Room(left >= 0, on_device, in_ram, config.depth - on_device - in_ram)


def check_room(room: Room) -> Iterator[Finding]:
    canvas, frames = USUAL_CLIP.canvas, USUAL_CLIP.frames
    if not room.fits:
        text = f"The device has too little free memory for a clip of {canvas} and {frames} frames."
        yield Finding("memory", "warning", text, "Make smaller or shorter clips, or set low_memory.")
        return
    yield Finding(
        "memory",
        "ok",
        f"A clip of {canvas} and {frames} frames fits. Of the model's blocks, the device then has room for "
        f"{room.on_device}, and RAM for {room.in_ram} more (calculated).",
    )
    if room.from_file:
        yield Finding(
            "memory",
            "warning",
            f"About {room.from_file} of the model's blocks will be read from its file at each step, which is "
            "slower and gives the same result.",
            "Close other programs or add RAM, and keep the files on a fast SSD.",
        )


def _free_of_others(device: torch.device) -> int:
    """Returns the device's free bytes, with those that this process's allocator would give back."""
    return free_bytes(device) + (torch.cuda.memory_reserved(device) if device.type == "cuda" else 0)
