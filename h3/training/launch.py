"""Starting a training run, for `h3 train` and H3 Train alike. Its checks come before torch is imported."""

from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

from ..base.errors import H3Error
from ..base.files import AnyPath, user_path
from ..base.progress import Reporter
from ..distributed.child import Call
from ..distributed.launch import Result, Work, run_on_ranks
from ..distributed.rank_info import RankInfo
from ..pipeline.model_options import ModelOptions
from ..request.shot import plan_shot
from .dataset import read_dataset
from .review import review_dataset
from .rewards import DEFAULT_REWARD, parse_rewards
from .rows import Size
from .settings import Settings

# As in the published training runs: at H3's own size, one step keeps over 20 GB for backward.
USUAL_SIZE: Size = {"aspect_ratio": "16:9", "megapixels": 0.1}


class TrainingRequest(TypedDict):
    """What to train, as paths and JSON values only, since it travels to other processes."""

    model: ModelOptions
    data: AnyPath
    out: AnyPath
    task: str
    rewards: list[str]
    size: Size
    settings: dict[str, Any]  # the fields of `Settings`
    allow_hybrid: bool
    allow_changes: bool
    check: bool  # stop after the checks
    devices: int


def train_lora(reporter: Reporter, request: TrainingRequest) -> Result:
    return run_on_ranks(request["devices"], Call(train_lora, request), reporter, partial(_prepare, request))


def _prepare(request: TrainingRequest, info: RankInfo, reporter: Reporter) -> Work:
    settings, size = Settings(**request["settings"]), USUAL_SIZE | request["size"]
    if info.world_size > settings.rollouts:
        raise H3Error(
            f"{info.world_size} devices cannot share an iteration's {settings.rollouts} clips. Use fewer "
            "devices, or more groups."
        )
    rewards = parse_rewards(request["rewards"] or [DEFAULT_REWARD])
    plan_shot(**size)  # so that no row is blamed for the size
    rows = read_dataset(user_path(request["data"]), request["task"])
    review_dataset(rows, size, reporter.note, reporter.watch("Checking the data"))
    if not request["rewards"]:
        reporter.note(f"No --reward was given, so the reward is {DEFAULT_REWARD}.")

    from ..base.devices import current_device
    from ..distributed.joining import use_device
    from ..distributed.ranks import Ranks
    from ..weights.partition import check_partition
    from .networks import Networks
    from .run import Run, train
    from .run_folder import RunFolder

    model, has_references = ModelOptions(*request["model"]), rows[0].task == "references"
    context = replace(model.open_context(info), watch=reporter.watch, note=reporter.note, log=reporter.log)
    run = Run(Networks.open(model.open_folder(), has_references), rows, size, rewards, settings)
    run.networks.embeddings(rows)
    for line in check_partition(run.networks.dit.partition, has_references, request["allow_hybrid"]):
        reporter.note(line)
    if request["check"]:
        checked = [{"prompt": row.prompt, "task": row.task, "media": len(row.media)} for row in rows]
        return lambda ranks: {"rows": checked}

    def work(ranks: Ranks) -> Result:
        use_device(ranks, context.device)
        folder = RunFolder(user_path(request["out"]))
        with current_device(context.device):
            history = train(replace(context, ranks=ranks), run, folder, request["allow_changes"])
        reporter.log(f"Wrote {folder.lora}.")
        files = {"lora": str(folder.lora), "metrics": str(folder.metrics), "plot": str(folder.plot)}
        return files | {"iterations": len(history), "rewards": [entry["reward"] for entry in history]}

    return work
