"""The flags that pick the weights, and where they run."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..checkpoints.kinds import PARTS, QKV_ORDERS, Kind
from ..errors import H3Error
from ..files import user_path
from ..parallel.place import ALONE, Place
from .console import Console

if TYPE_CHECKING:
    from ..checkpoints.folders import CheckpointFolder
    from ..stages.context import Context

DEVICE_VARIABLE = "H3_DEVICE"


def add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        type=user_path,
        required=True,
        metavar="DIR",
        help="a checkpoint folder, or ComfyUI's models folder",
    )
    for kind in PARTS:
        add(kind.flag, type=user_path, metavar="F", help=f"the {kind}: a path, or its name in ComfyUI")
    add_reading_flags(parser)
    add(
        "--weight-memory",
        type=float,
        metavar="GB",
        help="the most weights to keep on the device; default: all that fit",
    )
    add("--device", help=f"cpu, cuda, cuda:N or mps; default: {DEVICE_VARIABLE}, else the best there is")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where the device has it")


def add_reading_flags(parser: ArgumentParser) -> None:
    """What a file cannot say for itself."""
    add = parser.add_argument
    add("--tokenizer", type=user_path, metavar="DIR", help="default: the checkpoint's, else ComfyUI's")
    add(
        "--qkv-order",
        choices=QKV_ORDERS,
        help="default: per-head for original shards, else stacked",
    )


def add_hybrid_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--allow-hybrid", action="store_true", help="use FL2VA weights with references, or Ref2VA without"
    )


def picked_files(options: Namespace) -> dict[Kind, Path]:
    return {kind: path for kind in PARTS if (path := getattr(options, kind.value)) is not None}


def open_model(options: Namespace) -> "CheckpointFolder":
    if not options.model.is_dir():
        problem = "is a file" if options.model.exists() else "does not exist"
        raise H3Error(
            f"The model folder {options.model} {problem}. Name the folder that holds transformer/, or "
            f"ComfyUI's models folder. {Kind.DIT.flag} picks a single file."
        )

    from ..checkpoints.folders import CheckpointFolder

    return CheckpointFolder(options.model, picked_files(options), options.tokenizer, options.qkv_order)


def gigabytes(flag: str, value: float | None) -> int | None:
    """In bytes."""
    if value is not None and not 0 <= value < 1e6:
        raise H3Error(f"{flag} is {value:g}. Give a size in GB; 0 keeps no block there.")
    return None if value is None else int(value * 1e9)


def open_context(options: Namespace, console: Console, place: Place = ALONE) -> "Context":
    budget = gigabytes("--weight-memory", options.weight_memory)
    import torch

    from ..devices import choose_device, compute_dtype
    from ..parallel.joining import local_device
    from ..stages.context import Context

    device = local_device(choose_device(options.device or os.environ.get(DEVICE_VARIABLE) or None), place)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # comfy-kitchen takes tensors from the current device only
    dtype = getattr(torch, options.dtype) if options.dtype else compute_dtype(device)
    return Context(device, dtype, console.watch, console.note, budget, console.say)
