"""Starting a training run, for the commands, the nodes and Python alike. It checks before importing torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..base.files import user_path
from ..base.reporting import H3Error, Reporter
from ..distributed.crew import Message
from ..distributed.launch import Prepare, Result, Work, run_on_ranks
from ..distributed.rank_info import RankInfo
from ..request.prompt_structure import review_request
from ..request.shot import plan_shot
from .data.buckets import Bucketed, sort_into_buckets
from .data.clips import read_clips
from .data.prompts import Row, blaming, read_dataset, review_dataset
from .grpo.rewards import DEFAULT_REWARD, parse_rewards
from .request import FinetuneRequest, RewardRequest, RunRequest
from .settings import FinetuneSettings, RewardSettings

if TYPE_CHECKING:
    from ..distributed.ranks import Ranks
    from ..pipeline.context import Context
    from .loop import Folder, Method
    from .networks import Networks


def run_training(reporter: Reporter, request: RewardRequest | FinetuneRequest) -> Result:
    """Trains a LoRA on as many devices as the request asks for, and returns what `--json` says of the run."""
    if isinstance(request, RewardRequest):
        prepare: Prepare = partial(_prepare_rewards, request)
    else:
        prepare = partial(_prepare_finetuning, request)
    return run_on_ranks(request.devices, serve_training, vars(request), reporter, prepare)


def serve_training(reporter: Reporter, message: Message) -> Result:
    """Trains a LoRA in a child process, from the fields of a request."""
    return run_training(
        reporter, RewardRequest(**message) if "rewards" in message else FinetuneRequest(**message)
    )


def _prepare_rewards(request: RewardRequest, info: RankInfo, reporter: Reporter) -> Work:
    settings, size = RewardSettings.among(vars(request)), request.size
    if info.world_size > settings.rollouts:
        raise H3Error(
            f"{info.world_size} devices cannot share an iteration's {settings.rollouts} clips. Use fewer "
            "devices, or more groups."
        )
    rewards = parse_rewards(request.rewards or [DEFAULT_REWARD])
    plan_shot(**size)  # so that no row is blamed for the size
    rows = read_dataset(user_path(request.data), request.task)
    review_dataset(rows, size, reporter.note, reporter.watch("Checking the data"))
    if not request.rewards:
        reporter.note(f"No --reward was given, so the reward is {DEFAULT_REWARD}.")

    from .grpo.run import RewardTraining
    from .run_folder import RewardFolder

    context, networks = _open(request, rows, info, reporter)
    if request.check:
        return lambda ranks: {"rows": [_described(row) for row in rows]}
    run = RewardTraining(networks, rows, size, rewards, settings)
    return partial(_train, context, run, RewardFolder(user_path(request.out)), request)


def _prepare_finetuning(request: FinetuneRequest, info: RankInfo, reporter: Reporter) -> Work:
    settings, limits, task = FinetuneSettings.among(vars(request)), request.limits, request.task
    if info.world_size > settings.batch_size:
        raise H3Error(
            f"{info.world_size} devices cannot share a batch of {settings.batch_size}. Set the batch size to "
            f"{info.world_size} or a multiple of it."
        )
    limits.check()
    data, folder_path = user_path(request.data), user_path(request.out)
    if data.resolve() == folder_path.resolve():
        raise H3Error(
            f"{data} is the dataset, where the run's samples would pass for clips. Name another output."
        )
    originals = read_clips(data, task, request.caption, note=reporter.note)
    clips = sort_into_buckets(originals, limits, task, reporter.note, reporter.watch("Checking the data"))

    from .finetune.run import Finetuning
    from .run_folder import FinetuneFolder

    context, networks = _open(request, [each.row for each in originals], info, reporter)
    run = Finetuning(networks, clips, limits, task, request.sample_prompts, settings)
    for sample in run.samples:
        row = sample.original.row
        networks.embeddings([row])
        with blaming(row.location):
            review_request(row.prompt, sample.shot())
    if held_out := [clip.original.row.location for clip in run.held_out]:
        reporter.note(f"Held out, to measure and not to learn from: {'; '.join(held_out)}.")
    elif settings.held_out:
        reporter.note("The dataset is too small to spare a clip, so there is no held-out loss.")
    if request.check:
        return lambda ranks: {"rows": [_described_clip(clip) for clip in clips]}
    return partial(_train, context, run, FinetuneFolder(folder_path), request)


def _open(
    request: RunRequest, rows: Sequence[Row], info: RankInfo, reporter: Reporter
) -> tuple["Context", "Networks"]:
    """Opens the networks to train with from their headers, and checks that they suit the dataset's rows."""
    from ..weights.partition import check_partition
    from .networks import Networks

    has_references = rows[0].task == "references"
    context = replace(request.open_context(info), watch=reporter.watch, note=reporter.note, log=reporter.log)
    networks = Networks.open(request.open_folder(), has_references)
    networks.embeddings(rows)
    for line in check_partition(networks.dit.partition, has_references, request.allow_hybrid):
        reporter.note(line)
    return context, networks


def _train(
    context: "Context", run: "Method[Folder]", folder: "Folder", request: RunRequest, ranks: "Ranks"
) -> Result:
    from ..base.devices import current_device
    from ..distributed.joining import use_device
    from .loop import train

    use_device(ranks, context.device)
    with current_device(context.device):
        history = train(replace(context, ranks=ranks), run, folder, request.allow_changes)
    context.log(f"Wrote {folder.lora}.")
    files = {"lora": str(folder.lora), "metrics": str(folder.metrics), "plot": str(folder.plot)}
    return files | {"iterations": len(history)} | run.results(folder, history)


def _described(row: Row) -> Result:
    return {"prompt": row.prompt, "task": row.task, "media": len(row.media)}


def _described_clip(clip: Bucketed) -> Result:
    described, canvas = _described(clip.original.row), clip.shape.canvas
    if clip.own_keyframes:
        described |= {"task": "keyframes", "media": len(clip.own_keyframes)}
    size = {"width": canvas.width, "height": canvas.height, "frames": 1 if clip.is_still else clip.shape.frames}
    return described | size | {"clip": str(clip.original.clip.path), "has_sound": clip.sound() is not None}
