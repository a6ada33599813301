"""The flags that `h3 train` and `h3 finetune` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import fields

from ..base.files import user_path
from ..diffusion.geometry import frames_for_seconds
from ..training.launch import RunRequest
from ..training.settings import LoraSettings
from .model import add_devices_flag, add_hybrid_flag, add_model_flags, read_model_options


def add_run_flags(parser: ArgumentParser, kind: type[LoraSettings], data: tuple[str, str]) -> None:
    """Adds the flags of both training commands. `data` is the metavar and the help of --data."""
    add = parser.add_argument
    add("--data", type=user_path, required=True, metavar=data[0], help=data[1])
    add("--out", type=user_path, required=True, metavar="DIR", help="gets lora.safetensors, logs and clips")
    add_model_flags(parser)
    add_devices_flag(parser)
    for setting in fields(kind):
        choices = setting.metadata.get("choices")
        add(
            f"--{setting.name.replace('_', '-')}",
            type=type(setting.default),
            default=setting.default,
            choices=choices,
            metavar=None if choices else "N" if setting.type is int else "X",
            help=f"{setting.metadata['meaning']}; default %(default)s",
        )
    add(
        "--weight-ram",
        type=float,
        metavar="GB",
        help="the most of the other weights to keep in RAM; default: all that fit",
    )
    add_hybrid_flag(parser)
    add("--allow-changes", action="store_true", help="go on from a checkpoint of other settings, data or files")
    add("--check", action="store_true", help="check the settings, the data and the model's headers, and stop")


def read_run(options: Namespace, kind: type[LoraSettings], size_names: Sequence[str]) -> RunRequest:
    size = {name: getattr(options, name) for name in size_names}
    if options.seconds is not None:
        size["frames"] = frames_for_seconds(options.seconds)
    return RunRequest(
        model=read_model_options(options),
        data=options.data,
        out=options.out,
        task=options.task,
        size=size,
        settings={setting.name: getattr(options, setting.name) for setting in fields(kind)},
        allow_hybrid=options.allow_hybrid,
        allow_changes=options.allow_changes,
        check=options.check,
        devices=options.devices,
    )
