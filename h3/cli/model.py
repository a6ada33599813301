"""The flags that pick the weights, and where they run."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from .console import Console
from .parser import user_path

if TYPE_CHECKING:
    from ..checkpoints.folders import CheckpointFolder
    from ..stages.context import Context


def add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=user_path, required=True, metavar="DIR", help="the checkpoint folder")
    add("--device", help="cpu, cuda, cuda:N or mps; default: the best there is")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where the device has it")


def open_model(options: Namespace) -> "CheckpointFolder":
    from ..checkpoints.folders import CheckpointFolder

    return CheckpointFolder(options.model)


def open_context(options: Namespace, console: Console) -> "Context":
    import torch

    from ..devices import choose_device, compute_dtype
    from ..stages.context import Context

    device = choose_device(options.device)
    dtype = getattr(torch, options.dtype) if options.dtype else compute_dtype(device)
    return Context(device, dtype, console.watch, console.note)
