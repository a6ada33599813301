"""Train a LoRA from rewards, with FlowGRPO. The same command again goes on where it stopped."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields, replace
from functools import partial

from ...errors import H3Error
from ...files import user_path
from ...geometry import DEFAULT_FRAMES, frames_for_seconds
from ...parallel.place import Place
from ...request.shot import plan_shot
from ...training.dataset import TASKS, read_dataset
from ...training.review import review_dataset
from ...training.rewards import DEFAULT_REWARD, HUB, MEASURES, MODELS, RewardChoice, parse_rewards
from ...training.rows import Row, Size
from ...training.settings import Settings
from ..console import Console
from ..model import add_hybrid_flag, add_model_flags, open_context, open_model
from ..parser import Result
from ..ranks import Work, add_devices_flag, run_on_ranks
from ..request import add_shape_flags

_MEGAPIXELS = 0.1  # as the published recipes: at H3's own size, one step keeps over 20 GB for backward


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
    add_shape_flags(parser, str(DEFAULT_FRAMES), _MEGAPIXELS)
    parser.set_defaults(frames=DEFAULT_FRAMES)
    add_hybrid_flag(parser)
    add("--allow-changes", action="store_true", help="go on from a checkpoint of other settings, data or files")
    add("--check", action="store_true", help="check the settings, the data and the model's headers, and stop")


def run(options: Namespace, console: Console) -> Result:
    return run_on_ranks(options, console, partial(_prepare, options))


def _prepare(options: Namespace, place: Place, console: Console) -> Work:
    settings = Settings(**{setting.name: getattr(options, setting.name) for setting in fields(Settings)})
    if place.ranks > settings.rollouts:
        raise H3Error(
            f"{place.ranks} devices cannot share an iteration's {settings.rollouts} clips. Use fewer devices, "
            "or more groups."
        )
    rewards = parse_rewards(options.reward or [DEFAULT_REWARD])
    names = "width", "height", "frames", "aspect_ratio", "megapixels", "allow_untrained_length"
    size = {name: getattr(options, name) for name in names}
    if options.seconds is not None:
        size["frames"] = frames_for_seconds(options.seconds)
    plan_shot(**size)  # so that no row is blamed for a flag
    rows = read_dataset(options.data, options.task)
    review_dataset(rows, size, console.note, console.watch("Checking the data"))
    if not options.reward:
        console.note(f"No --reward was given, so the reward is {DEFAULT_REWARD}.")
    return _prepare_training(options, place, console, rows, size, rewards, settings)


def _prepare_training(
    options: Namespace,
    place: Place,
    console: Console,
    rows: list[Row],
    size: Size,
    rewards: list[RewardChoice],
    settings: Settings,
) -> Work:
    from ...checkpoints.partition import check_partition
    from ...parallel.joining import use_device
    from ...parallel.ranks import Ranks
    from ...training.networks import Networks
    from ...training.run import Run, train
    from ...training.run_folder import RunFolder

    context, has_references = open_context(options, console, place), rows[0].task == "references"
    networks = Networks.open(open_model(options), has_references)
    for line in check_partition(networks.dit.partition, has_references, options.allow_hybrid):
        console.note(line)
    if options.check:
        checked = [{"prompt": row.prompt, "task": row.task, "media": len(row.media)} for row in rows]
        return lambda ranks: {"rows": checked}

    def report(metrics: dict[str, float]) -> None:
        reward = f"{metrics['reward']:.4g} (sd {metrics['reward_sd']:.2g})"
        console.say(f"Iteration {metrics['iteration']} of {settings.iterations}: reward {reward}.")

    def work(ranks: Ranks) -> Result:
        use_device(ranks, context.device)
        folder, whole = RunFolder(options.out), Run(networks, rows, size, rewards, settings)
        history = train(replace(context, ranks=ranks), whole, folder, options.allow_changes, report)
        console.say(f"Wrote {folder.lora}.")
        files = {"lora": str(folder.lora), "metrics": str(folder.metrics), "plot": str(folder.plot)}
        return files | {"iterations": len(history), "rewards": [entry["reward"] for entry in history]}

    return work
