"""What a LoRA states for the whole file: the alpha of modules that have none, and its SwiGLU's order."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import H3Error
from ..tensor_files import TensorFiles, read_json
from .keys import is_text_encoder_key

_GATE_FIRST = "swiglu_gate_first"


@dataclass(frozen=True)
class StatedAlpha:
    alpha: float
    exceptions: dict[str, float] = field(default_factory=dict)  # by a module's name, or the end of it
    stabilised: bool = False  # rsLoRA divides by the root of the rank
    rank: int = 0  # PEFT scales a LoKr by it even where no factor has one
    other_ranks: dict[str, float] = field(default_factory=dict)

    def scale(self, module: str, rank: int) -> float:
        if not (size := rank or _for_module(self.other_ranks, module, self.rank)):
            return 1.0
        return _for_module(self.exceptions, module, self.alpha) / (math.sqrt(size) if self.stabilised else size)


def stated_alpha(files: TensorFiles) -> StatedAlpha | None:
    try:
        stated = _from_peft_config(_peft_config(files))
        if stated is None and "alpha" in files.metadata:
            return StatedAlpha(_number(files.metadata["alpha"]))
        return stated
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
    beside, config = files.path.with_name("adapter_config.json"), {}
    if "lora_adapter_metadata" in files.metadata:
        config = json.loads(files.metadata["lora_adapter_metadata"])
    elif "alpha" not in files.metadata and files.path.stem == "adapter_model" and beside.exists():
        config = read_json(beside)
    # diffusers puts the component's name before each setting.
    return {key.rpartition(".")[2]: value for key, value in config.items() if not is_text_encoder_key(key)}


def _from_peft_config(settings: dict[str, Any]) -> StatedAlpha | None:
    if "lora_alpha" in settings:
        alphas = _by_module(settings.get("alpha_pattern"))
        return StatedAlpha(_number(settings["lora_alpha"]), alphas, bool(settings.get("use_rslora")))
    if "alpha" in settings:  # LoKr's and LoHa's
        alphas, ranks = (_by_module(settings.get(key)) for key in ("alpha_pattern", "rank_pattern"))
        return StatedAlpha(_number(settings["alpha"]), alphas, rank=int(settings["r"]), other_ranks=ranks)
    return None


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
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not finite")
    return number
