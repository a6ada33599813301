"""The published turbo LoRAs, and the sampling that each was distilled for.

No file says so itself, and many share one list of tensors. Each is known by its name, and some by their header.
"""

import hashlib
import math
import re
from pathlib import Path

import torch

from ...diffusion.schedule import Recipe, Shifts
from ...diffusion.solvers import RENOISE
from ..tensor_files import StoredTensor, TensorFiles

_LIGHTX2V = re.compile(r"(fl2|ref2)va?_(lightx2v_)?turbo_(?P<steps>[1-9][0-9]?)step_v[0-9]")
_LARRYVRH = re.compile(r"minimax_h3_turbo_((?P<steps>[1-9][0-9]?)step|v[0-9]+_step[0-9]+)")
_PER_STEP_HEADS = re.compile(r"(fl2|ref2)va[-_]acc[-_](?P<steps>[1-9][0-9]?)step")  # alibaba-pai's
_LARRYVRH_STEPS = 6  # its author gives 4 to 8
_SHIFTS_768P = Shifts(video=6.0)
_TURBO = "a turbo LoRA"
PIKA = Recipe("Pika H3 Flex", 6, (1.0, 0.75, 0.5, 0.25, 0.1, 0.04, 0.0), solver=RENOISE)
OPEN_2K = Recipe(
    "the open 2K stage", 3, (97 / 155, 0.5, 0.25, 0.0), _SHIFTS_768P, other_grids=((0.28, 0.14, 0.0),)
)
_ALPHAS = {
    "fl2v_turbo_4step_v0.1": 8.0,
    "fl2v_turbo_8step_v1.0": 8.0,
    "fl2v_turbo_4step_v1.0_768p": 128.0,
}
# Only the files as published: others' conversions and resizings have the alpha in their weights.
_PUBLISHED = re.compile(r"(minimax_h3_)?(?P<release>.*?)(_bf16)?( ?\([0-9]+\))?")

# How many tensors and values the published files hold. An ordinary LoRA of the same rank has as many.
_PEFT_SIZE, _COMFY_SIZE, _LARRYVRH_SIZE = (624, 691_798_016), (624, 978_059_472), (518, 389_896_192)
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
    """Returns the name of the release of lightx2v's that a file's header shows it to be, or None."""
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
    turbo = known_turbo(Path(f"{release}.safetensors") if release else files.path)
    is_larryvrh = _size(files) == _LARRYVRH_SIZE and files.metadata.get("application") == _LARRYVRH_FORMULA
    if turbo is None and is_larryvrh:
        return Recipe(_TURBO, _LARRYVRH_STEPS)
    return turbo


def resembles_turbo(files: TensorFiles) -> bool:
    """Says whether a file is laid out as the published turbo LoRAs are, which does not prove it to be one."""
    return has_lightx2v_tensors(files) or _is_lightx2v_conversion(files) or _size(files) == _LARRYVRH_SIZE


def has_lightx2v_tensors(files: TensorFiles) -> bool:
    return _size(files) == _PEFT_SIZE and _PEFT_KEY in files.tensors


def known_turbo(path: Path) -> Recipe | None:
    """Returns the sampling that a file's name stands for."""
    name = path.stem.lower()
    if found := _LIGHTX2V.search(name):
        return Recipe(_TURBO, int(found["steps"]), shifts=_SHIFTS_768P if "_768p" in name else Shifts())
    if found := _LARRYVRH.search(name) or _PER_STEP_HEADS.search(name):
        return Recipe(_TURBO, int(found["steps"] or _LARRYVRH_STEPS))
    if "pika_h3_flex" in name:
        return PIKA
    if "open_h3_regenerate_2k_lora" in name:
        return OPEN_2K
    return None


def release_alpha(files: TensorFiles, release: str | None) -> float | None:
    """Returns a release's alpha if the file is as published, since a conversion may have it in its weights."""
    is_as_published = has_lightx2v_tensors(files) and files.metadata.keys() == {*_PEFT_METADATA, "source"}
    return _ALPHAS.get(release) if release and is_as_published else None


def published_alpha(path: Path) -> float | None:
    """Returns the alpha of the turbo LoRA in the PEFT dialect that is published under this name."""
    found = _PUBLISHED.fullmatch(path.stem.lower())
    return _ALPHAS.get(found["release"]) if found else None


def disagreement(name: str, turbo: Recipe, earlier: Recipe | None) -> list[str]:
    """Returns a note if a turbo LoRA overrules an earlier one's settings, since the last of a stack decides."""
    if earlier is None or earlier == turbo:
        return []
    return [
        f"Two turbo LoRAs disagree: {name} comes last, so its {turbo} replace the earlier {earlier}. "
        "Both still change the weights, which neither was trained for."
    ]


def _is_lightx2v_conversion(files: TensorFiles) -> bool:
    return _size(files) == _COMFY_SIZE and files.metadata.get("source_format") == "Diffusers PEFT LoRA"


def _size(files: TensorFiles) -> tuple[int, int]:
    return len(files.tensors), sum(math.prod(tensor.shape) for tensor in files.tensors.values())
