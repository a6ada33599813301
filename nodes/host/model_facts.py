"""What can be told of any H3 MODEL, ours or another loader's, without running it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.model_base

from ...h3.checkpoints.partition import PartitionSigns, tell_partition
from ...h3.errors import H3Error
from ...h3.schedule import Shifts
from .model import Model

# Attachments that H3 LoRA leaves on a model.
TURBO_STEPS = "h3pack.steps"
LORA_NAMES = "h3pack.lora_names"


def check_is_h3(model: Any) -> None:
    if not isinstance(model.model, comfy.model_base.MiniMaxH3):
        raise H3Error(f"The model is {type(model.model).__name__}, not MiniMax H3. Connect an H3 model.")


def shifts_of(model: Any) -> Shifts:
    sampling = model.get_model_object("model_sampling")
    return Shifts(sampling.shift, getattr(sampling, "audio_shift", None) or Shifts().audio)


def turbo_steps(model: Any) -> int | None:
    """The steps that a turbo LoRA on this model was made for."""
    return model.get_attachment(TURBO_STEPS)


def loras_of(model: Any) -> tuple[Sequence[object], ...]:
    """The name and strength of each that H3 LoRA applied."""
    return model.get_attachment(LORA_NAMES) or ()


def partition_of(model: Any) -> PartitionSigns:
    if isinstance(model.model, Model):
        return model.model.part.partition
    return tell_partition(source_file(model), getattr(model.model.diffusion_model, "adaln_t_table", None))


def source_file(model: Any) -> Path | None:
    if isinstance(model.model, Model):
        return model.model.part.weights.path
    loaded = next(iter((model.cached_patcher_init or (None, ()))[1]), None)
    return Path(loaded) if isinstance(loaded, str) else None
