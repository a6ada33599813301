"""Training from Python. Each keyword is named as its flag is, and `docs/training.md` lists them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base.files import AnyPath
from ..base.options import options_of
from ..base.reporting import Callback, H3Error, Reporter
from .launch import run_training
from .request import FinetuneRequest, RewardRequest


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
    cancel: threading.Event | None = None,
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
        cancel: once this event is set, the call saves the run and raises `Cancelled`.
        keywords: such as `iterations`, `learning_rate`, `rank`, `megapixels`, `num_frames` and `device`.
    """
    keywords |= {"model": model, "data": data, "out": out, "caption": caption, "sample_prompts": sample_prompts}
    return _run(FinetuneRequest, keywords, callback, cancel)


def train(
    model: AnyPath,
    data: AnyPath,
    out: AnyPath,
    *,
    rewards: Sequence[str] = (),
    callback: Callback | None = None,
    cancel: threading.Event | None = None,
    **keywords: Any,
) -> TrainedLora:
    """Trains a LoRA from rewards, as `h3 train` does. The same call again goes on where it stopped.

    `data` is a `.txt` or `.jsonl` of prompts, and each of `rewards` is `NAME[:WEIGHT][=MODEL]`. The rest is as
    for `finetune`.
    """
    keywords |= {"model": model, "data": data, "out": out, "rewards": rewards}
    return _run(RewardRequest, keywords, callback, cancel)


def _run(
    kind: type[RewardRequest | FinetuneRequest],
    keywords: dict[str, Any],
    callback: Callback | None,
    cancel: threading.Event | None,
) -> TrainedLora:
    for name in keywords:
        if name not in options_of(kind) or name == "check" or name.startswith("lora"):
            raise H3Error(f"There is no keyword called {name!r}. They are named as the flags are.")
    request = kind(**{name: value for name, value in keywords.items() if value is not None})
    reporter = Reporter.for_caller(callback, cancel)
    # A caller's own modes would stop the gradients, or change the result.
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        result = run_training(reporter, request)
    lora, plot, metrics = (Path(result[name]) for name in ("lora", "plot", "metrics"))
    return TrainedLora(lora, plot, metrics, result["iterations"], reporter.notes)
