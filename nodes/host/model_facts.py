"""Reading facts about any H3 MODEL, ours or another loader's, without running it."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import comfy.model_base

from ...h3.base.errors import H3Error
from ...h3.diffusion.schedule import Shifts
from ...h3.models.attention_hints import Hints, parse_hints
from ...h3.pipeline.fast_paths import Setup
from ...h3.weights.fast_h3 import FastH3, tell_fast_h3
from ...h3.weights.partition import PartitionSigns, tell_partition
from .attention import OVERRIDE
from .distillation import has_gates, sparse_node, step_heads
from .identity import LORA_INJECTION
from .layers import format_of, kernel_obstacle
from .model import Model
from .protocol import MASK_ARGUMENTS

# Attachments that H3 LoRA leaves on a model.
TURBO_STEPS = "h3pack.steps"
LORA_NAMES = "h3pack.lora_names"


def check_is_h3(model: Any) -> None:
    if not isinstance(model.model, comfy.model_base.MiniMaxH3):
        raise H3Error(f"The model is {type(model.model).__name__}, not MiniMax H3. Connect an H3 model.")
    if isinstance(model.model, getattr(comfy.model_base, "MiniMaxH3Image", ())):
        raise H3Error(
            "The model is H3-Image, which makes pictures without sound. Sample it with ComfyUI's own nodes, "
            "or connect an H3 video model, which also makes stills."
        )


def takes_masks(model: Any) -> bool:
    """Says whether a `BaseModel` takes noise masks, with a timestep for each row. Older ones ignore them."""
    return MASK_ARGUMENTS[1] in signature(type(model.diffusion_model).forward).parameters


def has_controlnet(model: Any) -> bool:
    """Says whether a MODEL has the Fun ControlNet, which runs on Ref2VA with or without references."""
    patches = model.model_options["transformer_options"].get("patches_replace", {}).get("dit", {})
    for patch in patches.values():
        while patch is not None and "FunControl" not in type(patch).__name__:
            patch = getattr(patch, "previous", None)
        if patch is not None:
            return True
    return False


def shifts_of(model: Any) -> Shifts:
    sampling = model.get_model_object("model_sampling")
    return Shifts(sampling.shift, getattr(sampling, "audio_shift", None) or Shifts().audio)


def turbo_steps(model: Any) -> int | None:
    """Returns the number of steps that a turbo LoRA on the MODEL was made for, or None."""
    return model.get_attachment(TURBO_STEPS)


def loras_of(model: Any) -> tuple[Sequence[object], ...]:
    """Returns the name and strength of each LoRA that H3 LoRA applied to a MODEL."""
    return model.get_attachment(LORA_NAMES) or ()


def has_merged_patches(model: Any) -> bool:
    """Says whether ComfyUI merges any LoRAs into a MODEL's weights."""
    return bool(model.patches)


def partition_of(model: Any) -> PartitionSigns:
    if isinstance(model.model, Model):
        return model.model.part.partition
    return tell_partition(source_file(model), getattr(model.model.diffusion_model, "adaln_t_table", None))


def fast_h3_of(model: Any) -> FastH3 | None:
    if isinstance(model.model, Model):
        return model.model.part.fast_h3
    path = source_file(model)
    return tell_fast_h3(path, step_heads(model), partition_of(model)) if has_gates(model, path) else None


def source_file(model: Any) -> Path | None:
    if isinstance(model.model, Model):
        return model.model.part.weights.path
    loaded = next(iter((model.cached_patcher_init or (None, ()))[1]), None)
    return Path(loaded) if isinstance(loaded, str) else None


def setup_of(model: Any) -> Setup:
    """Gathers what a MODEL's fast paths depend on. ComfyUI merges other loaders' LoRAs, so only ours count."""
    block, device = model.model.diffusion_model.blocks[0], model.load_device
    dtype, format = model.model.get_dtype_inference(), format_of(block.mlp.fc1)
    obstacle = None if format is None else kernel_obstacle(block.mlp.fc1, device, dtype)
    has_loras = bool(model.get_injections(LORA_INJECTION))
    return Setup(
        device,
        dtype,
        block.attn.head_dim,
        format,
        obstacle,
        has_loras,
        is_ours=isinstance(model.model, Model),
        fast_h3=fast_h3_of(model),
        sparse_node=sparse_node(model),
        hints=_hints_of(model),
    )


def _hints_of(model: Any) -> Hints:
    """Returns the attention that a model's file names for each block, unless another node overrides it all."""
    network = model.model.diffusion_model
    if OVERRIDE in model.model_options["transformer_options"]:
        return ()
    if isinstance(model.model, Model):
        return network.hints
    holders = [getattr(block.attn, "comfy_attention", None) for block in network.blocks]  # in later hosts
    configs = [getattr(holder, "config", None) for holder in holders]
    return tuple(parse_hints(config or []) for config in configs) if any(configs) else ()


def chunking_of(model: Any) -> str | None:
    """Describes the chunking that our network used in its last forward, or returns None if it had no choice."""
    return model.model.diffusion_model.tuning.summary if isinstance(model.model, Model) else None


def residency_of(model: Any) -> str:
    """Describes how many blocks of a model are on the device, roughly: ComfyUI places layers, not blocks."""
    depth = len(model.model.diffusion_model.blocks)
    resident = min(depth, round(depth * model.loaded_size() / model.model_size()))
    return f"{'about ' if 0 < resident < depth else ''}{resident} of {depth} blocks resident"
