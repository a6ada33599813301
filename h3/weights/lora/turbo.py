"""Telling which published few-step LoRA a file is, and the alpha that it leaves unsaid.

Few files say so, and many share one list of tensors. Each is known by its name, and some by their header.
"""

import hashlib
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ...base.options import numbers
from ...base.reporting import H3Error
from ...diffusion.grids import closed
from ...diffusion.schedule import Recipe, check_sigmas
from ..tensor_files import StoredTensor, TensorFiles
from .recipes import FLASHGEN, HYPERFLOW, OPEN_2K, PIKA, TAOMATE, TURBO, recipe_named, sounds_few_step

_ALPHAS = {
    "fl2v_turbo_4step_v0.1": 8.0,
    "fl2v_turbo_8step_v1.0": 8.0,
    "fl2v_turbo_4step_v1.0_768p": 128.0,
}
# Only the files as published: others' conversions and resizings have the alpha in their weights.
_PUBLISHED = re.compile(r"(minimax_h3_)?(?P<release>.*?)(_bf16)?( ?\([0-9]+\))?")
_WAN2GP = re.compile(r"minimax_h3_lightx2v_(?P<kind>.*step)_alpha(?P<alpha>[0-9]+)(?P<version>_v.*?)(_bf16)?")
# Names that only their folder explains.
_NAMELESS = re.compile(r"(adapter|adapter_model|lora_model_0)( ?\([0-9]+\))?")

# How many tensors and values the published files hold. An ordinary LoRA of the same rank has as many.
_PEFT_SIZE, _COMFY_SIZE, _LARRYVRH_SIZE = (624, 691_798_016), (624, 978_059_472), (518, 389_896_192)
_OPEN_2K_SIZE = 624, 3_113_091_072  # at rank 576
_TAOMATE_KEY, _TAOMATE_TENSORS = "blocks.0.attn.qkv_proj.lora_a", 416
_STATED_GRIDS = {"hyperflow_sigmas": HYPERFLOW, "base_schedule": FLASHGEN}
_PEFT_KEY = "transformer_blocks.0.attn.to_q.lora_A.default.weight"  # PEFT and diffusers save with a prefix
_PEFT_METADATA = {"format": "pt", "floating_dtype": "bfloat16"}
_FIRST_RUN = "/dmd_minimax_h3_t2va4/checkpointing/00000650/"  # in v0.1's `source`, which conversions keep
# Every release with this alpha is for FL2VA, and has the settings of 4step_v1.0_768p. Those with 8 differ.
_ALPHA_128 = _PEFT_METADATA | {"key_format": "minimax-h3-diffusers", "alpha": "128"}
_LARRYVRH_FORMULA = "W_eff = W + lora_B @ lora_A"
# SHA-256 of all that precedes the data in lightx2v's files for ComfyUI. Those of one alpha have the same
# metadata, but in an order of their own.
_COMFY_HEADERS = {
    "eadcdb12138db967789252da26d2abe41905b2579e1cf07b866a573e88d298fd": "fl2v_turbo_8step_v1.0",
    "0541a8b7d525096f45df5f6e8d076f49173cb2d3d58ad233e37e04a63677d78d": "fl2v_turbo_8step_v1.0_768p",
    "3db9fe99ff46229525c43cbe6ba5bafc8d96bdeb22ee69949ef61d4d58d561d8": "fl2v_turbo_4step_v1.0_768p",
    "e7a5b995877b2997c0055cad77d1a1ef48a28bc8fd388f8b19be601249e7d27c": "fl2v_turbo_4step_v1.1_768p",
    "53370bff715f074018793b9ebc71fa0ecd8bdfd8c5554a716ccf7bf5e6a6f745": "ref2v_turbo_4step_v0.1",
}


def release_of(files: TensorFiles) -> str | None:
    """Recognises from its header which of lightx2v's few-step LoRAs a file is, and returns its name or None."""
    if _FIRST_RUN in files.metadata.get("source", ""):
        return "fl2v_turbo_4step_v0.1"
    # A later release may have this header too, so here a published name comes first.
    if has_lightx2v_tensors(files) and files.metadata == _ALPHA_128 and known_turbo(files.path) is None:
        return "fl2v_turbo_4step_v1.0_768p"
    if _is_lightx2v_conversion(files):
        length = min(tensor.offset for tensor in files.tensors.values())
        header = StoredTensor(files.path, 0, torch.uint8, (length,)).read()
        return _COMFY_HEADERS.get(hashlib.sha256(header.numpy().tobytes()).hexdigest())
    return None


def turbo_of(files: TensorFiles, release: str | None) -> Recipe | None:
    """Returns the sampling that a LoRA was distilled for, or None if neither its header nor its name tells."""
    if release:
        return recipe_named(release)
    return _stated_recipe(files) or known_turbo(files.path) or _recipe_by_header(files)


def resembles_turbo(files: TensorFiles) -> bool:
    """Says whether a file is named or laid out as few-step LoRAs are, which does not prove it to be one."""
    is_laid_out = (
        has_lightx2v_tensors(files) or _is_lightx2v_conversion(files) or _size(files) == _LARRYVRH_SIZE
    )
    has_recipe_words = bool(files.metadata.keys() & {"fuse", "sampling"})  # PDMD's and DMAD's
    return is_laid_out or has_recipe_words or sounds_few_step(files.path.stem)


def has_lightx2v_tensors(files: TensorFiles) -> bool:
    return _size(files) == _PEFT_SIZE and _PEFT_KEY in files.tensors


def known_turbo(path: Path) -> Recipe | None:
    """Looks up a few-step LoRA's sampling settings by its file's name, or its folder's if that is generic."""
    return recipe_named(telling_name(path))


def telling_name(path: Path) -> str:
    """Returns the name to recognise a LoRA by: its file's, after its folder's if the file's is generic."""
    return f"{path.absolute().parent.name}/{path.name}" if _NAMELESS.fullmatch(path.stem) else path.name


def release_alpha(files: TensorFiles, release: str | None) -> float | None:
    """Returns the known alpha of a published few-step LoRA, if the file is unchanged.

    A conversion may have it in its weights.
    """
    is_as_published = has_lightx2v_tensors(files) and files.metadata.keys() == {*_PEFT_METADATA, "source"}
    return _ALPHAS.get(release) if release and is_as_published else None


def published_alpha(path: Path) -> float | None:
    """Returns the alpha of the turbo LoRA in the PEFT dialect that is published under this name."""
    found = _PUBLISHED.fullmatch(path.stem.lower())
    return _ALPHAS.get(found["release"]) if found else None


def wan2gp_alpha(path: Path) -> float | None:
    """Returns the alpha of a turbo LoRA that has Wan2GP's file name.

    That is the alpha of its release, which Wan2GP reaches by a strength.
    """
    found = _WAN2GP.fullmatch(path.stem.lower())
    return _ALPHAS.get(found["kind"] + found["version"], float(found["alpha"])) if found else None


def disagreement(name: str, turbo: Recipe, earlier: Recipe | None) -> list[str]:
    """Returns a note if a turbo LoRA overrules an earlier one's settings, since the last of a stack decides."""
    if earlier is None or earlier == turbo:
        return []
    return [
        f"Two turbo LoRAs disagree: {name} comes last, so its {turbo} replace the earlier {earlier}. "
        "Both still change the weights, which neither was trained for."
    ]


def _stated_recipe(files: TensorFiles) -> Recipe | None:
    """Returns the sampling settings of a LoRA whose metadata lists its own noise levels."""
    for key, recipe in _STATED_GRIDS.items():
        with suppress(H3Error):  # it is then known by its name, or not at all
            levels = numbers(key, files.metadata.get(key))
            check_sigmas(levels)
            if levels[0] == 1:
                return replace(recipe, steps=len(closed(levels)) - 1, grid=closed(levels))
    return None


def _recipe_by_header(files: TensorFiles) -> Recipe | None:
    """Recognises a few-step LoRA from its header, and returns the sampling settings that it was made for.

    This is for one that was renamed, or that is published under no name of its own.
    """
    metadata, size = files.metadata, _size(files)
    if size == _LARRYVRH_SIZE and metadata.get("application") == _LARRYVRH_FORMULA:
        return TURBO
    if size == _OPEN_2K_SIZE:
        return OPEN_2K
    if _TAOMATE_KEY in files.tensors and len(files.tensors) == _TAOMATE_TENSORS:
        return TAOMATE
    if _is_pika(files):
        return PIKA
    if metadata.get("format") == "fastvideo-lora-v2":
        return recipe_named(metadata.get("finetuned_model", ""))
    if metadata.get("converted_layout") == "comfyui_minimax_h3":  # by DMAD's own converter
        return recipe_named(metadata.get("source", ""))
    return None


def _is_pika(files: TensorFiles) -> bool:
    """Says whether a file is Pika's `fl2va/adapter.safetensors` or its twin: lightx2v's tensors, in float32."""
    folder, _, name = telling_name(files.path).partition("/")
    tensor = files.tensors.get(_PEFT_KEY)
    if (
        tensor is None
        or tensor.dtype != torch.float32
        or not name.startswith(("adapter.", "adapter ", "adapter("))
    ):
        return False
    return folder in ("fl2va", "ref2va") or _size(files) == _PEFT_SIZE


def _is_lightx2v_conversion(files: TensorFiles) -> bool:
    return _size(files) == _COMFY_SIZE and files.metadata.get("source_format") == "Diffusers PEFT LoRA"


def _size(files: TensorFiles) -> tuple[int, int]:
    return len(files.tensors), sum(math.prod(tensor.shape) for tensor in files.tensors.values())
