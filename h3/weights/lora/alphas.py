"""The alpha that a LoRA states for the whole file, for modules that have no `.alpha` of their own."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import H3Error
from ..tensor_files import TensorFiles, read_json


@dataclass(frozen=True)
class StatedAlpha:
    alpha: float
    exceptions: dict[str, float] = field(default_factory=dict)  # by a module's name, or the end of it
    stabilised: bool = False  # rsLoRA divides by the root of the rank

    def scale(self, module: str, rank: int) -> float:
        alpha = next((a for end, a in self.exceptions.items() if f".{module}".endswith(f".{end}")), self.alpha)
        return alpha / (math.sqrt(rank) if self.stabilised else rank)


def stated_alpha(files: TensorFiles) -> StatedAlpha | None:
    beside = files.path.with_name("adapter_config.json")
    try:
        if "lora_adapter_metadata" in files.metadata:
            return _from_peft_config(json.loads(files.metadata["lora_adapter_metadata"]))
        if "alpha" in files.metadata:
            return StatedAlpha(_number(files.metadata["alpha"]))
        if files.path.stem == "adapter_model" and beside.exists():
            return _from_peft_config(read_json(beside))
    except H3Error:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise H3Error(
            f"{files.path} states its alpha in a way that cannot be read ({error}). Export it again."
        ) from None
    return None


def _from_peft_config(config: dict[str, Any]) -> StatedAlpha:
    # diffusers puts the component's name before each setting.
    settings = {key.rpartition(".")[2]: value for key, value in config.items()}
    exceptions = {}
    for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
        name = pattern.removeprefix("^").replace("\\.", ".")
        if not name.replace(".", "").replace("_", "").isalnum():
            raise ValueError(f"{pattern} is not a module's name")
        exceptions[name] = _number(alpha)
    return StatedAlpha(_number(settings["lora_alpha"]), exceptions, bool(settings.get("use_rslora")))


def _number(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not finite")
    return number
