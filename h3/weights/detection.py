"""Detecting which kind of model a file or folder holds, from the names of its tensors."""

import re
from collections.abc import Collection
from pathlib import Path

from ..base.errors import H3Error
from .kinds import Kind
from .lora.keys import is_lora
from .strangers import identify, lookalike
from .tensor_files import MAX_HEADER_BYTES, TensorFiles, read_header, read_index

_ORIGINAL = ("FL2VA", "Ref2VA")
# Where the official layouts keep each part, below a checkpoint's root.
PART_FOLDERS = {
    Kind.DIT: ("transformer", "transformer_ref", *(f"{side}/transformer" for side in _ORIGINAL)),
    Kind.TEXT_ENCODER: ("text_encoder", *(f"{side}/text_encoder" for side in _ORIGINAL)),
    Kind.VIDEO_VAE: ("vae", "video_vae", *(f"{side}/video_vae" for side in _ORIGINAL)),
    Kind.AUDIO_VAE: ("audio_vae", *(f"{side}/audio_vae" for side in _ORIGINAL)),
}
# Where ComfyUI keeps each part, below `models`: the folder's name, then its older one.
COMFY_FOLDERS = {
    Kind.DIT: ("diffusion_models", "unet"),
    Kind.TEXT_ENCODER: ("text_encoders", "clip"),
    Kind.VIDEO_VAE: ("vae",),
    Kind.AUDIO_VAE: ("vae",),
    Kind.LORA: ("loras",),
}

DIT_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
# Any two of a row tell its kind, so that a file which lacks a tensor is refused for that and not as a stranger.
_SIGNATURES = {
    ("video_patch_proj.weight", "audio_patch_proj.weight", "condition_proj.weight"): Kind.DIT,
    ("context_embedder.weight", "audio_proj_in.weight", "token_refiner.final_norm.weight"): Kind.DIT,
    ("decoder.register_tokens", *(f"decoder.transformer_blocks.0.scale{n}" for n in (1, 2))): Kind.VIDEO_VAE,
    ("pre_block.attn.q_bias", "pre_block.attn.zero_k_bias", "pre_block.attn.v_bias"): Kind.AUDIO_VAE,
}
_QWEN_SIGNATURE = (r"model\.(language_model\.)?layers\.49\.", r"(model\.)?visual\.deepstack_merger_list\.")
# A header without any of these words cannot have that kind's signature.
_WORDS = {
    Kind.DIT: (b"_patch_proj.weight", b"audio_proj_in.weight", b"token_refiner.final_norm"),
    Kind.TEXT_ENCODER: (b"deepstack_merger_list",),
    Kind.VIDEO_VAE: (b"blocks.0.scale",),
    Kind.AUDIO_VAE: (b"pre_block.attn.",),
}
_GGUF_NAMES_BYTES = 1 << 20
_SHARD = re.compile(r"-(\d+)-of-\d+\.safetensors$")
_FOLDER_FILE = re.compile(r"(diffusion_pytorch_)?model\.safetensors(\.index\.json)?")


def kind_of(path: Path) -> Kind | None:
    """Tells which kind of model a path holds, from headers alone. Anything else, or unreadable, gives None.

    A truncated download still has its kind, so that it is offered and then refused with the cause.
    Of a set of shards only the first has one, so that a list of files offers the set once.
    """
    if (shard := _SHARD.search(path.name)) and int(shard[1]) > 1:
        return None
    try:
        path = part_path(path)
        if not path.is_dir():
            return kind_in(read_header(path))
        if is_checkpoint(path) or is_comfy_models(path):
            return Kind.FOLDER
        folder = weights_folder(path)
        if index := read_index(folder):
            return kind_of_tensors(index)
        kinds = {kind_in(read_header(file)) for file in folder.glob("*.safetensors")}
        return kinds.pop() if len(kinds) == 1 else None
    except (H3Error, OSError):
        return None


def may_be(path: Path, kind: Kind) -> bool:
    """Says whether a file could be this kind of model. Far quicker than `kind_of`, since it parses nothing."""
    if _SHARD.search(path.name) or _FOLDER_FILE.fullmatch(path.name):
        return True
    try:
        with path.open("rb") as file:
            start = file.read(8)
            length = _GGUF_NAMES_BYTES if start.startswith(b"GGUF") else int.from_bytes(start, "little")
            header = file.read(length) if length <= MAX_HEADER_BYTES else b""
    except OSError:
        return False
    return any(word in header for word in _WORDS[kind])


def kind_in(files: TensorFiles) -> Kind | None:
    kind = kind_of_tensors(files.tensors)
    return None if kind and lookalike(files) else kind


def kind_of_tensors(names: Collection[str]) -> Kind | None:
    prefix = dit_prefix(names)
    for signature, kind in _SIGNATURES.items():
        if sum(prefix + name in names for name in signature) >= 2:
            return kind
    if sol_prefix(names) is not None:
        return Kind.VIDEO_VAE
    if is_lora(names):
        return Kind.LORA
    is_qwen = all(any(map(re.compile(pattern).match, names)) for pattern in _QWEN_SIGNATURE)
    return Kind.TEXT_ENCODER if is_qwen else None


def sol_prefix(names: Collection[str]) -> str | None:
    """Returns the prefix of a Sol-H3-VAE decoder's tensor names, or None if these are another model's."""
    signature = "blocks.0.scale1", "blocks.0.attn.to_qkv.weight", "x_embedder.weight"
    return next((prefix for prefix in ("", "decoder.") if all(prefix + n in names for n in signature)), None)


def dit_prefix(names: Collection[str]) -> str:
    return next((prefix for prefix in DIT_PREFIXES if any(name.startswith(prefix) for name in names)), "")


def part_path(path: Path) -> Path:
    """Returns the path to open: a file of an official layout stands for its folder of config and shards."""
    is_official = _SHARD.search(path.name) or _FOLDER_FILE.fullmatch(path.name)
    if is_official and path.exists() and (path.parent / "config.json").exists():
        path = path.parent
    return path.parent if path.name == "source" and (path.parent / "config.json").exists() else path


def weights_folder(part: Path) -> Path:
    return part / "source" if (part / "source").is_dir() else part


def is_checkpoint(folder: Path) -> bool:
    return any((folder / name).is_dir() for names in PART_FOLDERS.values() for name in names)


def is_comfy_models(folder: Path) -> bool:
    """Says whether a folder is ComfyUI's `models`. A checkpoint can have a `vae` too, but with a config."""
    if any((folder / name).is_dir() for name in (*COMFY_FOLDERS[Kind.DIT], *COMFY_FOLDERS[Kind.TEXT_ENCODER])):
        return True
    parts = (folder / name for names in PART_FOLDERS.values() for name in names)
    return (folder.name == "models" or (folder / "vae").is_dir()) and not any(
        (part / "config.json").exists() for part in parts
    )


def check_kind(files: TensorFiles, wanted: Kind) -> None:
    found = kind_in(files)
    if found is None and (stranger := identify(files)):
        raise H3Error(f"{files.path} is {stranger.what}, not H3's {wanted}. {stranger.way}")
    if found is None:
        which = " (Qwen3-VL-32B, with its vision tower)" if wanted is Kind.TEXT_ENCODER else ""
        raise H3Error(f"{files.path} is not H3's {wanted}{which}: its tensors are another model's. Pick H3's.")
    if found is not wanted:
        what = "a LoRA" if found is Kind.LORA else f"H3's {found}"
        raise H3Error(f"{files.path} is {what}, not its {wanted}. Pick the {wanted}.")
