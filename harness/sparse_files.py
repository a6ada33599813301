"""Full-size model files that take no disk space: the real header, then holes, which read as zeros."""

import json
import math
from pathlib import Path

import torch

from comfyui_h3.h3.weights import released
from comfyui_h3.h3.weights.tensor_files import DTYPES

Manifest = dict[str, tuple[str, list[int]]]

# ComfyUI's default set: where each manifest's file goes below `models`.
DEFAULT_SET = {
    "dit_comfy_pruned_int8_convrot": "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
    "text_encoder_comfy_nvfp4_awq": "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "video_vae_comfy_int8_convrot": "vae/minimax_h3_video_vae_int8_convrot.safetensors",
    "audio_vae_comfy_fp32": "vae/minimax_h3_audio_vae_fp32.safetensors",
}
# The real files' comfy_quant entries. A manifest gives only their lengths, which all differ.
_MARKERS = {
    len(text): text.encode()
    for text in map(
        json.dumps,
        [
            {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
            {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64},
            {"format": "int8_tensorwise"},
            {"format": "float8_e4m3fn"},
            {"format": "float8_e4m3fn", "full_precision_matrix_mult": True},
            {"format": "nvfp4", "full_precision_matrix_mult": True},
        ],
    )
}


def read_manifest(shared: Path, name: str) -> Manifest:
    return json.loads((shared / "checkpoints/manifests" / f"{name}.json").read_bytes())


def write_default_set(shared: Path, models: Path) -> None:
    for name, relative in DEFAULT_SET.items():
        write_sparse(read_manifest(shared, name), models / relative)


def write_sparse(manifest: Manifest, path: Path) -> None:
    """Needs a file system with holes. NTFS would fill them."""
    header, size = {}, 0
    for name in sorted(manifest, key=lambda name: -DTYPES[manifest[name][0]].itemsize):  # keeps each aligned
        dtype, shape = manifest[name]
        start, size = size, size + math.prod(shape) * DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(data_start + size)
        for name, entry in header.items():
            if content := _content(name, *manifest[name]):
                file.seek(data_start + entry["data_offsets"][0])
                file.write(content)


def _content(name: str, dtype: str, shape: list[int]) -> bytes | None:
    """For the few tensors that cannot be zeros."""
    if name.endswith(".comfy_quant"):
        return _MARKERS[shape[0]]
    if name in ("latents_mean", "latents_std"):
        (statistics,) = (
            s for s in (released.VIDEO_STATISTICS, released.AUDIO_STATISTICS) if [len(s.mean)] == shape
        )
        values = getattr(statistics, name.removeprefix("latents_"))
        return torch.tensor(values).to(DTYPES[dtype]).numpy().tobytes()
    return None
