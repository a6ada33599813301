"""Recognising model files that users pick by mistake: what each is, and what does load it."""

import re
from typing import NamedTuple

from ..diffusion.geometry import CELL
from .embeddings import KEY
from .tensor_files import TensorFiles


class Stranger(NamedTuple):
    what: str
    way: str  # a whole sentence


EMBEDDING = Stranger(
    "a prompt embedding", "Put it in models/embeddings or --embeddings, and write embedding:NAME in the prompt."
)
_H3_IMAGE = Stranger(
    "H3-Image, a model for pictures with no audio stream",
    "Run it with ComfyUI's Load Diffusion Model, MiniMax H3 Image Conditioning and a stock sampler.",
)
_IMAGE_VAE = Stranger(
    "a VAE for single pictures, such as p-h3-image's", "Load it with ComfyUI's Load VAE, for that model."
)
_NOT_FOR_H3 = "It is another model's file, for ComfyUI's own loaders. Pick H3's."
_OWN_FILES = {
    "h3pack.latents": Stranger("a clip's saved latents", "Open it with `h3 decode` or H3 Load Latent."),
    "h3pack.training": Stranger("a training checkpoint", "Use the lora.safetensors beside it."),
}
# Each by the name of a tensor, after any prefix. The first that fits counts.
_BY_TENSOR = {
    r"control_proj_in\.weight": Stranger(
        "a Fun ControlNet",
        "In ComfyUI, put it in models/model_patches, for Load Model Patch and Apply MiniMax H3 Fun ControlNet.",
    ),
    r"in_blocks\.\d+\.(dwconv|out_norm)\.weight": Stranger(
        "H3's latent upscaler",
        "In ComfyUI, put it in models/latent_upscale_models, for Load Latent Upscale Model and MiniMax H3 "
        "Latent Upscale With Model. H3 Refine needs no such file.",
    ),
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
}


def lookalike(files: TensorFiles) -> Stranger | None:
    """Recognises a relative of H3 whose file would pass for one of H3's networks, or returns None."""
    names = files.tensors
    if any(name.endswith("video_patch_proj.weight") for name in names) and not any("audio" in n for n in names):
        return _H3_IMAGE
    head = names.get("decoder.proj_out.weight")
    is_image_vae = head is not None and head.shape[:1] == (3 * CELL**2,) and "decoder.register_tokens" in names
    return _IMAGE_VAE if is_image_vae else None


def identify(files: TensorFiles) -> Stranger | None:
    """Recognises a file that is neither one of H3's networks nor a LoRA, or returns None if it is unknown."""
    if known := lookalike(files) or _OWN_FILES.get(files.metadata.get("format", "")):
        return known
    if KEY in files.tensors:
        return EMBEDDING
    names = "\n".join(files.tensors)
    found = (stranger for name, stranger in _BY_TENSOR.items() if re.search(rf"(?m)(^|\.){name}$", names))
    return next(found, None)
