"""Train a LoRA from rewards, with FlowGRPO. The same command again goes on where it stopped."""

from argparse import ArgumentParser, Namespace

from ...base.progress import Reporter
from ...diffusion.geometry import DEFAULT_FRAMES
from ...distributed.launch import Result
from ...training.data.prompts import TASKS
from ...training.grpo.rewards import DEFAULT_REWARD, HUB, MEASURES, MODELS
from ...training.launch import USUAL_SIZE, TrainingRequest, train_lora
from ...training.settings import RewardSettings
from ..request import add_shape_flags
from ..training import add_run_flags, read_run


def add_flags(parser: ArgumentParser) -> None:
    add_run_flags(parser, RewardSettings, ("F", "a .jsonl, or a .txt with a prompt on each line"))
    add = parser.add_argument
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
    add_shape_flags(parser, str(DEFAULT_FRAMES), USUAL_SIZE["megapixels"])
    parser.set_defaults(frames=DEFAULT_FRAMES)


def run(options: Namespace, reporter: Reporter) -> Result:
    names = "width", "height", "frames", "aspect_ratio", "megapixels", "allow_untrained_length"
    request = TrainingRequest(**read_run(options, RewardSettings, names), rewards=options.reward or [])
    return train_lora(reporter, request)
