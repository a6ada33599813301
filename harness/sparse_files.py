"""Full-size model files that take no disk space: the real header, then holes, which read as zeros."""

import json
import math
import os
from pathlib import Path

import torch

from comfyui_h3.h3.models.vae.video import VIDEO_STATISTICS
from comfyui_h3.h3.weights import configs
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


def write_requantised(int8: Manifest, format: str, path: Path) -> None:
    """An int8 DiT's quantised layers in another format. The shapes are comfy-kitchen's, not a real file's."""
    marker, manifest = json.dumps({"format": format}).encode(), dict(int8)
    for layer in [name.removesuffix("comfy_quant") for name in int8 if name.endswith(".comfy_quant")]:
        rows, columns = int8[f"{layer}weight"][1]
        grouped = {"weight_s_rel": ("F8_E4M3", [rows, columns // 16]), "weight_s_channel": ("F32", [rows])}
        parts = {
            "w6a8_int8": {"weight": ("I8", [rows, 3 * columns // 4]), **grouped},
            "w5a8_int8": {"weight": ("I8", [rows, 5 * columns // 8]), **grouped},
            "w3a8_int8": {
                "weight": ("I8", [rows, 3 * columns // 8]),
                "weight_codebook": ("F32", [8]),
                **grouped,
            },
            "asym_w4a8_int8": {
                "weight": ("I8", [rows, columns // 2]),
                "weight_codebook": ("F32", [16]),
                **grouped,
            },
            "convrot_w4a4": {"weight": ("I8", [rows, columns // 2]), "weight_scale": ("F32", [rows])},
            "mxfp8": {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("U8", [rows, columns // 32])},
            "float8_e5m2": {"weight": ("F8_E5M2", [rows, columns]), "weight_scale": ("F32", [])},
        }[format] | {"comfy_quant": ("U8", [len(marker)])}
        del manifest[f"{layer}weight_scale"]
        manifest |= {layer + name: entry for name, entry in parts.items()}
    write_sparse(manifest, path, marker)


def write_sparse_gguf(plain: Manifest, block_type: str, path: Path) -> None:
    """With the blocks' matrices in this type."""
    import gguf

    path.parent.mkdir(parents=True, exist_ok=True)
    writer, size = gguf.GGUFWriter(path, ""), 0
    for name, (dtype, shape) in plain.items():
        is_matrix = "blocks." in name and len(shape) == 2 and math.prod(shape) > 1 << 24
        kind = gguf.GGMLQuantizationType[block_type if is_matrix else dtype]
        weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % weights:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
            shape = [math.prod(shape) // weights, weights]
        writer.add_tensor_info(name, shape, None, count := math.prod(shape) // weights * block_bytes, kind)
        size += count + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size)


def write_sparse(manifest: Manifest, path: Path, marker: bytes | None = None) -> None:
    """Needs a file system with holes. NTFS would fill them. `marker` is every layer's comfy_quant."""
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
            if content := _content(name, *manifest[name], marker):
                file.seek(data_start + entry["data_offsets"][0])
                file.write(content)


def _content(name: str, dtype: str, shape: list[int], marker: bytes | None) -> bytes | None:
    """For the few tensors that cannot be zeros."""
    if name.endswith(".comfy_quant"):
        return marker or _MARKERS[shape[0]]
    if name in ("latents_mean", "latents_std"):
        (statistics,) = (s for s in (VIDEO_STATISTICS, configs.AUDIO_STATISTICS) if [len(s.mean)] == shape)
        values = getattr(statistics, name.removeprefix("latents_"))
        return torch.tensor(values).to(DTYPES[dtype]).numpy().tobytes()
    return None
