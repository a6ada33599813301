"""What the keys of a LoRA mean, whichever trainer wrote them.

A key is some wrappers' names, a layer's name and a role. Dots and underscores count alike.
"""

import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from ...models.dit.block import MATRICES
from ..keymaps import diffusers_dit

HEADS = "final_layer.video_out", "final_layer.audio_out"
SPARSE_GATE = "attn.to_gate_compress"
TABLE = "adaln_t_table"

# Every layer of the DiT that has a weight, with block 0 standing for all blocks.
_IN_BLOCKS = *MATRICES, "norm1", "norm2", "attn.q_norm", "attn.k_norm"
_LAYERS = (
    *(f"{blocks}.0.{layer}" for blocks in ("blocks", "token_refiner.blocks") for layer in _IN_BLOCKS),
    "blocks.0.adaln_proj.linear",
    f"blocks.0.{SPARSE_GATE}",
    "video_patch_proj",
    "audio_patch_proj",
    "condition_proj",
    "time_embedder.proj_in",
    "time_embedder.proj_out",
    "token_refiner.final_norm",
    "final_layer.norm",
    "final_layer.adaln_proj.linear",
    *HEADS,
)
_NATIVE: dict[str, tuple[str, int | None]] = {layer.replace(".", "_"): (layer, None) for layer in _LAYERS}
_DIFFUSERS = {
    stored.removesuffix(".weight").replace(".", "_"): (layer, third if layer.endswith("qkv_proj") else None)
    for layer in _LAYERS
    for third, stored in enumerate(diffusers_dit(f"{layer}.weight").names)
}
# SimpleTuner can fuse Q, K and V under diffusers' names.
_DIFFUSERS |= {f"{name}kv": (layer, None) for name, (layer, third) in _DIFFUSERS.items() if third == 0}
# The words that trainers put before a layer's name. Any other may tell another network, such as a ControlNet.
_WRAPPER = re.compile(r"(base|model|diffusion|transformer|ref|unet|dit|pipe|module|orig_mod|lora|lycoris)_")
_BLOCK_NUMBER = re.compile(r"(?<=blocks[._])(0|[1-9][0-9]*)")

_ADAPTER_NAME = r"(\.(?!weight$|bias$)[^.]+)?(\.weight)?"  # PEFT's, which is mostly `default`
_ROLES = {
    "down": rf"[._]lora(_linear_layer)?[._](A|a|down){_ADAPTER_NAME}",
    "up": rf"[._]lora(_linear_layer)?[._](B|b|up){_ADAPTER_NAME}",
    **{
        factor: rf"\.{factor}{_ADAPTER_NAME}"
        for n in "12"
        for factor in (f"lokr_w{n}", f"lokr_w{n}_a", f"lokr_w{n}_b", f"hada_w{n}_a", f"hada_w{n}_b")
    },
    "magnitude": rf"\.(dora_scale|magnitude|lora_magnitude_vector{_ADAPTER_NAME})",
    "diff": r"\.(diff|w_norm)",
    "bias": r"\.(diff_b|b_norm)",
    "set_weight": r"\.set_weight",
    "set_bias": r"\.set_bias",
    "shape": r"\.reshape_weight",
    "alpha": r"\.(lora_)?alpha",
}
_ROLE = re.compile("|".join(f"(?P<{role}>{pattern})$" for role, pattern in _ROLES.items()))
# ComfyUI can aim a role at a layer's bias, as `video_out.bias.lora_up.weight`.
_OF_BIAS = {"diff": "bias", "set_weight": "set_bias"} | {
    role: f"bias_{role}" for role in ("down", "up", "alpha", "shape")
}
_WHOLE = re.compile(r"\.(weight|bias)$")

TEXT_ENCODER_KEY = re.compile(r"(lora_|lycoris_)?(te[0-9]?|text_encoders?)[._]")
# A tensor that changes nothing: a model's constant, or an attention hint.
CONSTANT_KEY = re.compile(rf"(^|\.)({TABLE}|rope\.inv_freq|comfy_attention\.config)$")


class Dialect(str, Enum):
    COMFY = "comfy"
    BARE = "bare"
    PEFT = "peft"
    KOHYA = "kohya"
    DIFFSYNTH = "diffsynth"


class Key(NamedTuple):
    module: str  # as the file names it
    layer: str  # our layer that it changes
    third: int | None  # which of Q, K and V, where the file keeps them apart
    role: str
    dialect: Dialect
    has_diffusers_name: bool


class Technique(NamedTuple):
    name: str
    in_comfyui: bool


_UNSUPPORTED = {
    re.compile(r"\.oft_blocks$"): Technique("OFT or BOFT", True),
    re.compile(r"\.[ab][12]\.weight$"): Technique("GLoRA", True),
    re.compile(r"\.b?oft_[Rs](\.|$)"): Technique("PEFT's OFT or BOFT", False),
    re.compile(r"\.(ia3_l|on_input)(\.|$)"): Technique("IA3", False),
    re.compile(r"\.vera_lambda_"): Technique("VeRA", False),
    re.compile(r"\.lora_E(\.|$)"): Technique("AdaLoRA", False),
    re.compile(r"\.(lora_mid|lokr_t2|hada_t[12])(\.|$)"): Technique("a convolution's Tucker factors", False),
}

# DiffSynth's prefix, or any name that PEFT gave the adapter. Others strip that, or use diffusers' layers.
_DIFFSYNTH = re.compile(r"^pipe\.dit\.|\.lora_[AB]\.[^.]+\.weight$")


def is_lora(tensor_names: Iterable[str]) -> bool:
    """Says whether these tensor names are those of a LoRA of any kind, for any model."""
    for name in tensor_names:
        if name.endswith((".weight", ".bias")) and "lora" not in name:  # most of any other file
            continue
        role = _ROLE.search(name)
        if (role and role.lastgroup not in ("alpha", "magnitude")) or unsupported_method(name):
            return True
    return False


def parse_key(name: str) -> Key | None:
    """Parses a LoRA tensor's name into its layer, role and dialect. Returns None unless it is for H3."""
    suffix = _ROLE.search(name) or _WHOLE.search(name)
    if suffix is None:
        return None
    module = name[: suffix.start()]
    role = suffix.lastgroup or f"set_{suffix[1]}"
    if module.endswith(".bias") and role in _OF_BIAS:
        module, role = module.removesuffix(".bias"), _OF_BIAS[role]
    if (found := _find_layer(module)) is None:
        return None
    layer, third, has_diffusers_name, is_wrapped = found
    if suffix.re is _WHOLE and layer not in HEADS:
        return None

    if "." not in module and is_wrapped:
        dialect = Dialect.KOHYA
    elif has_diffusers_name:
        dialect = Dialect.PEFT
    elif role in ("down", "up") and _DIFFSYNTH.search(name):
        dialect = Dialect.DIFFSYNTH
    else:
        dialect = Dialect.COMFY if is_wrapped else Dialect.BARE
    return Key(module, layer, third, role, dialect, has_diffusers_name)


def unsupported_method(name: str) -> Technique | None:
    return next((method for pattern, method in _UNSUPPORTED.items() if pattern.search(name)), None)


def _find_layer(module: str) -> tuple[str, int | None, bool, bool] | None:
    """Finds the DiT layer that a LoRA's module name means, or None.

    It comes with which of Q, K and V is meant, whether the name is diffusers', and whether a wrapper's name
    comes first.
    """
    module = module.replace("transformer.blocks", "model.blocks")  # which is not diffusers' transformer_blocks
    number = _BLOCK_NUMBER.search(module)
    whole = words = re.sub(r"[._]+", "_", _BLOCK_NUMBER.sub("0", module)).lstrip("_")
    while True:
        if found := _NATIVE.get(words) or _DIFFUSERS.get(words) or _DIFFUSERS.get(f"transformer_{words}"):
            layer = _BLOCK_NUMBER.sub(number[0], found[0]) if number else found[0]
            return layer, found[1], words not in _NATIVE, words != whole
        if not (wrapper := _WRAPPER.match(words)):
            return None
        words = words[wrapper.end() :]
