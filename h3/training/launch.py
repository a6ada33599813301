"""Starting a training run, for the commands, the nodes and Python alike. It checks before importing torch."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..base.files import user_path
from ..base.reporting import Event, H3Error, Reporter, stop_if_set
from ..base.stopping import exiting_on_signals
from ..distributed.crew import Crew, Message
from ..distributed.launch import Result, Work, run_as_worker, run_here
from ..distributed.rank_info import RankInfo
from ..request.prompt_structure import review_request
from ..request.shot import plan_shot
from .data.buckets import Bucketed, sort_into_buckets
from .data.clips import DatasetClip, read_clips
from .data.prompts import Row, blaming, read_dataset, review_dataset
from .grpo.rewards import DEFAULT_REWARD, HUB, parse_rewards
from .request import FinetuneRequest, RewardRequest, RunRequest
from .settings import FinetuneSettings, RewardSettings

if TYPE_CHECKING:
    from ..distributed.ranks import Ranks
    from ..pipeline.context import Context
    from .checkpoint import History
    from .inputs import Entry
    from .loop import Follow, Method
    from .networks import Networks
    from .run_folder import RunFolder

Request = RewardRequest | FinetuneRequest

_METRICS = "h3pack.metrics "  # starts a child's line of rows in JSON, which is for its parent and not the log


class _Checked(NamedTuple):
    """A run whose settings, data and model files have passed their checks. Nothing is loaded yet."""

    context: "Context"
    run: "Method[Any]"
    folder: "RunFolder"
    rows: Sequence[Row]
    entries: Sequence["Entry"]
    read_again: Callable[[], Sequence["Entry"]]
    described: Callable[[], list[Result]]  # for `--check`


def _unfollowed(rows: "History") -> None:
    """Ignores a run's new metrics. It is the callback for a run that nobody plots as it goes."""


def run_training(reporter: Reporter, request: Request, follow: "Follow" = _unfollowed) -> Result:
    """Trains a LoRA on as many devices as the request asks for, and returns what `--json` says of the run."""
    stop_if_cancelled = partial(stop_if_set, reporter.cancel)

    def tell(event: Event) -> None:
        reporter(event)
        if event.kind == "progress":
            stop_if_cancelled()

    stop_if_cancelled()
    cancellable, prepare = Reporter(tell, reporter.cancel), partial(_prepare, request, follow)
    worker = RankInfo.as_worker()
    with exiting_on_signals():
        if worker is not None:
            return run_as_worker(worker, cancellable, prepare)
        if request.devices == 1 or RankInfo.under_torchrun():
            return run_here(request.devices, cancellable, prepare)
        return train_in_children(cancellable, request, stop_if_cancelled, follow=follow)


def train_in_children(
    reporter: Reporter,
    request: Request,
    stop_if_cancelled: Callable[[], None],
    variables: Mapping[str, str] | None = None,
    follow: "Follow" = _unfollowed,
) -> Result:
    """Trains in a child process for each device. Several start only once the request has been checked here."""
    count = request.devices
    if count > 1:
        checked = _check(request, RankInfo(0, count, 0, count), reporter)
        if request.check:
            return {"rows": checked.described()}
    told = set(reporter.notes)

    def tell(event: Event) -> None:
        if event.kind == "log" and event.text.startswith(_METRICS):
            follow(json.loads(event.text.removeprefix(_METRICS)))
        elif event.kind != "note" or event.text not in told:  # the ranks make the same checks
            reporter(event)

    crew = Crew(serve_training, count, joined=True, variables=variables, saves=True)
    try:
        return crew.run([vars(request)] * count, tell, stop_if_cancelled)[0]
    finally:
        crew.stop()


def serve_training(reporter: Reporter, message: Message) -> Result:
    """Trains a LoRA in a child process, from the fields of a request."""
    request = RewardRequest(**message) if "rewards" in message else FinetuneRequest(**message)
    return run_training(reporter, request, lambda rows: reporter.log(_METRICS + json.dumps(rows)))


def _prepare(request: Request, follow: "Follow", info: RankInfo, reporter: Reporter) -> Work:
    checked = _check(request, info, reporter)
    if request.check:
        return lambda ranks: {"rows": checked.described()}
    return partial(_train, checked, request.allow_changes, follow)


def _check(request: Request, info: RankInfo, reporter: Reporter) -> _Checked:
    if isinstance(request, RewardRequest):
        checked = _check_rewards(request, info, reporter)
    else:
        checked = _check_finetuning(request, info, reporter)

    from .checkpoint import check_checkpoint

    run, folder = checked.run, checked.folder
    if info.rank == 0:  # the others may be on machines that have no such folder
        folder.check()
        if folder.checkpoint.exists():
            check_checkpoint(folder.checkpoint, run.FORMAT, run.identity(), request.allow_changes)
    return checked


def _check_rewards(request: RewardRequest, info: RankInfo, reporter: Reporter) -> _Checked:
    settings, size = RewardSettings.among(vars(request)), request.size
    if info.world_size > settings.rollouts:
        raise H3Error(
            f"{info.world_size} devices cannot share an iteration's {settings.rollouts} clips. Use fewer "
            "devices, or more groups."
        )
    rewards = parse_rewards(request.rewards or [DEFAULT_REWARD])
    plan_shot(**size)  # so that no row is blamed for the size
    read = partial(read_dataset, user_path(request.data), request.task)
    rows = read(note=reporter.note)
    review_dataset(rows, size, reporter.note, reporter.watch("Checking the data"))
    if not request.rewards:
        reporter.note(f"No --reward was given, so the reward is {DEFAULT_REWARD}.")

    from .grpo.run import RewardTraining
    from .grpo.scoring import local_folder
    from .run_folder import RewardFolder

    for choice in rewards:
        if choice.source and not choice.source.startswith(HUB):
            local_folder(choice)
    context, networks = _open(request, rows, info, reporter)
    return _Checked(
        context,
        RewardTraining(networks, rows, size, rewards, settings),
        RewardFolder(user_path(request.out), reporter.note),
        rows,
        _row_entries(rows),
        lambda: _row_entries(read()),
        lambda: [_described(row) for row in rows],
    )


def _check_finetuning(request: FinetuneRequest, info: RankInfo, reporter: Reporter) -> _Checked:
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
    read = partial(read_clips, data, task, request.caption)
    originals = read(note=reporter.note)
    clips = sort_into_buckets(originals, limits, task, reporter.note, reporter.watch("Checking the data"))

    from .finetune.run import Finetuning
    from .run_folder import FinetuneFolder

    rows = [each.row for each in originals]
    context, networks = _open(request, rows, info, reporter)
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
    return _Checked(
        context,
        run,
        FinetuneFolder(folder_path, reporter.note),
        rows,
        _clip_entries(originals),
        lambda: _clip_entries(read()),
        lambda: [_described_clip(clip) for clip in clips],
    )


def _open(
    request: RunRequest, rows: Sequence[Row], info: RankInfo, reporter: Reporter
) -> tuple["Context", "Networks"]:
    """Opens the networks to train with from their headers, and checks that they suit the dataset's rows."""
    from ..weights.partition import check_partition
    from .networks import Networks

    has_references = rows[0].task == "references"
    context = replace(
        request.open_context(info),
        watch=reporter.watch,
        note=reporter.note,
        log=reporter.log,
        stop_if_cancelled=partial(stop_if_set, reporter.cancel),
    )
    networks = Networks.open(request.open_folder(), has_references)
    networks.embeddings(rows)
    for line in check_partition(networks.dit.partition, has_references, request.allow_hybrid):
        reporter.note(line)
    return context, networks


def _train(checked: _Checked, allow_changes: bool, follow: "Follow", ranks: "Ranks") -> Result:
    from ..base.devices import current_device
    from ..distributed.joining import use_device
    from .inputs import InputWatch
    from .loop import train

    context, run, folder = checked.context, checked.run, checked.folder
    models = [*run.networks.files, *run.networks.embeddings(checked.rows)]
    inputs = InputWatch(models, checked.entries, checked.read_again)
    use_device(ranks, context.device)
    with current_device(context.device):
        history = train(replace(context, ranks=ranks), run, folder, inputs, allow_changes, follow)
    context.log(f"Wrote {folder.lora}.")
    files = {"lora": str(folder.lora), "metrics": str(folder.metrics), "plot": str(folder.plot)}
    return files | {"iterations": len(history)} | run.results(folder, history)


def _row_entries(rows: Sequence[Row]) -> list["Entry"]:
    from .inputs import Entry

    return [
        Entry(row.location, (row.prompt, row.fields, row.media), [source.path for source in row.media])
        for row in rows
    ]


def _clip_entries(clips: Sequence[DatasetClip]) -> list["Entry"]:
    from .inputs import Entry

    return [
        Entry(clip.row.location, (clip.row.prompt, clip.sources), [source.path for source in clip.sources])
        for clip in clips
    ]


def _described(row: Row) -> Result:
    return {"prompt": row.prompt, "task": row.task, "media": len(row.media)}


def _described_clip(clip: Bucketed) -> Result:
    described, canvas = _described(clip.original.row), clip.shape.canvas
    if clip.own_keyframes:
        described |= {"task": "keyframes", "media": len(clip.own_keyframes)}
    size = {"width": canvas.width, "height": canvas.height, "frames": 1 if clip.is_still else clip.shape.frames}
    return described | size | {"clip": str(clip.original.clip.path), "has_sound": clip.sound() is not None}
