"""How a file says that a layer is quantised, and which tensors such a layer must have."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.errors import H3Error
from ..models.quantised import FP8, FP8_E5M2, INT8, NVFP4, NVFP4_BLOCK, NVFP4_TILE, Format, Quantised, untiled
from .tensor_files import TensorFiles

MARKER = "comfy_quant"
SCALES = ("weight_scale", "weight_scale_2", "pre_quant_scale", "input_scale")

_HEADER_KEY = "_quantization_metadata"
_ROTATIONS = [4**power for power in range(1, 7)]
_DEFAULT_ROTATION = 256
_STORAGE = {
    INT8: (torch.int8,),
    FP8: (torch.float8_e4m3fn, torch.uint8),
    FP8_E5M2: (torch.float8_e5m2, torch.uint8),
    NVFP4: (torch.uint8,),
}


def read_formats(files: TensorFiles) -> dict[str, Format]:
    """The format of each quantised layer, by its stored name."""
    try:
        described = {
            name.removesuffix(f".{MARKER}"): json.loads(stored.read().numpy().tobytes())
            for name, stored in files.tensors.items()
            if name.endswith(f".{MARKER}")
        }
        if _HEADER_KEY in files.metadata:
            layers = json.loads(files.metadata[_HEADER_KEY])["layers"]
            described |= {layer.removeprefix(files.prefix): value for layer, value in layers.items()}
        return {layer: _parsed(files, layer, description) for layer, description in described.items()}
    except H3Error:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise H3Error(
            f"{files.path} has a damaged description of its quantisation. Download it again."
        ) from None


def marker(format: Format) -> Tensor:
    description: dict[str, Any] = {"format": format.name}
    if format.rotation:
        description |= {"convrot": True, "convrot_groupsize": format.rotation}
    if format.full_precision:
        description["full_precision_matrix_mult"] = True
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8, device="cpu")


def matrix_shape(format: Format, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
    is_packed = format.name == NVFP4 and len(stored_shape) == 2
    return (stored_shape[0], 2 * stored_shape[1]) if is_packed else stored_shape


def misfit(format: Format, tensors: Mapping[str, Tensor]) -> str | None:
    """What is wrong with a layer's tensors, if anything."""
    weight = tensors["weight"]
    if weight.ndim != 2 or weight.dtype not in _STORAGE[format.name]:
        return f"has a {weight.dtype} weight of shape {list(weight.shape)}"
    rows, columns = matrix_shape(format, tuple(weight.shape))
    if columns % (NVFP4_BLOCK if format.name == NVFP4 else format.rotation or 1):
        return f"has {columns} columns, which are not whole groups"
    scalar: list[tuple[int, ...]] = [(), (1,), (1, 1)]
    needed = {"weight_scale": [*scalar, (rows,), (rows, 1)] if format.name == INT8 else scalar}
    if format.name == NVFP4:
        sides = zip((rows, columns // NVFP4_BLOCK), NVFP4_TILE, strict=True)
        needed = {
            "weight_scale": [tuple(math.ceil(n / tile) * tile for n, tile in sides)],
            "weight_scale_2": scalar,
        }
    if missing := needed.keys() - tensors.keys():
        return f"lacks its {min(missing)}"
    allowed: dict[str, list[tuple[int, ...]]] = needed | {
        "pre_quant_scale": [(columns,)],
        "input_scale": scalar,
    }
    for name in SCALES:
        if name in tensors:
            scale, is_block_scale = tensors[name], (format.name, name) == (NVFP4, "weight_scale")
            has_type = scale.dtype in _STORAGE[FP8] if is_block_scale else scale.is_floating_point()
            if not has_type or scale.shape not in allowed.get(name, []):
                return f"has a {scale.dtype} {name} of shape {list(scale.shape)}"
    return None


def assemble(format: Format, tensors: Mapping[str, Tensor]) -> Quantised:
    """A quantised weight from a layer's tensors as they are stored."""
    weight = tensors["weight"] if format.name == INT8 else tensors["weight"].view(torch.uint8)
    scales = {}
    for name in tensors.keys() - {"weight"}:
        scale = tensors[name]
        if (format.name, name) == (NVFP4, "weight_scale"):
            scales[name] = untiled(scale.view(torch.uint8), matrix_shape(format, tuple(weight.shape)))
        elif name == "pre_quant_scale":
            scales[name] = scale.float()
        else:
            scales[name] = scale.float().reshape(() if scale.numel() == 1 else (-1, 1))
    return Quantised(format, weight, **scales)


def _parsed(files: TensorFiles, layer: str, description: dict[str, Any]) -> Format:
    description = description.get("params", {}) | description
    name = description["format"]
    is_rotated = bool(description.get("convrot"))
    rotation = description.get("convrot_groupsize", _DEFAULT_ROTATION) if is_rotated else 0
    if name not in _STORAGE or (is_rotated and (name != INT8 or rotation not in _ROTATIONS)):
        rotated = f" rotated in groups of {rotation}" if is_rotated else ""
        raise H3Error(
            f"{files.path} stores {layer} as {name}{rotated}, a quantisation that H3 Pack does not read. "
            "Use an int8_convrot, fp8_scaled, nvfp4 or bf16 file."
        )
    return Format(name, int(rotation), bool(description.get("full_precision_matrix_mult")))
