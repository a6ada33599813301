"""Reading facts about any H3 MODEL, ours or another loader's, and checking it, without running it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_base
from comfy.ldm.minimax.model import FinalLayer
from comfy.patcher_extension import CallbacksMP

from ...h3.base.reporting import H3Error, Note
from ...h3.diffusion.latents import Masks
from ...h3.diffusion.schedule import MERGED, PICTURE_RECIPE, VSA, Recipe, Shifts
from ...h3.models.attention.approximate import Hints, parse_hints
from ...h3.pipeline.remake.record import Entry, weights_entry
from ...h3.pipeline.sample.fast_paths import Setup, model_recipe
from ...h3.weights.fast_h3 import FROM_LORA, FastH3, tell_fast_h3
from ...h3.weights.kinds import Kind
from ...h3.weights.partition import PartitionSigns, tell_partition
from ...h3.weights.tensor_files import read_header
from .attention import OVERRIDE
from .identity import LORA_INJECTION
from .layers import format_of, kernel_obstacle
from .model import VALUES_PER_ROW, Model
from .network import Hosted
from .protocol import MASK_ARGUMENTS

# Attachments that H3 LoRA leaves on a model.
RECIPE = "h3pack.recipe"  # of its last few-step LoRA
LORA_NAMES = "h3pack.lora_names"
LORA_RECORDS = "h3pack.lora_records"
LORA_HEADS = "h3pack.heads"  # how many per-step heads it has then
LORA_GATES = "h3pack.gates"  # whether one brought FastH3's

IMAGE_NEEDS_OUR_LOADER = (
    "H3 Sampler and H3 LoRA take H3-Image only from H3 Loader, and this model is from another loader. Pick "
    "H3-Image's file as H3 Loader's diffusion_model, and connect that model. Or keep this loader, and use "
    "ComfyUI's own LoRA loader and KSampler."
)

_HEAD = "diffusion_model.final_layer.video_out.weight"
_GUIDANCE_OPTIONS = ("sampler_cfg_function", "sampler_pre_cfg_function", "sampler_post_cfg_function")


def check_is_h3(model: Any) -> None:
    if not isinstance(model.model, comfy.model_base.MiniMaxH3):
        raise H3Error(f"The model is {type(model.model).__name__}, not MiniMax H3. Connect an H3 model.")
    if isinstance(model.model, getattr(comfy.model_base, "MiniMaxH3Image", ())):
        raise H3Error(IMAGE_NEEDS_OUR_LOADER)


def is_image(model: Any) -> bool:
    return isinstance(model.model, Model) and model.model.part.config.is_image


def check_model(model: Any) -> None:
    """Refuses a MODEL that H3 Sampler cannot run."""
    check_is_h3(model)
    lacks_heads = not isinstance(model.model.diffusion_model, Hosted) or _replacements(model)
    if lacks_heads and not host_takes_heads() and step_heads(model) > 1:
        raise H3Error(
            f"The model has {step_heads(model)} per-step heads, which this ComfyUI's own loaders cannot give "
            "it. Use H3 Loader and H3 LoRA, or update ComfyUI."
        )
    if any(model.model_options.get(name) for name in _GUIDANCE_OPTIONS):
        raise H3Error(
            "The model carries a guidance (CFG) patch, which H3 Sampler cannot follow. Remove it, or sample "
            "with ComfyUI's KSampler."
        )
    has_windows = model.model_options.get("context_handler")
    if has_windows and not hasattr(model.model, "map_context_window_to_modalities"):
        raise H3Error("This ComfyUI cannot cut H3's sound into context windows. Update it, or use H3 Extend.")


def check_masks(model: Any, masks: Masks) -> None:
    if any(mask is not None for mask in masks) and not (masks.holds_only_sound or takes_masks(model.model)):
        raise H3Error(
            "The latent has a noise mask, which this ComfyUI's own H3 model cannot follow. Load the model with "
            "H3 Loader, or update ComfyUI."
        )


def takes_masks(model: Any) -> bool:
    """Says whether a `BaseModel` takes noise masks, with a timestep for each row. Older ones ignore them."""
    return MASK_ARGUMENTS[1] in signature(type(model.diffusion_model).forward).parameters


def has_controlnet(model: Any) -> bool:
    """Says whether a MODEL has the Fun ControlNet, which runs on Ref2VA with or without references."""
    patches = model.model_options["transformer_options"].get("patches_replace", {}).get("dit", {})
    for patch in patches.values():
        while patch is not None:
            if "FunControl" in type(patch).__name__:
                return True
            patch = getattr(patch, "previous", None)
    return False


def shifts_of(model: Any) -> Shifts:
    sampling = model.get_model_object("model_sampling")
    return Shifts(sampling.shift, getattr(sampling, "audio_shift", None) or Shifts().audio)


def recipe_of(model: Any) -> Recipe:
    """Returns the sampling that a MODEL with its LoRAs was made for, with the shifts that it has now."""
    if is_image(model):
        return PICTURE_RECIPE
    recipe, shifts = model.get_attachment(RECIPE), shifts_of(model)
    if recipe is None:
        return model_recipe(_fast_h3_of(model), step_heads(model), shifts)
    return replace(recipe, shifts=shifts)


def loras_of(model: Any) -> tuple[Sequence[object], ...]:
    """Returns the name and strength of each LoRA that H3 LoRA applied to a MODEL."""
    return model.get_attachment(LORA_NAMES) or ()


def partition_of(model: Any) -> PartitionSigns:
    if isinstance(model.model, Model):
        return model.model.part.partition
    return tell_partition(_source_file(model), getattr(model.model.diffusion_model, "adaln_t_table", None))


def _fast_h3_of(model: Any) -> FastH3 | None:
    if isinstance(model.model, Model):
        return model.model.part.fast_h3
    path = _source_file(model)
    return tell_fast_h3(path, step_heads(model), partition_of(model)) if _has_gates(model, path) else None


def _source_file(model: Any) -> Path | None:
    if isinstance(model.model, Model):
        return model.model.part.weights.path
    arguments = model.cached_patcher_init[1] if model.cached_patcher_init else ()
    return Path(arguments[0]) if arguments and isinstance(arguments[0], str) else None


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
        fast_h3=FROM_LORA if model.get_attachment(LORA_GATES) else _fast_h3_of(model),
        sparse_node=_sparse_node(model),
        hints=_hints_of(model),
    )


def record_of(model: Any, note: Note) -> dict[str, Any]:
    """Returns a MODEL's file, LoRAs and approximate patches for a clip's settings, and notes those patches."""
    source = _source_file(model)
    found: dict[str, Any] = {"model": source and source.name, "loras": list(loras_of(model))}
    if cache := model.model_options["transformer_options"].get("easycache"):
        found["cache"] = cache.name
        note(
            f"{cache.name} skips steps by reusing earlier ones, which is approximate. The picture "
            "decides which, so the sound can suffer first. A render that resumes starts with an empty cache, "
            "so it can differ from an unbroken one."
        )
    if method := _sparse_node(model):
        found["sparse_attention_node"] = method
    if windows := model.model_options.get("context_handler"):
        found["context_windows"] = f"{windows.context_length} latents, overlapping by {windows.context_overlap}"
        if getattr(windows, "freenoise", False):
            note("H3 Sampler draws its own noise, so the context windows' freenoise is not used.")
    if any("spectrum" in str(key).lower() for keys in model.wrappers.values() for key in keys):
        note("Spectrum forecasts steps only in ComfyUI's own samplers, so here every step runs in full.")
    if model.patches:  # which ComfyUI merges into the weights
        found["lora_mode"] = MERGED
    return found


def weights_of(model: Any) -> list[Entry]:
    """Records a MODEL's file, where that is known, and the LoRAs that H3 LoRA applied to it."""
    source = _source_file(model)
    own = [] if source is None else [weights_entry(Kind.DIT, source)]
    return [*own, *(model.get_attachment(LORA_RECORDS) or ())]


def _hints_of(model: Any) -> Hints:
    """Returns the attention that a model's file recommends for each block, unless a node overrides it all."""
    network = model.model.diffusion_model
    if OVERRIDE in model.model_options["transformer_options"]:
        return ()
    if isinstance(model.model, Model):
        return network.hints
    holders = [getattr(block.attn, "comfy_attention", None) for block in network.blocks]  # in later hosts
    configs = [getattr(holder, "config", None) for holder in holders]
    return tuple(parse_hints(config or []) for config in configs) if any(configs) else ()


def chunking_of(model: Any) -> str | None:
    """Describes the chunk sizes that our network last ran with, or returns None if it had no choice."""
    return model.model.diffusion_model.tuning.summary if isinstance(model.model, Model) else None


def residency_of(model: Any) -> str:
    """Describes how many blocks of a model are on the device, roughly: ComfyUI places layers, not blocks."""
    depth = len(model.model.diffusion_model.blocks)
    resident = min(depth, round(depth * model.loaded_size() / model.model_size()))
    return f"{'about ' if 0 < resident < depth else ''}{resident} of {depth} blocks resident"


def step_heads(model: Any) -> int:
    """Counts a MODEL's per-step output heads once it is patched, by H3 LoRA or by ComfyUI's loaders."""
    patches, backup = model.patches.get(_HEAD, []), model.backup.get(_HEAD)
    # Clones share the network, which may hold another one's patches.
    weight = model.model.diffusion_model.final_layer.video_out.weight if backup is None else backup.weight
    outputs = max([comfy.lora.calculate_shape(patches, weight, _HEAD)[0], *_replacements(model)])
    return max(outputs // VALUES_PER_ROW, model.get_attachment(LORA_HEADS) or 1)


def host_takes_heads() -> bool:
    """Says whether this ComfyUI supports models with an output layer for each sampling step.

    Its network and its LoRA loader got that in one update.
    """
    return "sample_sigmas" in signature(FinalLayer.forward).parameters


def _has_gates(model: Any, path: Path | None) -> bool:
    """Says whether a MODEL has FastH3's gates. An older ComfyUI drops them, and then only the file tells."""
    attention = model.model.diffusion_model.blocks[0].attn
    if hasattr(attention, "to_gate_compress") or path is None:
        return getattr(attention, "to_gate_compress", None) is not None
    with suppress(H3Error):
        return any(".to_gate_compress." in name for name in read_header(path).tensors)
    return False


def _sparse_node(model: Any) -> str | None:
    """Returns the method of a MODEL's Model Sparse Attention node, or None. Its callback holds its state."""
    for callback in reversed(model.get_callbacks(CallbacksMP.ON_CLEANUP, "block_sparse_attention")):
        for state in (cell.cell_contents for cell in getattr(callback, "__closure__", None) or ()):
            if getattr(state, "vsa", False):
                return VSA
            if hasattr(state, "vsa"):
                return "sla" if getattr(state, "topk_ratio", 0) else "sol-attn"
    return None


def _replacements(model: Any) -> list[int]:
    """Returns the output sizes of the weights that ComfyUI's patches put in place of the video output layer."""
    changes = (patch[1] for patch in model.patches.get(_HEAD, []))
    return [len(change[1][0]) for change in changes if isinstance(change, tuple) and change[0:1] == ("set",)]
