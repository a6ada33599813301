"""Training from Python. Each keyword is named as its flag is, and `docs/training.md` lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from ..base.arguments import listed, number, whole
from ..base.errors import H3Error
from ..base.files import AnyPath
from ..base.progress import Callback, Console, Reporter
from ..diffusion.geometry import DEFAULT_FRAMES, frames_for_seconds
from ..diffusion.sampler_settings import check_choice
from ..distributed.launch import Result
from ..pipeline.model_options import ModelOptions
from .data.prompts import TASKS
from .launch import FinetuneRequest, RunRequest, TrainingRequest, finetune_lora, train_lora
from .settings import FinetuneSettings, LoraSettings, RewardSettings

_SIZE = "width", "height", "aspect_ratio", "megapixels", "allow_untrained_length"
_MODEL = [name for name in ModelOptions._fields[1:] if not name.startswith("lora")]


@dataclass(frozen=True)
class TrainedLora:
    """The result of a training run: the paths of its LoRA, plot and metrics, its iterations and its notes."""

    lora: Path  # for `H3Pipeline.from_pretrained(loras=…)`
    plot: Path
    metrics: Path  # JSON Lines, with a row for each iteration
    iterations: int
    notes: list[str]


def finetune(
    model: AnyPath,
    data: AnyPath,
    out: AnyPath,
    *,
    caption: str = "",
    sample_prompts: Sequence[str] = (),
    callback: Callback | None = None,
    **keywords: Any,
) -> TrainedLora:
    """Trains a LoRA on clips and stills, as `h3 finetune` does. The same call again goes on where it stopped.

    Args:
        model: a checkpoint folder, or ComfyUI's `models` folder.
        data: a folder with a caption beside each clip, or a `.jsonl` or `.csv` that lists them.
        out: the folder for the LoRA, its checkpoint, the plot and the samples.
        caption: for the clips that have none.
        sample_prompts: for the clips that are made as it goes. The default is the first clip's caption.
        callback: gets each `Event`, and stops the work by raising. The default prints them to stderr.
        keywords: such as `iterations`, `learning_rate`, `rank`, `megapixels`, `num_frames` and `device`.
    """
    request = _request(model, data, out, FinetuneSettings, keywords)
    request["size"].pop("allow_untrained_length", None)  # a clip is as long as it is
    (caption,), prompts = _texts("caption", [caption]), _texts("sample_prompts", sample_prompts)
    return _run(finetune_lora, FinetuneRequest(**request, caption=caption, sample_prompts=prompts), callback)


def train(
    model: AnyPath,
    data: AnyPath,
    out: AnyPath,
    *,
    rewards: Sequence[str] = (),
    callback: Callback | None = None,
    **keywords: Any,
) -> TrainedLora:
    """Trains a LoRA from rewards, as `h3 train` does. The same call again goes on where it stopped.

    `data` is a `.txt` or `.jsonl` of prompts, and each of `rewards` is `NAME[:WEIGHT][=MODEL]`. The rest is as
    for `finetune`.
    """
    request = _request(model, data, out, RewardSettings, keywords)
    check_choice("task", request["task"], TASKS)
    request["size"] = {"width": 0, "height": 0} | request["size"]  # as the command's, so either resumes
    return _run(train_lora, TrainingRequest(**request, rewards=_texts("rewards", rewards)), callback)


def _request(
    model: AnyPath, data: AnyPath, out: AnyPath, kind: type[LoraSettings], keywords: dict[str, Any]
) -> RunRequest:
    def take(names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := keywords.pop(name, None)) is not None}

    options, size, settings = take(_MODEL), take(_SIZE), take([setting.name for setting in fields(kind)])
    length, rest = take(["num_frames", "seconds"]), take(["task", "allow_hybrid", "allow_changes"])
    if keywords:
        raise H3Error(f"There is no keyword called {next(iter(keywords))!r}. They are named as the flags are.")
    if len(length) > 1:
        raise H3Error("Give num_frames or seconds, not both.")
    size["frames"] = length.get("num_frames", DEFAULT_FRAMES)
    if "seconds" in length:
        size["frames"] = frames_for_seconds(number("seconds", length["seconds"]))

    types: dict[str, Any] = {"width": int, "height": int, "frames": int, "megapixels": float}
    types |= {setting.name: setting.type for setting in fields(kind)}
    for values in size, settings:
        for name, value in values.items():
            if types.get(name) in (int, float):
                values[name] = whole(name, value) if types[name] is int else number(name, value)
    for name in options.keys() & {"device", "dtype"}:
        options[name] = str(options[name]).removeprefix("torch.")
    return RunRequest(
        model=ModelOptions(model, **options),
        data=data,
        out=out,
        task=rest.get("task", "auto"),
        size=size,
        settings=settings,
        allow_hybrid=bool(rest.get("allow_hybrid")),
        allow_changes=bool(rest.get("allow_changes")),
        check=False,
        devices=1,
    )


def _texts(name: str, values: object) -> list[str]:
    texts = listed(name, values)
    if not all(isinstance(text, str) for text in texts):
        raise H3Error(f"{name} takes text, but was given {values!r:.80}.")
    return texts


def _run(
    launch: Callable[[Reporter, Any], Result], request: RunRequest, callback: Callback | None
) -> TrainedLora:
    if callback is not None and not callable(callback):
        raise H3Error(f"The callback is {callback!r}. Give a function that takes an Event.")
    reporter = Reporter(Console() if callback is None else callback)
    # A caller's own modes would stop the gradients, or change the result.
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        result = launch(reporter, request)
    lora, plot, metrics = (Path(result[name]) for name in ("lora", "plot", "metrics"))
    return TrainedLora(lora, plot, metrics, result["iterations"], reporter.notes)
