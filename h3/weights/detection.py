"""Detecting which kind of model a file or folder holds, from the names of its tensors.

That includes strangers: the files that users pick by mistake, for which it says what does load them.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..base.reporting import H3Error
from ..diffusion.geometry import CELL, VIDEO_CHANNELS
from .embeddings import KEY
from .header_limits import MAX_HEADER_BYTES
from .kinds import Kind
from .lora.keys import is_lora
from .tensor_files import TensorFiles, read_header, read_index, read_json

_ORIGINAL = ("FL2VA", "Ref2VA")
# H3-Image's download has each part twice. The one under the usual name is for MiniMax's own code.
IMAGE_FOLDERS = {Kind.DIT: "transformer_diffusers", Kind.VIDEO_VAE: "vae_diffusers"}

# Where the official layouts keep each part, below a checkpoint's root.
PART_FOLDERS = {
    Kind.DIT: (
        "transformer",
        "transformer_ref",
        *(f"{side}/transformer" for side in _ORIGINAL),
        IMAGE_FOLDERS[Kind.DIT],
    ),
    Kind.TEXT_ENCODER: ("text_encoder", *(f"{side}/text_encoder" for side in _ORIGINAL)),
    Kind.VIDEO_VAE: (
        "vae",
        "video_vae",
        *(f"{side}/video_vae" for side in _ORIGINAL),
        IMAGE_FOLDERS[Kind.VIDEO_VAE],
    ),
    Kind.AUDIO_VAE: ("audio_vae", *(f"{side}/audio_vae" for side in _ORIGINAL)),
}
# Where ComfyUI keeps each part, below `models`: the folder's name, then its older one.
COMFY_FOLDERS = {
    Kind.DIT: ("diffusion_models", "unet"),
    Kind.TEXT_ENCODER: ("text_encoders", "clip"),
    Kind.VIDEO_VAE: ("vae",),
    Kind.AUDIO_VAE: ("vae",),
    Kind.LORA: ("loras",),
    Kind.UPSCALER: ("latent_upscale_models",),
}

DIT_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
UPSCALER_PREFIX = "upscaler."
_UPSCALER_SIGNATURE = (
    "in_blocks.0.out_norm.weight",
    "out_blocks.0.out_norm.weight",
    "in_blocks.1.dwconv.weight",
)
# Any two of a row tell its kind, so that a file which lacks a tensor is refused for that and not as a stranger.
_SIGNATURES = {
    ("video_patch_proj.weight", "audio_patch_proj.weight", "condition_proj.weight"): Kind.DIT,
    ("context_embedder.weight", "audio_proj_in.weight", "token_refiner.final_norm.weight"): Kind.DIT,
    ("decoder.register_tokens", *(f"decoder.transformer_blocks.0.scale{n}" for n in (1, 2))): Kind.VIDEO_VAE,
    ("pre_block.attn.q_bias", "pre_block.attn.zero_k_bias", "pre_block.attn.v_bias"): Kind.AUDIO_VAE,
    _UPSCALER_SIGNATURE: Kind.UPSCALER,
    tuple(UPSCALER_PREFIX + name for name in _UPSCALER_SIGNATURE): Kind.UPSCALER,
}
_QWEN_SIGNATURE = (r"model\.(language_model\.)?layers\.49\.", r"(model\.)?visual\.deepstack_merger_list\.")
# A header without any of these words cannot have that kind's signature.
_WORDS = {
    Kind.DIT: (b"_patch_proj.weight", b"audio_proj_in.weight", b"token_refiner.final_norm"),
    Kind.TEXT_ENCODER: (b"deepstack_merger_list",),
    Kind.VIDEO_VAE: (b"blocks.0.scale",),
    Kind.AUDIO_VAE: (b"pre_block.attn.",),
    Kind.UPSCALER: (b"_blocks.0.out_norm.weight",),
}
_GGUF_NAMES_BYTES = 1 << 20
_SHARD = re.compile(r"-(\d+)-of-\d+\.safetensors$")
_OFFICIAL_FILE = re.compile(rf"{_SHARD.pattern}|^(diffusion_pytorch_)?model\.safetensors(\.index\.json)?$")


class Stranger(NamedTuple):
    what: str
    way: str  # a whole sentence


EMBEDDING = Stranger(
    "a prompt embedding", "Put it in models/embeddings or --embeddings, and write embedding:NAME in the prompt."
)
_PRUNA = Stranger(
    "a part of Pruna's P-H3-Image (P-Image-OSS), another model for single pictures",
    "Run it with ComfyUI's own nodes, or use MiniMax's H3-Image.",
)
_PRUNA_NAME = re.compile(r"(?<![a-z])p[-_](h3[-_]image|image[-_]oss)", re.IGNORECASE)
_NOT_FOR_H3 = "It is another model's file, for ComfyUI's own loaders. Pick H3's."
_OWN_FILES = {
    "h3pack.latents": Stranger("a clip's saved latents", "Open it with `h3 decode` or H3 Load Latent."),
    "h3pack.training": Stranger("a training checkpoint", "Use the lora.safetensors beside it."),
    "h3pack.finetuning": Stranger("a training checkpoint", "Use the lora.safetensors beside it."),
}
# Each by the name of a tensor, after any prefix. The first that fits counts.
_BY_TENSOR = {
    r"control_proj_in\.weight": Stranger(
        "a Fun ControlNet",
        "In ComfyUI, put it in models/model_patches, for Load Model Patch and Apply MiniMax H3 Fun ControlNet.",
    ),
    r"resizer\.in_blocks\.0\.out_norm\.weight": Stranger(
        "a 2D latent upscaler", "Use the 3D one, from huggingface.co/LBH-123-AI/Minimax_h3_latent_Upscaler."
    ),
    r"post_upsample_res_blocks\.0\.conv2\.bias": Stranger("an LTX latent upscaler", _NOT_FOR_H3),
    r"silu_t_emb_grid": Stranger(
        "a time embedding for LoRAs on a pruned model", "Give it to --lora-time-embedding, or to H3 LoRA."
    ),
    r"encoder\.down\.5\.block\.0\.nin_shortcut\.weight": Stranger(
        "the encoder alone of an H3 video VAE",
        "Use a file with both halves, or load this one with ComfyUI's Load VAE, for H3 Conditioning.",
    ),
    r"(taesd_decoder\.1|decoder\.22)\.(weight|bias)": Stranger(
        "a tiny VAE for previews", "In ComfyUI, put it in models/vae_approx."
    ),
    r"(token_embd|v\.patch_embd)\.weight": Stranger(
        "a text encoder in GGUF, or its vision tower",
        "Use a .safetensors text encoder, or the ComfyUI-GGUF pack's CLIP, which the H3 nodes take.",
    ),
    r"heatmap_head\.conv_layers\.0\.weight": Stranger(
        "SDPose, a pose estimator", "In ComfyUI, put it in models/checkpoints, for Load Checkpoint."
    ),
    r"encoder\.pan_blocks\.1\.cv4\.conv\.weight": Stranger(
        "RT-DETR, an object detector", "Load it with ComfyUI's Load Diffusion Model."
    ),
    r"head\.modulation": Stranger("a Wan diffusion model", _NOT_FOR_H3),
    r"adaln_single\.linear\.weight": Stranger("an LTX or PixArt diffusion model", _NOT_FOR_H3),
    r"double_blocks\.0\..*": Stranger("a Flux or Hunyuan diffusion model", _NOT_FOR_H3),
    r"input_blocks\.0\.0\.weight": Stranger("a Stable Diffusion model", _NOT_FOR_H3),
    r"encoder\.block\.0\.layer\.0\.SelfAttention\.q\.weight": Stranger("a T5 text encoder", _NOT_FOR_H3),
    r"(text|vision)_model\.embeddings\.position_embedding\.weight": Stranger("a CLIP model", _NOT_FOR_H3),
    r"layers\.49\.self_attn\.q_proj\.weight": Stranger(
        "a language model without Qwen3-VL's vision tower", "H3 needs Qwen3-VL-32B with it."
    ),
    r"layers\.0\.self_attn\.q_proj\.weight": Stranger(
        "a language model of fewer than 50 layers", "H3 needs Qwen3-VL-32B."
    ),
    r"decoder\.(conv_in|conv1)\.(conv\.)?weight": Stranger("a VAE of some other design", _NOT_FOR_H3),
    r"(blocks\.0\.block\.0|up\.0\.block\.0\.conv1)\.conv\.weight": Stranger(
        "a Hunyuan latent upscaler", _NOT_FOR_H3
    ),
}


def kind_of(path: Path) -> Kind | None:
    """Tells which kind of model a path holds, from headers alone. Anything else, or unreadable, gives None.

    A truncated download still has its kind, so that it is offered and then refused with the cause.
    Of a set of shards only the first has one, so that a list of files offers the set once.
    """
    shard = _SHARD.search(path.name)
    if shard and int(shard[1]) > 1:
        return None
    try:
        path = part_path(path)
        if not path.is_dir():
            return kind_in(read_header(path))
        if _part_folders(path) or is_comfy_models(path):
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
    if _OFFICIAL_FILE.search(path.name):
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
    return None if kind and _lookalike(files) else kind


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
    if _OFFICIAL_FILE.search(path.name) and path.exists() and (path.parent / "config.json").exists():
        path = path.parent
    return path.parent if path.name == "source" and (path.parent / "config.json").exists() else path


def weights_folder(part: Path) -> Path:
    return part / "source" if (part / "source").is_dir() else part


def _part_folders(root: Path) -> list[Path]:
    return [root / name for names in PART_FOLDERS.values() for name in names if (root / name).is_dir()]


def is_comfy_models(folder: Path) -> bool:
    """Says whether a folder is ComfyUI's `models`. A checkpoint can have a `vae` too, but with a config."""
    if any((folder / name).is_dir() for name in (*COMFY_FOLDERS[Kind.DIT], *COMFY_FOLDERS[Kind.TEXT_ENCODER])):
        return True
    has_configs = any((part / "config.json").exists() for part in _part_folders(folder))
    return not has_configs and (folder.name == "models" or (folder / "vae").is_dir())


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


def _lookalike(files: TensorFiles) -> Stranger | None:
    """Recognises a relative of H3 whose file would pass for one of H3's networks, or returns None."""
    names = files.tensors
    # Its diffusion model has H3's very tensors, so only its name or its folder tells.
    has_connector = files.path.is_dir() and (files.path.parent / "text_connector").is_dir()
    if has_connector or "text_connector.proj.weight" in names or _PRUNA_NAME.search(files.path.name):
        return _PRUNA
    stem = names.get("conv_in.weight") or names.get(f"{UPSCALER_PREFIX}conv_in.weight")
    if stem and stem.shape[1:2] != (VIDEO_CHANNELS,) and kind_of_tensors(names) is Kind.UPSCALER:
        return Stranger("an upscaler of other latents than H3's", _NOT_FOR_H3)
    head = names.get("decoder.proj_out.weight")
    is_image_vae = head is not None and head.shape[:1] == (3 * CELL**2,) and "decoder.register_tokens" in names
    return _PRUNA if is_image_vae and not has_image_tensors(files) else None


def has_image_tensors(files: TensorFiles) -> bool:
    """Says whether the tensors of a diffusion model or of a video VAE are those of H3-Image's."""
    if "post_quant_conv.weight" in files.tensors:
        return len(files.tensors["post_quant_conv.weight"].shape) == 4
    return kind_of_tensors(files.tensors) is Kind.DIT and not any("audio" in name for name in files.tensors)


def is_h3_image(path: Path) -> bool:
    """Says whether a diffusion model or a video VAE is H3-Image's, without checking it."""
    with suppress(H3Error, OSError):
        path = part_path(path)
        if path.is_dir():
            return "MiniMaxH3Image" in str(read_json(path / "config.json").get("_class_name"))
        return has_image_tensors(read_header(path))
    return False


def check_family(name: Path | str, is_image: bool, is_picture: bool) -> None:
    """Refuses a part of H3-Image for a clip, and a part of H3 for a picture."""
    if is_image and not is_picture:
        raise H3Error(
            f"{name} belongs to H3-Image, which makes single pictures: it has no frames or sound, and cannot "
            "work on a video or be trained. For those, use H3's files. For a picture, generate 1 frame "
            "(--frames 1), or set picture on H3 Shot."
        )
    if is_picture and not is_image:
        raise H3Error(
            f"{name} belongs to H3's video model, and a picture of 1 frame needs H3-Image's diffusion model "
            "and VAE, from Comfy-Org/MiniMax-H3-Image. Use those, or make a still of 5 frames."
        )


def identify(files: TensorFiles) -> Stranger | None:
    """Recognises a file that is neither one of H3's networks nor a LoRA, or returns None if it is unknown."""
    if known := _lookalike(files) or _OWN_FILES.get(files.metadata.get("format", "")):
        return known
    if KEY in files.tensors:
        return EMBEDDING
    names = "\n".join(files.tensors)
    for name, stranger in _BY_TENSOR.items():
        if re.search(rf"(?m)(^|\.){name}$", names):
            return stranger
    return None
