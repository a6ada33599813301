"""The flags that pick the weights, and where they run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import H3Error
from ..parallel.place import ALONE, Place
from .console import Console
from .parser import user_path

if TYPE_CHECKING:
    from ..checkpoints.folders import CheckpointFolder
    from ..stages.context import Context

# By the value of each `Kind`.
_PARTS = {
    "dit": "diffusion model",
    "text_encoder": "text encoder",
    "video_vae": "video VAE",
    "audio_vae": "audio VAE",
}


def add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        type=user_path,
        required=True,
        metavar="DIR",
        help="a checkpoint folder, or ComfyUI's models folder",
    )
    for part, title in _PARTS.items():
        add(
            f"--{part.replace('_', '-')}",
            type=user_path,
            metavar="F",
            help=f"the {title}: a path, or its name in ComfyUI",
        )
    add_reading_flags(parser)
    add(
        "--weight-memory",
        type=float,
        metavar="GB",
        help="the most weights to keep on the device; default: all that fit",
    )
    add("--device", help="cpu, cuda, cuda:N or mps; default: the best there is")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where the device has it")


def add_reading_flags(parser: ArgumentParser) -> None:
    """What a file cannot say for itself."""
    add = parser.add_argument
    add("--tokenizer", type=user_path, metavar="DIR", help="default: the checkpoint's, else ComfyUI's")
    add(
        "--qkv-order",
        choices=["stacked", "per-head"],
        help="default: per-head for original shards, else stacked",
    )


def picked_files(options: Namespace) -> dict[str, Path]:
    return {part: path for part in _PARTS if (path := getattr(options, part)) is not None}


def open_model(options: Namespace) -> "CheckpointFolder":
    from ..checkpoints.detection import Kind
    from ..checkpoints.folders import CheckpointFolder

    picked = {Kind(part): path for part, path in picked_files(options).items()}
    return CheckpointFolder(options.model, picked, options.tokenizer, options.qkv_order)


def open_context(options: Namespace, console: Console, place: Place = ALONE) -> "Context":
    gigabytes = options.weight_memory
    if gigabytes is not None and not 0 <= gigabytes < 1e6:
        raise H3Error(
            f"--weight-memory is {gigabytes:g}. Give a size in GB; 0 streams every block from the file."
        )
    import torch

    from ..devices import choose_device, compute_dtype
    from ..parallel.joining import local_device
    from ..stages.context import Context

    device = local_device(choose_device(options.device), place)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # comfy-kitchen takes tensors from the current device only
    dtype = getattr(torch, options.dtype) if options.dtype else compute_dtype(device)
    budget = None if gigabytes is None else int(gigabytes * 1e9)
    return Context(device, dtype, console.watch, console.note, budget, console.say)
