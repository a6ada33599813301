"""The requests for a training run. They hold paths and JSON values only, to travel to other processes."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..base.files import AnyPath
from ..base.options import argument, option
from ..base.reporting import H3Error
from ..pipeline.model_options import ModelOptions
from ..request.request import Framing
from .data import clips, prompts
from .data.buckets import Limits
from .data.prompts import Size
from .grpo.rewards import DEFAULT_REWARD, HUB, MEASURES, MODELS
from .settings import FinetuneSettings, RewardSettings


def _check_texts(texts: Sequence[object]) -> None:
    if not all(isinstance(text, str) for text in texts):
        raise H3Error(f"A caption, a sample prompt or a reward takes text, but was given {texts!r:.80}.")


@dataclass(frozen=True, kw_only=True)
class RunRequest(Framing, ModelOptions):
    """The options that both kinds of training have, beside their settings."""

    out: AnyPath = argument("gets lora.safetensors, logs and clips", flag="--out", metavar="DIR")
    allow_hybrid: bool = option(False, "use FL2VA weights with references, or Ref2VA without")
    allow_changes: bool = option(False, "go on from a checkpoint of other settings, data or files")
    check: bool = option(False, "check the settings, the data and the model's headers, and stop")


@dataclass(frozen=True, kw_only=True)
class RewardRequest(RewardSettings, RunRequest):
    """A request to train a LoRA from rewards."""

    data: AnyPath = argument("a .jsonl, or a .txt with a prompt on each line", flag="--data")
    task: str = option(
        "auto", "what the rows' images are; auto: keyframes if they can be", choices=prompts.TASKS
    )
    rewards: Sequence[str] = option(
        (),
        f"{', '.join(MEASURES)}; or {', '.join(MODELS)} with a folder or {HUB}OWNER/NAME; "
        f"by default {DEFAULT_REWARD}",
        flag="--reward",
        metavar="NAME[:WEIGHT][=MODEL]",
        kind=list,
        check=_check_texts,
    )
    # As in the published training runs: at H3's own size, one step keeps over 20 GB for backward.
    megapixels: float = option(0.1, "the area, without a size; 0 is H3's own 768p")

    @property
    def size(self) -> Size:
        names = "width", "height", "frames", "aspect_ratio", "megapixels", "allow_untrained_length"
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class FinetuneRequest(FinetuneSettings, RunRequest):
    """A request to train a LoRA on example clips. Its size and length are the most that a clip may have."""

    data: AnyPath = argument(
        "a folder with a .txt caption beside each clip or still, or a .jsonl or .csv that lists them",
        flag="--data",
        metavar="FOLDER",
    )
    task: str = option(
        "auto",
        "keyframes and first-and-last give each clip its own frames as keyframes; auto does as the rows say",
        choices=clips.TASKS,
    )
    caption: str = option(
        "", "for the clips that have none", metavar="TEXT", check=lambda text: _check_texts([text])
    )
    sample_prompts: Sequence[str] = option(
        (),
        "for the sample clips, by default the first clip's caption",
        flag="--sample-prompt",
        metavar="TEXT",
        kind=list,
        check=_check_texts,
    )
    aspect_ratio: str = option(
        Limits().aspect_ratio, "one shape for all clips, in place of their own", metavar="W:H"
    )
    megapixels: float = option(Limits().megapixels, "the most area of a clip; 0 is H3's own 768p")

    @property
    def limits(self) -> Limits:
        return Limits(*(getattr(self, name) for name in Limits._fields))
