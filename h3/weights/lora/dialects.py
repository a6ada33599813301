"""What the keys of a LoRA mean, whichever trainer wrote them."""

import re
from enum import Enum
from typing import NamedTuple

from ...models.dit_block import MATRICES
from ..keymaps import diffusers_dit


class Dialect(str, Enum):
    COMFY = "comfy"
    BARE = "bare"
    PEFT = "peft"
    KOHYA = "kohya"
    DIFFSYNTH = "diffsynth"


class Key(NamedTuple):
    module: str  # as the file names it, less any prefix
    layer: str  # our layer that it changes
    part: int  # 0, or which of Q, K and V where the file keeps them apart
    role: str  # down, up, alpha or bias


# Every linear layer of the DiT, with block 0 standing for all blocks.
_LAYERS = (
    *(f"{blocks}.0.{layer}" for blocks in ("blocks", "token_refiner.blocks") for layer in MATRICES),
    "blocks.0.adaln_proj.linear",
    "video_patch_proj",
    "audio_patch_proj",
    "condition_proj",
    "time_embedder.proj_in",
    "time_embedder.proj_out",
    "final_layer.adaln_proj.linear",
    "final_layer.video_out",
    "final_layer.audio_out",
)
_KOHYA_PREFIX = "lora_unet_"
_PEFT_MODULES = {
    stored.removesuffix(".weight"): (layer, part)
    for layer in _LAYERS
    for part, stored in enumerate(diffusers_dit(f"{layer}.weight").names)
}
_MODULES = {
    **{layer: (layer, 0) for layer in _LAYERS},
    **{_KOHYA_PREFIX + layer.replace(".", "_"): (layer, 0) for layer in _LAYERS},
    **_PEFT_MODULES,
}
_ROLES = {
    ".lora_A.weight": "down",
    ".lora_A.default.weight": "down",
    ".lora_down.weight": "down",
    ".lora_B.weight": "up",
    ".lora_B.default.weight": "up",
    ".lora_up.weight": "up",
    ".alpha": "alpha",
    ".diff_b": "bias",
}
_PREFIX = re.compile(r"^(base_model\.model\.)?((model\.)?diffusion_model\.|transformer(_ref)?\.)?")
_BLOCK_NUMBER = re.compile(r"(?<=blocks[._])(0|[1-9][0-9]*)")
_UNSUPPORTED = {
    r"\.(dora_scale|lora_magnitude_vector)": "DoRA",
    r"\.diff$": "whole-weight differences (.diff)",
    r"\.set_weight$": "replacement weights (.set_weight)",
    r"\.lokr_": "LoKr",
    r"\.hada_": "LoHa",
}


def parse_key(name: str) -> Key | None:
    """What a tensor's name means, or None unless it is a LoRA tensor of one of H3's layers."""
    suffix = next((suffix for suffix in _ROLES if name.endswith(suffix)), None)
    if suffix is None:
        return None
    module = _PREFIX.sub("", name.removesuffix(suffix))
    if (found := _MODULES.get(_in_block_zero(module))) is None:
        return None
    layer, part = found
    if number := _BLOCK_NUMBER.search(module):
        layer = _BLOCK_NUMBER.sub(number[0], layer)
    return Key(module, layer, part, _ROLES[suffix])


def dialect_of(name: str, key: Key) -> Dialect:
    """The dialect that a key is in. Only A and B tell DiffSynth from the others with native names."""
    if key.module.startswith(_KOHYA_PREFIX):
        return Dialect.KOHYA
    if _in_block_zero(key.module) in _PEFT_MODULES:
        return Dialect.PEFT
    if ".default." in name:
        return Dialect.DIFFSYNTH
    return Dialect.BARE if name.startswith(key.module) else Dialect.COMFY


def unsupported_method(name: str) -> str | None:
    return next((method for pattern, method in _UNSUPPORTED.items() if re.search(pattern, name)), None)


def _in_block_zero(module: str) -> str:
    return _BLOCK_NUMBER.sub("0", module)
