"""Opening each of H3's four networks from a file or folder, in whichever layout it is."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..base.reporting import H3Error, broken_install, check_transformers_imports
from ..diffusion.schedule import PICTURE_RECIPE, Shifts
from ..models.text_encoder.encoder import UNUSED_TENSORS, TextEncoder
from ..models.vae.video_decoder import VideoDecoderConfig
from . import configs, keymaps
from .detection import check_kind, dit_prefix, has_image_tensors, part_path, sol_prefix, weights_folder
from .fast_h3 import tell_fast_h3
from .keymaps import StoredAs
from .kinds import Kind, Layout, QkvOrder
from .lora.keys import HEADS
from .partition import PartitionSigns, tell_partition
from .parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart
from .qwen import find_processor, network_settings, qwen_settings
from .settings import folder_settings, header_settings, positive, section
from .stored import Weights
from .tensor_files import TensorFiles, open_file, open_folder, read_index, read_json


def open_dit(path: Path, qkv_order: QkvOrder | None = None) -> DiTPart:
    """Opens and checks a DiT. Without `qkv_order`, shards are taken as per head and one file as stacked."""
    weights = _open(path, Kind.DIT)
    has_heads_apart = "pdd_proj_out.0.weight" in weights
    if has_heads_apart:
        weights = _as_diffusers(weights, keymaps.diffusers_image_dit(weights.depth("pdd_proj_out.{}.weight")))
    elif not any(name.startswith("blocks.") for name in weights.files.tensors):
        weights = _as_diffusers(weights, keymaps.diffusers_dit)
    elif qkv_order == "per-head" or (qkv_order is None and _is_sharded(weights.files)):
        if tiled := next((each for each in weights.formats.values() if each.encoding.is_tiled), None):
            raise H3Error(
                f"{weights.path} is {tiled}, whose QKV rows cannot be read per head. Use them stacked."
            )
        (head_dim,) = weights.shape("blocks.0.attn.q_norm.weight", ndim=1)
        weights = replace(weights, locate=keymaps.per_head_dit(head_dim), layout=Layout.ORIGINAL)
    config = configs.dit_config(weights)
    if not has_heads_apart:
        weights = _with_offset_heads(weights, config.step_heads)
    if config.is_image:  # which has no partitions
        return DiTPart(weights, config, PICTURE_RECIPE.shifts, PartitionSigns(str(weights.path)))
    table = weights.read("adaln_t_table") if config.is_pruned else None
    partition = tell_partition(weights.path, table, weights.files.metadata)
    fast_h3 = tell_fast_h3(weights.path, config.step_heads, partition) if config.block.has_sparse_gate else None
    shifts = fast_h3.shifts if fast_h3 else Shifts()
    if weights.path.is_dir():
        video = _stated_shift(weights.path.parent, "video", "scheduler", shifts.video)
        audio = _stated_shift(weights.path.parent, "audio", "audio_scheduler", shifts.audio)
        shifts = Shifts(video, audio)
    return DiTPart(weights, config, shifts, partition, fast_h3)


def open_video_vae(path: Path) -> VideoVaePart:
    weights = _open(path, Kind.VIDEO_VAE)
    is_image = has_image_tensors(weights.files)
    if (prefix := sol_prefix(weights.files.tensors)) is not None:
        weights = replace(weights, locate=keymaps.sol_video_vae(prefix))
        return VideoVaePart(weights, configs.video_vae_config(weights, is_sol=True))
    if any(".down_blocks." in name or ".attn.to_q." in name for name in weights.files.tensors):
        key = "decoder_attention_head_dim"
        stated = weights.settings.get(key, VideoDecoderConfig.head_dim)
        head_dim = positive(weights.path, key, stated, whole=True)
        weights = _as_diffusers(weights, keymaps.diffusers_video_vae(head_dim))
    elif "latents_mean" not in weights and not is_image:
        weights = replace(weights, layout=Layout.ORIGINAL)
    if is_image:
        weights = replace(weights, locate=keymaps.image_vae(weights.locate))
    return VideoVaePart(weights, configs.video_vae_config(weights))


def open_audio_vae(path: Path) -> AudioVaePart:
    weights = _open(path, Kind.AUDIO_VAE)
    if any(name.endswith(".weight_g") for name in weights.files.tensors):
        layout = _official_layout(weights.path)
        weights = replace(weights, locate=keymaps.weight_normed_audio_vae, layout=layout)
    return AudioVaePart(weights, configs.audio_vae_config(weights))


def open_text_encoder(
    path: Path, tokenizer: Path | None = None, comfyui: Path | None = None
) -> TextEncoderPart:
    """Opens Qwen and a tokenizer: the folder named, else its own, else the one in `comfyui`."""
    weights, encoder = open_qwen(path)
    return TextEncoderPart(weights, find_processor(weights, tokenizer, comfyui), encoder)


def open_qwen(path: Path) -> tuple[Weights, TextEncoder]:
    """Opens and checks the text encoder's weights, without its tokenizer."""
    weights = _open(path, Kind.TEXT_ENCODER)
    if any(name.startswith("model.language_model.") for name in weights.files.tensors):
        weights = replace(weights, locate=keymaps.transformers_qwen, layout=_official_layout(weights.path))
    else:
        weights = replace(weights, locate=keymaps.comfy_qwen)
    weights = replace(weights, settings=qwen_settings(weights))
    embedding = weights.format("language_model.embed_tokens.weight")
    if embedding is not None and embedding.encoding.is_tiled:
        raise H3Error(
            f"{weights.path} has an {embedding} embedding, which H3 Pack does not read. Use another file."
        )
    check_transformers_imports()
    try:
        encoder = TextEncoder(network_settings(weights), weights)
        expected = encoder.expected_tensors()
    except H3Error:
        raise
    except ImportError as error:
        raise broken_install("transformers", error) from None
    except Exception as error:  # transformers checks a config with exceptions of many kinds
        cause = " ".join(str(error).split())
        raise H3Error(
            f"The settings of {weights.path} are not Qwen3-VL's ({cause}). Restore its config."
        ) from None
    weights.verify(expected, UNUSED_TENSORS)
    return weights, encoder


def open_tensors(path: Path) -> TensorFiles:
    path = part_path(path)
    return replace(open_folder(weights_folder(path)), path=path) if path.is_dir() else open_file(path)


def _open(path: Path, kind: Kind) -> Weights:
    files = open_tensors(path)
    check_kind(files, kind)
    settings = folder_settings(files.path) if files.path.is_dir() else header_settings(files)
    return Weights(files.without_prefix(dit_prefix(files.tensors)), keymaps.unchanged, settings)


def _as_diffusers(weights: Weights, locate: keymaps.KeyMap) -> Weights:
    if weights.formats:
        raise H3Error(
            f"{weights.path} is quantised under diffusers' names, which H3 Pack does not read. "
            "Use a quantised file made for ComfyUI."
        )
    return replace(weights, locate=locate, layout=Layout.DIFFUSERS)


def _is_sharded(files: TensorFiles) -> bool:
    return len(files.paths) > 1 or (files.path.is_dir() and bool(read_index(files.path)))


def _official_layout(part: Path) -> Layout:
    """Tells which official layout a network's folder is in, for the networks that both store alike."""
    return Layout.ORIGINAL if (part.parent / "video_vae").is_dir() else Layout.DIFFUSERS


def _stated_shift(checkpoint: Path, stream: str, scheduler: str, usual: float) -> float:
    """Reads the video's or the audio's noise schedule shift from a checkpoint's scheduler config.

    Without one, it comes from the original layout's index.
    """
    config, index = checkpoint / scheduler / "scheduler_config.json", checkpoint / "model_index.json"
    if config.exists():
        return positive(config, "shift", read_json(config).get("shift", usual))
    if index.exists():
        scales = section(index, read_json(index), "_minimax_h3", "sigma_shift_scales")
        return positive(index, f"the {stream} shift", scales.get(stream, usual))
    return usual


def _with_offset_heads(weights: Weights, count: int) -> Weights:
    """Converts a few-step model's output layers, one for each step, to the offsets from the first that we use.

    This is done as the weights are read, and only if the file stores each of them whole.

    Names and shapes are alike both ways, but a whole head lies nearer to the first than to 0.
    """
    if count == 1:
        return weights
    name = f"{HEADS[0]}.weight"
    first, second = (weights.read_row(name, row).float() for row in (0, weights.shape(name)[0] // count))
    if (second - first).norm() >= second.norm():
        return weights
    if any(weights.format(f"{head}.weight") for head in HEADS):
        raise H3Error(
            f"{weights.path} stores each per-step head whole and quantised, which H3 Pack does not read. "
            "Use a file made for ComfyUI."
        )

    def offsets(rows: Tensor) -> Tensor:
        head, rest = rows.float().unflatten(0, (count, -1)).tensor_split([1])
        return torch.cat([head, rest - head]).flatten(0, 1)

    def locate(name: str) -> StoredAs:
        source = weights.locate(name)
        return StoredAs(source.names, offsets) if name.startswith(HEADS) else source

    return replace(weights, locate=locate)
