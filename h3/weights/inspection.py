"""The reports of `h3 inspect` on what a model file or folder holds. No weights are read."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ..base.errors import H3Error
from ..request.embeddings import PREFIX
from .detection import is_comfy_models, kind_in, kind_of
from .embeddings import embedding_in
from .folders import CheckpointFolder
from .kinds import PARTS, Kind, Layout, QkvOrder
from .lora.files import open_lora
from .opening import open_audio_vae, open_dit, open_qwen, open_tensors, open_video_vae
from .parts import network_bytes
from .qwen import find_processor
from .stored import Weights
from .strangers import EMBEDDING, identify
from .tensor_files import StoredTensor
from .vae_configs import TEXT_WIDTH, light_variant

Report = dict[str, Any]

_GPU = torch.device("cuda")  # sizes are for the precision that a GPU uses; none is touched


def describe(path: Path, qkv_order: QkvOrder | None = None, tokenizer: Path | None = None) -> Report:
    """Reports on a model file or folder. A bad file is refused as in loading; a folder lists its problems."""
    if kind_of(path) is Kind.FOLDER:
        return _folder(path, qkv_order, tokenizer)
    return _part(path, qkv_order, tokenizer, None)


def _folder(root: Path, qkv_order: QkvOrder | None, tokenizer: Path | None) -> Report:
    parts, problems = [], []
    for kind in PARTS:
        paths = []
        try:
            paths = CheckpointFolder(root).candidates(kind)
        except H3Error as error:
            problems.append(str(error))
        for path in paths:
            try:
                parts.append(_part(path, qkv_order, tokenizer, root.absolute().parent))
                problems += parts[-1]["problems"]
            except H3Error as error:
                problems.append(str(error))
    layouts = {Layout.COMFY.value} if is_comfy_models(root) else {part["layout"] for part in parts}
    layout = " and ".join(sorted(layouts)) or None
    return {"kind": "folder", "path": str(root), "layout": layout, "parts": parts, "problems": problems}


def _part(path: Path, qkv_order: QkvOrder | None, tokenizer: Path | None, comfyui: Path | None) -> Report:
    files = open_tensors(path)
    match kind_in(files):
        case Kind.DIT:
            return _dit(path, qkv_order)
        case Kind.TEXT_ENCODER:
            return _text_encoder(path, tokenizer, comfyui)
        case Kind.VIDEO_VAE:
            return _video_vae(path)
        case Kind.AUDIO_VAE:
            audio = open_audio_vae(path)
            return _common(Kind.AUDIO_VAE, audio.weights, network_bytes(audio.build(), audio.weights))
        case Kind.LORA:
            return describe_lora(path)
    stranger, embedding = identify(files), embedding_in(files)
    if embedding and (stranger is EMBEDDING or (stranger is None and embedding.shape[-1] == TEXT_WIDTH)):
        return _embedding(embedding)
    if stranger:
        raise H3Error(f"{path} is {stranger.what}, which H3 Loader does not load. {stranger.way}")
    raise H3Error(
        f"{path} is none of H3's files: its tensors are not those of its diffusion model, its text encoder "
        "(Qwen3-VL-32B), its VAEs or a LoRA."
    )


def _dit(path: Path, qkv_order: QkvOrder | None) -> Report:
    part = open_dit(path, qkv_order)
    signs = part.partition
    report = _common(Kind.DIT, part.weights, network_bytes(part.build(torch.bfloat16), part.weights))
    if signs.signs and signs.known is None:
        report["problems"].append(f"The signs of the partition of {signs.model} disagree: {signs}.")
    return report | {
        "pruned": part.config.is_pruned,
        "partition": signs.known and signs.known.value,
        "blocks": part.config.depth,
        "sparse_gate": part.config.block.has_sparse_gate,
        "step_heads": part.config.step_heads,
    }


def _video_vae(path: Path) -> Report:
    part = open_video_vae(path)
    return _common(Kind.VIDEO_VAE, part.weights, network_bytes(part.build(_GPU), part.weights)) | {
        "variant": light_variant(part.config),
        "encoder": part.config.has_encoder,
    }


def _embedding(stored: StoredTensor) -> Report:
    return {
        "kind": "embedding",
        "path": str(stored.path),
        "tokens": math.prod(stored.shape[:-1]),
        "width": stored.shape[-1],
        "in_a_prompt": f"{PREFIX}{stored.path.stem}",
        "problems": [],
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


def describe_lora(path: Path) -> dict[str, Any]:
    return open_lora(path).describe() | {"path": str(path), "problems": []}
