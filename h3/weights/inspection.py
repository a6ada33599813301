"""The reports of `h3 inspect` on what a model file or folder holds. No weights are read."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ..base.reporting import H3Error
from ..request.embeddings import PREFIX
from .configs import light_variant
from .detection import EMBEDDING, identify, is_comfy_models, kind_in, kind_of
from .embeddings import embedding_in
from .folders import CheckpointFolder
from .kinds import PARTS, Kind, Layout, QkvOrder
from .lora.files import open_lora
from .opening import open_audio_vae, open_dit, open_qwen, open_tensors, open_video_vae
from .parts import network_bytes
from .qwen import TEXT_WIDTH, find_processor
from .stored import Weights
from .upscaler import open_upscaler, upscalers_in

Report = dict[str, Any]

_GPU = torch.device("cuda")  # sizes are for the precision that a GPU uses; none is touched


def describe(path: Path, qkv_order: QkvOrder | None = None, tokenizer: Path | None = None) -> Report:
    """Reports on a model file or folder. A bad file is refused as in loading; a folder lists its problems."""
    if kind_of(path) is not Kind.FOLDER:
        return _part(path, qkv_order, tokenizer, None)
    parts, problems = [], []
    for kind in PARTS:
        try:
            candidates = CheckpointFolder(path).candidates(kind)
        except H3Error as error:
            problems.append(str(error))
            continue
        for candidate in candidates:
            try:
                parts.append(_part(candidate, qkv_order, tokenizer, path.absolute().parent))
                problems += parts[-1]["problems"]
            except H3Error as error:
                problems.append(str(error))
    layouts = {Layout.COMFY.value} if is_comfy_models(path) else {part["layout"] for part in parts}
    try:
        for upscaler in upscalers_in(CheckpointFolder(path).upscaler_folders()).values():
            parts.append(_part(upscaler, None, None, None))
    except H3Error as error:
        problems.append(str(error))
    layout = " and ".join(sorted(layouts)) or None
    return {"kind": "folder", "path": str(path), "layout": layout, "parts": parts, "problems": problems}


def _part(path: Path, qkv_order: QkvOrder | None, tokenizer: Path | None, comfyui: Path | None) -> Report:
    files = open_tensors(path)
    match kind_in(files):
        case Kind.DIT:
            return _dit(path, qkv_order)
        case Kind.TEXT_ENCODER:
            return _text_encoder(path, tokenizer, comfyui)
        case Kind.VIDEO_VAE:
            video = open_video_vae(path)
            report = _common(Kind.VIDEO_VAE, video.weights, network_bytes(video.build(_GPU), video.weights))
            return report | {"variant": light_variant(video.config), "encoder": video.config.has_encoder}
        case Kind.AUDIO_VAE:
            audio = open_audio_vae(path)
            return _common(Kind.AUDIO_VAE, audio.weights, network_bytes(audio.build(), audio.weights))
        case Kind.UPSCALER:
            upscaler = open_upscaler(path)
            report = _common(Kind.UPSCALER, upscaler.weights, upscaler.size(torch.bfloat16))
            return report | {"blocks": upscaler.config.in_blocks + upscaler.config.out_blocks}
        case Kind.LORA:
            return open_lora(path).describe() | {"path": str(path), "problems": []}
    stranger, embedding = identify(files), embedding_in(files)
    if embedding and (stranger is EMBEDDING or (stranger is None and embedding.shape[-1] == TEXT_WIDTH)):
        return {
            "kind": "embedding",
            "path": str(embedding.path),
            "tokens": math.prod(embedding.shape[:-1]),
            "width": embedding.shape[-1],
            "in_a_prompt": f"{PREFIX}{embedding.path.stem}",
            "problems": [],
        }
    if stranger:
        raise H3Error(f"{path} is {stranger.what}, which H3 Loader does not load. {stranger.way}")
    raise H3Error(
        f"{path} is none of H3's files: its tensors are not those of its diffusion model, its text encoder "
        "(Qwen3-VL-32B), its VAEs, its latent upscaler or a LoRA."
    )


def _dit(path: Path, qkv_order: QkvOrder | None) -> Report:
    part = open_dit(path, qkv_order)
    signs = part.partition
    report = _common(Kind.DIT, part.weights, network_bytes(part.build(torch.bfloat16), part.weights))
    if signs.signs and signs.known is None:
        report["problems"].append(f"The signs of the partition of {signs.model} disagree: {signs}.")
    return report | {
        "pruned": part.config.is_pruned,
        "partition": signs.known.value if signs.known else None,
        "blocks": part.config.depth,
        "sparse_gate": part.config.block.has_sparse_gate,
        "step_heads": part.config.step_heads,
    }


def _text_encoder(path: Path, tokenizer: Path | None, comfyui: Path | None) -> Report:
    weights, encoder = open_qwen(path)
    report = _common(Kind.TEXT_ENCODER, weights, encoder.working_bytes(0, torch.device("cpu"), torch.bfloat16))
    try:
        find_processor(weights, tokenizer, comfyui)
    except H3Error as error:
        report["problems"].append(str(error))
    return report


def _common(kind: Kind, weights: Weights, memory_bytes: int) -> Report:
    by_dtype: Counter[torch.dtype] = Counter()
    for stored in weights.files.tensors.values():
        by_dtype[stored.dtype] += stored.size
    formats = Counter(map(str, weights.formats.values()))
    return {
        "kind": kind.value,
        "path": str(weights.path),
        "layout": weights.layout.value,
        "quantisation": formats.most_common(1)[0][0] if formats else None,
        "dtype": str(by_dtype.most_common(1)[0][0]).removeprefix("torch."),
        "file_bytes": sum(path.stat().st_size for path in weights.files.paths),
        "memory_bytes": memory_bytes,
        "problems": [],
    }
