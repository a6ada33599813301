"""Writes the tiny model as a checkpoint folder in any layout: offline, and the same bytes for the same seed."""

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.reporting import H3Error, check_transformers_imports
from ..base.writing import move
from ..diffusion.schedule import Shifts, check_seed
from ..models.dit.network import DiT, DiTConfig
from ..models.functional import LatentStatistics, frequency_ladder
from ..models.linears import without_weights
from ..models.text_encoder.encoder import UNUSED_TENSORS, check_transformers
from ..models.vae import audio as audio_decoder
from ..models.vae.audio import AudioVae, AudioVaeConfig
from ..models.vae.video import VideoVae, VideoVaeConfig
from ..request.qwen_inputs import IMAGE_SETTINGS, VIDEO_SETTINGS
from . import configs, keymaps
from .kinds import Layout
from .partition import Partition
from .qwen import OWN_TOKENIZER
from .settings import Settings, as_metadata
from .tensor_files import as_safetensors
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
_DITS = {Partition.FL2VA: "transformer", Partition.REF2VA: "transformer_ref"}

# A file's content: text, JSON, or `Tensors`, as its name says.
Files = dict[str, Any]
Networks = Mapping[str, dict[str, Tensor]]  # each network's weights, by its folder's name in diffusers' layout


class Tensors(NamedTuple):
    tensors: dict[str, Tensor]
    settings: Settings | None = None


def write_tiny(folder: Path, seed: int = 0, layout: Layout = Layout.DIFFUSERS) -> None:
    """Writes a tiny checkpoint to a new or empty folder, or over an earlier one, never over real weights."""
    check_seed(seed)
    notice = (
        f"H3 Pack's tiny checkpoint ({layout.value} layout). Its weights are random: it makes only noise.\n"
    )
    try:
        is_ours = (folder / MARKER).exists() and (folder / MARKER).read_bytes() == notice.encode()
        if folder.exists() and not is_ours and any(folder.iterdir()):
            raise H3Error(f"{folder} already holds other files. Name a new or empty folder.")
        write_files(folder, {MARKER: notice})
        weights = _weights(seed)
        if layout is Layout.DIFFUSERS:
            files = diffusers_files(weights, (DIT, VIDEO_VAE, AUDIO_VAE), QWEN, _tokenizer())
        else:
            files = _original_files(weights) if layout is Layout.ORIGINAL else _comfy_files(weights)
        write_files(folder, files)
    except OSError as error:
        raise H3Error(f"Cannot write to {folder}: {error.strerror}.") from None


def ensure_tiny(folder: Path) -> Path:
    """Writes the tiny checkpoint unless it exists. It appears whole, so an interrupted one is never used."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            write_tiny(draft)
            if not folder.is_dir():
                move(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        if name.endswith(".safetensors"):
            # One entry, since the library writes several in any order.
            metadata = {"format": "pt"} if content.settings is None else as_metadata(content.settings)
            data = as_safetensors(content.tensors, metadata)
        elif name.endswith(".json"):
            data = json.dumps(content, indent=1).encode()
        else:
            data = content.encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def diffusers_files(
    weights: Networks, sizes: tuple[DiTConfig, VideoVaeConfig, AudioVaeConfig], qwen: Settings, tokenizer: Files
) -> Files:
    """Returns a small model's files in diffusers' layout."""
    dit, video_vae, audio_vae = sizes
    networks = {
        **{part: (keymaps.diffusers_dit, _dit_settings(dit)) for part in _DITS.values() if part in weights},
        "vae": (keymaps.diffusers_video_vae(video_vae.decoder.head_dim), _video_settings(video_vae)),
        "audio_vae": (keymaps.weight_normed_audio_vae, _audio_settings(audio_vae)),
    }
    files = _qwen_folders(weights["text_encoder"], qwen, tokenizer)
    for part, (locate, settings) in networks.items():
        files[f"{part}/diffusion_pytorch_model.safetensors"] = Tensors(_stored(weights[part], locate))
        files[f"{part}/config.json"] = {"_class_name": _COMPONENTS[part][1], **settings}
    for part, shift in zip(("scheduler", "audio_scheduler"), Shifts(), strict=True):
        files[f"{part}/scheduler_config.json"] = {"_class_name": _COMPONENTS[part][1], "shift": shift}

    index: Files = {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks"}
    for part, hint in _COMPONENTS.items():
        if part in weights or part not in _DITS.values():
            index[part] = [*hint, {"type_hint": hint, "pretrained_model_name_or_path": ".", "subfolder": part}]
    return files | {"model_index.json": index, "modular_model_index.json": index}


def _original_files(weights: Networks) -> Files:
    decoder = VIDEO_VAE.decoder
    shared = _qwen_folders(weights["text_encoder"], QWEN, _tokenizer()) | {
        "transformer/config.json": {"num_layers": DIT.depth, "token_refiner_num_layers": DIT.refiner_depth},
        "video_vae/config.json": _statistics(VIDEO_VAE.statistics),
        "video_vae/source/config.json": {
            "norm_num_groups": VIDEO_VAE.encoder.norm_groups,
            "vit_decoder_kwargs": {"num_layers": decoder.depth, "dim_head": decoder.head_dim},
        },
        "video_vae/source/model.safetensors": Tensors(_native_video_vae(weights["vae"])),
        "audio_vae/config.json": {"num_attention_heads": AUDIO_VAE.heads, **_statistics(AUDIO_VAE.statistics)},
        "audio_vae/model.safetensors": Tensors(_stored(weights["audio_vae"], keymaps.weight_normed_audio_vae)),
    }
    files: Files = {}
    for partition, part in _DITS.items():
        dit = _stored(_native_dit(weights[part]), keymaps.per_head_dit(DIT.block.head_dim))
        index = {"_minimax_h3": {"partition": partition.value, "sigma_shift_scales": Shifts()._asdict()}}
        side = shared | _sharded("transformer", dit) | {"model_index.json": index}
        files |= {f"{partition}/{name}": content for name, content in side.items()}
    return files


def _comfy_files(weights: Networks) -> Files:
    qwen = {
        keymaps.comfy_qwen(name.removeprefix("model.")).names[0]: tensor
        for name, tensor in weights["text_encoder"].items()
        if not re.search(UNUSED_TENSORS, name)
    }
    video = _native_video_vae(weights["vae"])
    video |= {name: torch.tensor(values) for name, values in _statistics(VIDEO_VAE.statistics).items()}
    audio = {name: torch.tensor(values) for name, values in _statistics(AUDIO_VAE.statistics).items()}
    for name, tensor in weights["audio_vae"].items():
        source = keymaps.weight_normed_audio_vae(name)
        audio[name] = source.join(*source.split(tensor))  # rounded as the other layouts' is when it is read
    files = {
        "text_encoders/qwen3vl_minimax_h3_tiny.safetensors": Tensors(qwen, QWEN),
        "vae/minimax_h3_video_vae_tiny.safetensors": Tensors(video, _video_settings(VIDEO_VAE)),
        "vae/minimax_h3_audio_vae_tiny.safetensors": Tensors(audio, _audio_settings(AUDIO_VAE)),
    }
    for partition, part in _DITS.items():
        dit = Tensors(_native_dit(weights[part]))
        files[f"diffusion_models/minimax_h3_{partition.value}_tiny.safetensors"] = dit
    return files | {f"text_encoders/{OWN_TOKENIZER}/{name}": content for name, content in _tokenizer().items()}


def _weights(seed: int) -> Networks:
    """Draws the random weights of each of the tiny model's networks, under that network's own names."""
    check_transformers_imports()
    check_transformers()
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    with without_weights():
        networks = {
            **dict.fromkeys(_DITS.values(), DiT(DIT)),
            "vae": VideoVae(VIDEO_VAE),
            "audio_vae": AudioVae(AUDIO_VAE),
            "text_encoder": Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(copy.deepcopy(QWEN))),
        }
    weights = {part: random_weights(network.state_dict(), seed, part) for part, network in networks.items()}
    return weights | {"text_encoder": {name: w.bfloat16() for name, w in weights["text_encoder"].items()}}


def _stored(weights: Mapping[str, Tensor], locate: keymaps.KeyMap) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        source = locate(name)
        stored |= dict(zip(source.names, source.split(tensor), strict=True))
    return stored


def _native_dit(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return weights | {configs.ROPE_TENSOR: frequency_ladder(DIT.rope_frequencies, DIT.rope_theta)}


def _native_video_vae(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return weights | {"decoder.mask_token": torch.zeros(1, 1, VIDEO_VAE.decoder.width)}


def _sharded(folder: str, tensors: dict[str, Tensor]) -> Files:
    shard_of = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    files: Files = {f"{folder}/model.safetensors.index.json": {"weight_map": shard_of}}
    for name, shard in shard_of.items():
        files.setdefault(f"{folder}/{shard}", Tensors({})).tensors[name] = tensors[name]
    return files


def _statistics(statistics: LatentStatistics) -> Settings:
    return {"latents_mean": statistics.mean, "latents_std": statistics.std}


def _qwen_folders(weights: dict[str, Tensor], qwen: Settings, tokenizer: Files) -> Files:
    files: Files = {"text_encoder/config.json": qwen, "text_encoder/model.safetensors": Tensors(weights)}
    for part in "tokenizer", "processor":
        files |= {f"{part}/{name}": content for name, content in tokenizer.items()}
    shared = {"processor_class": "Qwen3VLProcessor"}
    image = IMAGE_SETTINGS | shared | {"image_processor_type": "Qwen2VLImageProcessorFast"}
    video = VIDEO_SETTINGS | shared | {"video_processor_type": "Qwen3VLVideoProcessor"}
    files["processor/preprocessor_config.json"] = image
    files["processor/video_preprocessor_config.json"] = video
    return files


def _tokenizer() -> Files:
    """Returns the files of a toy tokenizer: byte-level BPE with no merges, so a token for each byte."""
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


def _dit_settings(dit: DiTConfig) -> Settings:
    return configs.DIT_CONSTANTS | {
        "hidden_size": dit.block.width,
        "num_attention_heads": dit.block.heads,
        "attention_head_dim": dit.block.head_dim,
        "ffn_dim": dit.block.mlp_width,
        "num_layers": dit.depth,
        "num_refiner_layers": dit.refiner_depth,
        "text_dim": dit.text_dim,
        "freq_dim": dit.time_input_dim,
        "time_embed_hidden_dim": dit.time_hidden_dim,
        "time_embed_dim": dit.time_dim,
        "rope_freq_dim": dit.rope_frequencies,
    }


def _video_settings(vae: VideoVaeConfig) -> Settings:
    encoder, decoder = vae.encoder, vae.decoder
    return configs.VIDEO_VAE_CONSTANTS | {
        "block_out_channels": encoder.widths,
        "layers_per_block": encoder.blocks_per_level,
        "norm_num_groups": encoder.norm_groups,
        "decoder_num_layers": decoder.depth,
        "decoder_num_attention_heads": decoder.width // decoder.head_dim,
        "decoder_attention_head_dim": decoder.head_dim,
        "decoder_ffn_mult": decoder.mlp_width // decoder.width,
        **_statistics(vae.statistics),
    }


def _audio_settings(vae: AudioVaeConfig) -> Settings:
    return configs.AUDIO_VAE_CONSTANTS | {
        "encoder_dim": vae.encoder_width,
        "latent_dim": vae.feature_width,
        "decoder_dim": vae.decoder_width,
        "num_attention_heads": vae.heads,
        "decoder_kernel_sizes": audio_decoder.UPSAMPLE_KERNELS,
        **_statistics(vae.statistics),
    }
