"""Rewards by name: the pack's own, and those that installed packages offer. A name is never code."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...base.reporting import H3Error

if TYPE_CHECKING:  # the command line checks the rewards' names before it imports torch
    from ...diffusion.latents import Latents

ENTRY_POINTS = "h3pack.rewards"
MEASURES = ("sharpness", "motion", "loudness", "sync", "health")
MODELS = ("clip", "pickscore", "clap")
DEFAULT_REWARD = MEASURES[0]
HUB = "hub:"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True, eq=False)
class DecodedClip:
    """A sampled clip as a reward function gets it: its prompt, frames, sound and latents."""

    prompt: str
    fields: dict[str, Any]  # the rest of the dataset's row
    frames: NDArray[np.uint8]  # [frames, height, width, 3], RGB at 24 fps
    sound: NDArray[np.float32]  # [2, samples] at 32 kHz
    latents: "Latents"


class RewardChoice(NamedTuple):
    name: str
    weight: float = 1.0
    source: str = ""  # a folder, or hub:OWNER/NAME

    def __str__(self) -> str:
        return f"{self.name}:{self.weight!r}" + (f"={self.source}" if self.source else "")


def parse_rewards(texts: Sequence[str]) -> list[RewardChoice]:
    """Parses and checks rewards, each written NAME[:WEIGHT][=SOURCE]."""
    choices = [_parse(text) for text in texts]
    names = [choice.name for choice in choices]
    if twice := [name for name in names if names.count(name) > 1]:
        raise H3Error(
            f"The reward {twice[0]} is given twice. Give it once, with the weight that it should have."
        )
    if not any(choice.weight for choice in choices):
        raise H3Error(
            f"No reward has a weight, so nothing could be learnt. Name one, such as {DEFAULT_REWARD}."
        )
    return choices


def _parse(text: str) -> RewardChoice:
    head, _, source = (part.strip() for part in text.partition("="))
    name, has_weight, number = (part.strip() for part in head.partition(":"))
    names = dict.fromkeys([*MEASURES, *MODELS, *sorted(entry_points(group=ENTRY_POINTS).names)])
    if name not in names:
        raise H3Error(f"There is no reward called {name!r}: use {', '.join(names)}.")
    try:
        weight = float(number) if has_weight else 1.0
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise H3Error(f"The weight of the reward {name} is {number!r}. Write a number, as in {name}:0.5.")
    if name in MEASURES and source:
        raise H3Error(f"The reward {name} takes no model, but was given {source!r}. A weight is {name}:0.5.")
    if name in MODELS and not source:
        raise H3Error(f"The reward {name} needs a model: write {name}=FOLDER, or {name}={HUB}OWNER/NAME.")
    if source.startswith(HUB) and not _HUB_NAME.fullmatch(source.removeprefix(HUB)):
        raise H3Error(f"{source!r} is not the name of a model on the hub. Write {HUB}OWNER/NAME.")
    return RewardChoice(name, weight, source)
