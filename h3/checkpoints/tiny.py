"""Writes the tiny model as a checkpoint folder: offline, and the same bytes for the same seed."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import H3Error
from ..models import audio_decoder
from ..models.audio_vae import AudioVae
from ..models.dit import DiT
from ..models.video_vae import VideoVae
from ..presentation import IMAGE_SETTINGS, VIDEO_SETTINGS
from ..schedule import Shifts, check_seed
from . import configs, keymaps
from .tiny_model import AUDIO_VAE, DIT, QWEN, SPECIAL_IDS, VIDEO_VAE, random_weights

MARKER = "RANDOM_WEIGHTS.txt"
_COMPONENTS = {
    "text_encoder": ("transformers", "Qwen3VLForConditionalGeneration"),
    "tokenizer": ("transformers", "Qwen2TokenizerFast"),
    "processor": ("transformers", "Qwen3VLProcessor"),
    "vae": ("diffusers", "AutoencoderKLMiniMaxH3"),
    "audio_vae": ("diffusers", "AutoencoderKLMiniMaxH3Audio"),
    "transformer": ("diffusers", "MiniMaxH3Transformer3DModel"),
    "transformer_ref": ("diffusers", "MiniMaxH3Transformer3DModel"),
    "scheduler": ("diffusers", "MiniMaxH3Scheduler"),
    "audio_scheduler": ("diffusers", "MiniMaxH3Scheduler"),
}

# A file's content: text, JSON, or tensors, as its name says.
Files = dict[str, Any]


def write_tiny(folder: Path, seed: int = 0) -> None:
    """`folder` must be new, empty or an earlier tiny checkpoint, so that real weights are never overwritten."""
    check_seed(seed)
    try:
        if folder.exists() and not (folder / MARKER).exists() and any(folder.iterdir()):
            raise H3Error(f"{folder} already holds other files. Name a new or empty folder.")
        _write(folder, {MARKER: "H3 Pack's tiny checkpoint. Its weights are random: it makes only noise.\n"})
        _write(folder, _diffusers_layout(seed))
    except OSError as error:
        raise H3Error(f"Cannot write to {folder}: {error.strerror}.") from None


def ensure_tiny(folder: Path) -> Path:
    """Build it once. It appears whole, so an interrupted build is never taken for a checkpoint."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            write_tiny(draft)
            if not folder.is_dir():
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        if name.endswith(".safetensors"):
            data = safetensors.torch.save(content, {"format": "pt"})
        else:
            data = (json.dumps(content, indent=1) if name.endswith(".json") else content).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _stored(weights: Mapping[str, Tensor], locate: keymaps.KeyMap) -> dict[str, Tensor]:
    stored = {}
    for name, tensor in weights.items():
        source = locate(name)
        for stored_name, part in zip(source.names, source.split(tensor), strict=True):
            stored[stored_name] = part.contiguous().clone()
    return stored


def _diffusers_layout(seed: int) -> Files:
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    with torch.device("meta"):
        qwen = Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(json.loads(json.dumps(QWEN))))
        networks = {
            "transformer": (DiT(DIT), keymaps.diffusers_dit, _dit_settings()),
            "transformer_ref": (DiT(DIT), keymaps.diffusers_dit, _dit_settings()),
            "vae": (
                VideoVae(VIDEO_VAE),
                keymaps.diffusers_video_vae(VIDEO_VAE.decoder.head_dim),
                _video_settings(),
            ),
            "audio_vae": (AudioVae(AUDIO_VAE), keymaps.weight_normed_audio_vae, _audio_settings()),
        }
    files: Files = {"text_encoder/config.json": QWEN}
    qwen_weights = random_weights(qwen.state_dict(), seed, "text_encoder")
    files["text_encoder/model.safetensors"] = {name: w.bfloat16() for name, w in qwen_weights.items()}
    for part, (network, locate, settings) in networks.items():
        weights = random_weights(network.state_dict(), seed, part)
        files[f"{part}/diffusion_pytorch_model.safetensors"] = _stored(weights, locate)
        files[f"{part}/config.json"] = {"_class_name": _COMPONENTS[part][1], **settings}
    for part, shift in zip(("scheduler", "audio_scheduler"), Shifts(), strict=True):
        files[f"{part}/scheduler_config.json"] = {"_class_name": _COMPONENTS[part][1], "shift": shift}
    for part in "tokenizer", "processor":
        files |= {f"{part}/{name}": content for name, content in _tokenizer().items()}
    files |= {f"processor/{name}": content for name, content in _processor().items()}

    index: Files = {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks"}
    for part, hint in _COMPONENTS.items():
        index[part] = [*hint, {"type_hint": hint, "pretrained_model_name_or_path": ".", "subfolder": part}]
    return files | {"model_index.json": index, "modular_model_index.json": index}


def _tokenizer() -> Files:
    """Byte-level BPE with no merges: a token for each byte."""
    from tokenizers.pre_tokenizers import ByteLevel

    special = {str(index): {"content": token, "special": True} for token, index in SPECIAL_IDS.items()}
    ends = dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>")
    return {
        "vocab.json": {symbol: index for index, symbol in enumerate(sorted(ByteLevel.alphabet()))},
        "merges.txt": "#version: 0.2\n",
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": special,
            "unk_token": None,
            **ends,
        },
    }


def _processor() -> Files:
    shared = {"processor_class": "Qwen3VLProcessor"}
    return {
        "preprocessor_config.json": IMAGE_SETTINGS
        | shared
        | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": VIDEO_SETTINGS
        | shared
        | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }


def _dit_settings() -> dict[str, Any]:
    return configs.DIT_CONSTANTS | {
        "hidden_size": DIT.block.width,
        "num_attention_heads": DIT.block.heads,
        "attention_head_dim": DIT.block.head_dim,
        "ffn_dim": DIT.block.mlp_width,
        "num_layers": DIT.depth,
        "num_refiner_layers": DIT.refiner_depth,
        "text_dim": DIT.text_dim,
        "freq_dim": DIT.time_input_dim,
        "time_embed_hidden_dim": DIT.time_hidden_dim,
        "time_embed_dim": DIT.time_dim,
        "rope_freq_dim": DIT.rope_frequencies,
    }


def _video_settings() -> dict[str, Any]:
    encoder, decoder = VIDEO_VAE.encoder, VIDEO_VAE.decoder
    return configs.VIDEO_VAE_CONSTANTS | {
        "block_out_channels": encoder.widths,
        "layers_per_block": encoder.blocks_per_level,
        "norm_num_groups": encoder.norm_groups,
        "decoder_num_layers": decoder.depth,
        "decoder_num_attention_heads": decoder.width // decoder.head_dim,
        "decoder_attention_head_dim": decoder.head_dim,
        "decoder_ffn_mult": decoder.mlp_width // decoder.width,
        "latents_mean": VIDEO_VAE.statistics.mean,
        "latents_std": VIDEO_VAE.statistics.std,
    }


def _audio_settings() -> dict[str, Any]:
    return configs.AUDIO_VAE_CONSTANTS | {
        "encoder_dim": AUDIO_VAE.encoder_width,
        "latent_dim": AUDIO_VAE.feature_width,
        "decoder_dim": AUDIO_VAE.decoder_width,
        "num_attention_heads": AUDIO_VAE.heads,
        "decoder_kernel_sizes": audio_decoder.UPSAMPLE_KERNELS,
        "latents_mean": AUDIO_VAE.statistics.mean,
        "latents_std": AUDIO_VAE.statistics.std,
    }
