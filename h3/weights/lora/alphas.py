"""What a LoRA states for the whole file: the alpha of modules that have none, and its SwiGLU's order."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import H3Error
from ..tensor_files import TensorFiles, read_json
from .keys import TEXT_ENCODER_KEY

_GATE_FIRST = "swiglu_gate_first"


@dataclass(frozen=True)
class StatedAlpha:
    alpha: float
    exceptions: dict[str, float] = field(default_factory=dict)  # by a module's name, or the end of it
    stabilised: bool = False  # rsLoRA divides by the root of the rank
    rank: int = 0  # PEFT scales a LoKr by it even where no factor has one
    other_ranks: dict[str, float] = field(default_factory=dict)

    def scale(self, module: str, rank: int) -> float:
        size = rank or _for_module(self.other_ranks, module, self.rank)
        if not size:
            return 1.0
        return _for_module(self.exceptions, module, self.alpha) / (math.sqrt(size) if self.stabilised else size)


def stated_alpha(files: TensorFiles) -> StatedAlpha | None:
    try:
        config = _peft_config(files)
        if "lora_alpha" in config:
            alphas = _by_module(config.get("alpha_pattern"))
            return StatedAlpha(_number(config["lora_alpha"]), alphas, bool(config.get("use_rslora")))
        if "alpha" in config:  # LoKr's and LoHa's
            alphas, ranks = _by_module(config.get("alpha_pattern")), _by_module(config.get("rank_pattern"))
            return StatedAlpha(_number(config["alpha"]), alphas, rank=int(config["r"]), other_ranks=ranks)
        return StatedAlpha(_number(files.metadata["alpha"])) if "alpha" in files.metadata else None
    except H3Error:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise H3Error(
            f"{files.path} states its alpha in a way that cannot be read ({error}). Export it again."
        ) from None


def is_gate_first(files: TensorFiles) -> bool:
    """Says whether SimpleTuner trained a LoRA with diffusers' names, but the SwiGLU's gate before its value."""
    stated = _peft_config(files).get(_GATE_FIRST, files.metadata.get(_GATE_FIRST))
    return str(stated).lower() == "true"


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
