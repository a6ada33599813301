"""What a LoRA's trainer recorded beside the tensors: its alpha, and the order of its rows."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...base.reporting import H3Error
from ..tensor_files import TensorFiles, read_json
from .keys import TEXT_ENCODER_KEY

_GATE_FIRST = "swiglu_gate_first"
# Not `training_alpha`, which converters write for the record, whatever they did to the weights.
_ALPHA_NAMES = "lora_alpha", "network_alpha", "ss_network_alpha", "linear_alpha"
_RANK_NAMES = "lora_rank", "network_dim", "ss_network_dim", "linear_dim", "rank", "r"
# Where and how converters say that they multiplied the weights by the scale.
_REMARKS = "conversion", "application", "scale", "scaling_mode"
_BAKED = re.compile(r"baked|folded|pre-?scaled|unit_delta", re.IGNORECASE)


@dataclass(frozen=True)
class StatedAlpha:
    alpha: float
    exceptions: dict[str, float] = field(default_factory=dict)  # by a module's name, or the end of it
    stabilised: bool = False  # rsLoRA divides by the root of the rank
    rank: int = 0  # PEFT scales a LoKr by it even where no factor has one
    other_ranks: dict[str, float] = field(default_factory=dict)
    trained_rank: float = 0  # if known, it counts for every module, since fusing and resizing keep the scale

    def scale(self, module: str, rank: int) -> float:
        size: float = rank or _for_module(self.other_ranks, module, self.rank)
        if not size:
            return 1.0
        size = self.trained_rank or size
        return _for_module(self.exceptions, module, self.alpha) / (math.sqrt(size) if self.stabilised else size)


def stated_alpha(files: TensorFiles) -> StatedAlpha | None:
    """Returns the alpha in PEFT's config, or else the metadata's `alpha`."""
    with _reading_alpha(files):
        config = _peft_config(files)
        if "lora_alpha" in config:
            alphas = _by_module(config.get("alpha_pattern"))
            return StatedAlpha(_number(config["lora_alpha"]), alphas, bool(config.get("use_rslora")))
        if "alpha" in config:  # LoKr's, LoHa's and TaoMate's
            alphas, ranks = _by_module(config.get("alpha_pattern")), _by_module(config.get("rank_pattern"))
            return StatedAlpha(
                _number(config["alpha"]), alphas, rank=int(config.get("rank") or config["r"]), other_ranks=ranks
            )
        return StatedAlpha(_number(files.metadata["alpha"])) if "alpha" in files.metadata else None


def trainers_alpha(files: TensorFiles) -> StatedAlpha | None:
    """Returns the alpha that the metadata holds under a trainer's own name, unless it is in the weights."""
    if _is_baked(files):
        return None
    with _reading_alpha(files):
        alphas = _settings(files, _ALPHA_NAMES)
        if not alphas:
            return None
        rank = next(iter(_settings(files, _RANK_NAMES).values()), 0)
    if len(set(alphas.values())) > 1:
        stated = " and ".join(f"{name} {alpha:g}" for name, alpha in alphas.items())
        raise H3Error(f"{files.path} states different alphas: {stated}. Export it again.")
    stabilised = files.metadata.get("use_rslora", "").lower() == "true"
    return StatedAlpha(max(alphas.values()), stabilised=stabilised, trained_rank=rank)


def is_per_head(files: TensorFiles) -> bool:
    """Says whether the metadata states, as FlashGen's does, that each head's Q, K and V lie together."""
    metadata = files.metadata
    return metadata.get("key_format") == "minimax-h3-native" and metadata.get("qkv_layout") == "grouped"


def is_gate_first(files: TensorFiles) -> bool:
    """Says whether SimpleTuner trained a LoRA with diffusers' names, but the SwiGLU's gate before its value."""
    stated = _peft_config(files).get(_GATE_FIRST, files.metadata.get(_GATE_FIRST))
    return str(stated).lower() == "true"


@contextmanager
def _reading_alpha(files: TensorFiles) -> Iterator[None]:
    try:
        yield
    except H3Error:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise H3Error(
            f"{files.path} states its alpha in a way that cannot be read ({error}). Export it again."
        ) from None


def _is_baked(files: TensorFiles) -> bool:
    """Says whether a converter has already multiplied a LoRA's weights by alpha over rank."""
    metadata = files.metadata
    # musubi-tuner's does so as it renames lora_down to lora_A, and keeps the trainer's metadata.
    if "ss_network_module" in metadata and any(".lora_A." in name for name in files.tensors):
        return True
    return "baked_scale" in metadata or any(_BAKED.search(metadata.get(key, "")) for key in _REMARKS)


def _settings(files: TensorFiles, names: tuple[str, ...]) -> dict[str, float]:
    """Returns the numbers under these names in the metadata. Trainers write None or 0 for one left unset."""
    numbers = {
        name: _number(files.metadata[name]) for name in names if files.metadata.get(name, "None") != "None"
    }
    return {name: number for name, number in numbers.items() if number > 0}


def _peft_config(files: TensorFiles) -> dict[str, Any]:
    config = {}
    beside = files.path.with_name("adapter_config.json")
    if "lora_adapter_metadata" in files.metadata:
        config = json.loads(files.metadata["lora_adapter_metadata"])
    elif "alpha" not in files.metadata and files.path.stem == "adapter_model" and beside.exists():
        config = read_json(beside)
    # diffusers puts the component's name before each setting.
    return {key.rpartition(".")[2]: value for key, value in config.items() if not TEXT_ENCODER_KEY.match(key)}


def _by_module(patterns: dict[str, Any] | None) -> dict[str, float]:
    numbers = {}
    for pattern, number in (patterns or {}).items():
        name = pattern.removeprefix("^").replace("\\.", ".")
        if not name.replace(".", "").replace("_", "").isalnum():
            raise ValueError(f"{pattern} is not a module's name")
        numbers[name] = _number(number)
    return numbers


def _for_module(numbers: dict[str, float], module: str, default: float) -> float:
    return next((number for end, number in numbers.items() if f".{module}".endswith(f".{end}")), default)


def _number(value: Any) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{value} is not finite")
    return number
