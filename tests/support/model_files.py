"""Tiny pruned and quantised files like those that users hold. comfy-kitchen does the quantising.

`rewrite(models / DIT, target, pruned, int8)` is the tiny counterpart of ComfyUI's default DiT.
"""

import inspect
import json
import math
import re
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file

from comfyui_h3.h3.models.quant.encodings import INT8
from comfyui_h3.h3.weights import formats
from comfyui_h3.h3.weights.kinds import Layout
from comfyui_h3.h3.weights.tensor_files import StoredTensor
from comfyui_h3.h3.weights.tiny import write_tiny

# Below a tiny `models` folder.
DIT = "diffusion_models/minimax_h3_fl2va_tiny.safetensors"
REFERENCE_DIT = "diffusion_models/minimax_h3_ref2va_tiny.safetensors"
QWEN = "text_encoders/qwen3vl_minimax_h3_tiny.safetensors"
TOKENIZER = "text_encoders/h3_tokenizer"
VIDEO_VAE = "vae/minimax_h3_video_vae_tiny.safetensors"
AUDIO_VAE = "vae/minimax_h3_audio_vae_tiny.safetensors"
# The loader's inputs for the tiny checkpoint in ComfyUI's layout.
SINGLE_FILES = {
    "diffusion_model": DIT.partition("/")[2],
    "text_encoder": QWEN.partition("/")[2],
    "video_vae": VIDEO_VAE.partition("/")[2],
    "audio_vae": AUDIO_VAE.partition("/")[2],
}

# The layers that the real files quantise, in the DiT, Qwen and the video VAE.
_QUANTISED = re.compile(r"(blocks|model\.layers|decoder\.transformer_blocks)\.\d+\..*\.weight")
_TABLE_SHAPE = (1025, 8)


def tiny_in(layout, tmp_path_factory):
    """The tiny checkpoint in the "original" or "comfy" layout. Shared, so copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / f"tiny-{layout}" / "models"
    if not folder.exists():
        write_tiny(folder, layout=Layout(layout))
    return folder


def read(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


def rewrite(source, target, *changes, metadata=None):
    """Each change takes and gives a dict of tensors. `target` may be `source`."""
    tensors, own_metadata = read(source)
    for change in changes:
        tensors = change(tensors)
    target.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, target, own_metadata | (metadata or {})
    )
    return target


def write_default_set(models):
    """A `models` folder with a pruned int8 DiT of each partition, an nvfp4 Qwen and an int8 video VAE."""
    write_tiny(models, layout=Layout.COMFY)
    for name, changes in {
        DIT: [pruned, int8],
        REFERENCE_DIT: [pruned, int8],
        QWEN: [nvfp4_awq],
        VIDEO_VAE: [int8],
    }.items():
        rewrite(models / name, models / name, *changes)
    return models


def pruned(tensors):
    """The time MLP becomes a table of its principal components, and the AdaLN layers read those."""
    first, second = (
        [tensors[f"time_embedder.{name}.{kind}"] for kind in ("weight", "bias")]
        for name in ("proj_in", "proj_out")
    )
    half = first[0].shape[1] // 2
    angles = torch.linspace(0, 1, _TABLE_SHAPE[0])[:, None] * torch.exp(
        -math.log(1e4) * torch.arange(half) / half
    )
    curve = F.silu(F.linear(F.silu(F.linear(torch.cat([angles.cos(), angles.sin()], 1), *first)), *second))
    mean = curve.mean(0)
    basis = torch.linalg.svd(curve - mean, full_matrices=False).Vh[: _TABLE_SHAPE[1]].T
    result = {name: tensor for name, tensor in tensors.items() if not name.startswith("time_embedder.")}
    for name, weight in tensors.items():
        if name.endswith("adaln_proj.linear.weight"):
            bias = name.replace("weight", "bias")
            result[name], result[bias] = (weight @ basis).half(), (tensors[bias] + weight @ mean).half()
    return result | {"adaln_t_table": (curve - mean) @ basis}


def int8(tensors):
    def quantise(layer, weight):
        size = next(size for size in (256, 64, 16) if weight.shape[1] % size == 0)
        parts = _kitchen(weight, "TensorWiseINT8Layout", per_channel=True, convrot=True, convrot_groupsize=size)
        return parts | marker(format="int8_tensorwise", convrot=True, convrot_groupsize=size)

    return _each_layer(tensors, quantise)


def fp8(tensors):
    def quantise(layer, weight):
        parts = _kitchen(weight, "TensorCoreFP8Layout")
        if layer.endswith("fc2"):
            return parts | marker(format="float8_e4m3fn", full_precision_matrix_mult=True)
        return parts | marker(format="float8_e4m3fn") | {"input_scale": torch.tensor(0.04)}

    return _each_layer(tensors, quantise)


def nvfp4_awq(tensors):
    def quantise(layer, weight):
        smoothing = {}
        if layer.endswith(("o_proj", "down_proj")):
            smoothing = {"pre_quant_scale": torch.linspace(0.5, 2, weight.shape[1]).bfloat16()}
            weight = weight / smoothing["pre_quant_scale"]
        parts = _kitchen(weight, "TensorCoreNVFP4Layout") | smoothing
        return parts | marker(format="nvfp4", full_precision_matrix_mult=True)

    result = _each_layer(tensors, quantise)
    if (embedding := tensors.get("model.embed_tokens.weight")) is not None:
        parts = _kitchen(embedding.float(), "TensorWiseINT8Layout", per_channel=True) | marker(format=INT8)
        result |= {f"model.embed_tokens.{part}": tensor for part, tensor in parts.items()}
    return result


def plain_fp8(tensors):
    return _each_layer(tensors, lambda layer, weight: {"weight": weight.to(torch.float8_e4m3fn)})


def fp8_e5m2(tensors):
    def quantise(layer, weight):
        return _kitchen(weight, "TensorCoreFP8Layout", dtype=torch.float8_e5m2) | marker(format="float8_e5m2")

    return _each_layer(tensors, quantise)


def mxfp8(tensors):
    def quantise(layer, weight):
        parts = _kitchen(weight, "TensorCoreMXFP8Layout")
        return parts | {"weight_scale": parts["weight_scale"].view(torch.uint8)} | marker(format="mxfp8")

    return _each_layer(tensors, quantise, columns=32)


def w4a4(tensors):
    return _rotated(tensors, "convrot_w4a4", "TensorCoreConvRotW4A4Layout")


def w4a8(tensors):
    return _rotated(tensors, "asym_w4a8_int8", "AsymW4A8Int8Layout")


def w6a8(tensors):
    def from_int8(layer, weight):
        """For a comfy-kitchen that cannot write 6 bits, with which such files must run too."""
        parts = _kitchen(weight, "TensorWiseINT8Layout", per_channel=True, convrot=True, convrot_groupsize=64)
        codes = (parts["weight"] / 4).round().clamp(-31, 31).int() + 32
        low = codes[:, ::2] % 16 + 16 * (codes[:, 1::2] % 16)
        high = sum(codes[:, at::4] // 16 * 4**at for at in range(4))
        return marker(format="w6a8_int8", convrot_groupsize=64, group_size=32) | {
            "weight": torch.cat([low, high], dim=1).to(torch.int8),
            "weight_s_rel": torch.full_like(weight[:, ::32], 4).to(torch.float8_e4m3fn),
            "weight_s_channel": parts["weight_scale"].flatten(),
        }

    if not has_six_bits():
        return _each_layer(tensors, from_int8, columns=64)
    return _rotated(tensors, "w6a8_int8", "AsymW4A8Int8Layout", {"group_size": 32}, bits=6)


def has_six_bits():
    return (
        "bits"
        in inspect.signature(pytest.importorskip("comfy_kitchen.tensor").AsymW4A8Int8Layout.quantize).parameters
    )


def _rotated(tensors, name, layout, described=None, **options):
    described = {"convrot_groupsize": 64, **(described or {})}

    def quantise(layer, weight):
        return _kitchen(weight, layout, **described, **options) | marker(format=name, **described)

    return _each_layer(tensors, quantise, columns=64)


def write_gguf(source, target, types=("Q8_0", "Q4_0", "Q5_1"), prefix=""):
    """As careless converters write it: every tensor that fills whole blocks is quantised, whatever its shape.

    Gives the tensors as the `gguf` package dequantises them.
    """
    gguf = pytest.importorskip("gguf")
    target.parent.mkdir(parents=True, exist_ok=True)
    (tensors, metadata), writer, values = read(source), gguf.GGUFWriter(target, ""), {}
    for key, text in metadata.items():
        writer.add_string(key, text)
    for (name, tensor), type_name in zip(sorted(tensors.items()), cycle(types)):
        array, is_whole = tensor.float().numpy(), tensor.numel() % 32 == 0
        kind = gguf.GGMLQuantizationType[type_name if is_whole else "F32" if "rope" in name else "F16"]
        if is_whole and array.shape[-1] % 32:
            writer.add_array(f"comfy.gguf.orig_shape.{prefix}{name}", list(array.shape))
            array = array.reshape(-1, 32)
        writer.add_tensor(prefix + name, stored := gguf.quantize(array, kind), raw_dtype=kind)
        values[name] = torch.tensor(gguf.dequantize(stored, kind)).view(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def marker(**description):
    return {"comfy_quant": torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)}


def kitchen_tensor(weight, layout, **options):
    """By comfy-kitchen's own class, which an imported ComfyUI replaces under the same name."""
    tensor = pytest.importorskip("comfy_kitchen.tensor")
    codes, params = getattr(tensor, layout).quantize(weight, **options)
    return tensor.QuantizedTensor(codes, layout, params)


def _kitchen(weight, layout, **options):
    return kitchen_tensor(weight, layout, **options).state_dict("weight")


def _each_layer(tensors, quantise, columns=2 * _TABLE_SHAPE[1]):
    result = dict(tensors)
    for name, weight in tensors.items():
        if _QUANTISED.fullmatch(name) and weight.ndim == 2 and weight.shape[1] % columns == 0:
            layer = name.removesuffix(".weight")
            result |= {f"{layer}.{part}": tensor for part, tensor in quantise(layer, weight.float()).items()}
    return result


def single_file_tensors(part, fetch=StoredTensor.read):
    """An opened DiT's tensors as in ComfyUI's single file. Those not rearranged are `fetch`'s own."""
    tensors = part.rope_tensors
    for name in part.build(torch.float32).state_dict():
        if format := part.weights.format(name):
            stored = part.weights.quantised_tensors(name, fetch) | {formats.MARKER: formats.marker(format)}
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}
        else:
            tensors[name] = part.weights.read(name, fetch)
    return tensors
