"""Train a LoRA from rewards, with FlowGRPO. The same command again goes on where it stopped."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from ...base.files import user_path
from ...base.progress import Reporter
from ...diffusion.geometry import DEFAULT_FRAMES, frames_for_seconds
from ...distributed.launch import Result
from ...training.dataset import TASKS
from ...training.launch import USUAL_SIZE, TrainingRequest, train_lora
from ...training.rewards import DEFAULT_REWARD, HUB, MEASURES, MODELS
from ...training.settings import Settings
from ..model import add_devices_flag, add_hybrid_flag, add_model_flags, read_model_options
from ..request import add_shape_flags


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_devices_flag(parser)
    add = parser.add_argument
    add(
        "--data",
        type=user_path,
        required=True,
        metavar="F",
        help="a .jsonl, or a .txt with a prompt on each line",
    )
    add("--out", type=user_path, required=True, metavar="DIR", help="gets lora.safetensors, logs and clips")
    add(
        "--task",
        choices=TASKS,
        default=TASKS[0],
        help="what the rows' images are; auto: keyframes if they can be",
    )
    add(
        "--reward",
        action="append",
        metavar="NAME[:WEIGHT][=MODEL]",
        help=f"{', '.join(MEASURES)}; or {', '.join(MODELS)} with a folder or {HUB}OWNER/NAME; repeatable; "
        f"default {DEFAULT_REWARD}",
    )
    for setting in fields(Settings):
        choices = setting.metadata.get("choices")
        add(
            f"--{setting.name.replace('_', '-')}",
            type=type(setting.default),
            default=setting.default,
            choices=choices,
            metavar=None if choices else "N" if setting.type is int else "X",
            help=f"{setting.metadata['meaning']}; default %(default)s",
        )
    add_shape_flags(parser, str(DEFAULT_FRAMES), USUAL_SIZE["megapixels"])
    parser.set_defaults(frames=DEFAULT_FRAMES)
    add_hybrid_flag(parser)
    add("--allow-changes", action="store_true", help="go on from a checkpoint of other settings, data or files")
    add("--check", action="store_true", help="check the settings, the data and the model's headers, and stop")


def run(options: Namespace, reporter: Reporter) -> Result:
    names = "width", "height", "frames", "aspect_ratio", "megapixels", "allow_untrained_length"
    size = {name: getattr(options, name) for name in names}
    if options.seconds is not None:
        size["frames"] = frames_for_seconds(options.seconds)
    request = TrainingRequest(
        model=read_model_options(options),
        data=options.data,
        out=options.out,
        task=options.task,
        rewards=options.reward or [],
        size=size,
        settings={setting.name: getattr(options, setting.name) for setting in fields(Settings)},
        allow_hybrid=options.allow_hybrid,
        allow_changes=options.allow_changes,
        check=options.check,
        devices=options.devices,
    )
    return train_lora(reporter, request)
