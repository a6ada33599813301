"""Reading how a file says that its layers are quantised, and checking their tensors against that format."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.reporting import H3Error
from ..models.quant.encodings import ENCODINGS, GGUF, INPUT_SCALES, INT8, SCALE_TILE, Scale
from ..models.quant.quantised import Quantised, WeightFormat
from .header_limits import parse_json
from .tensor_files import StoredTensor, TensorFiles

MARKER = "comfy_quant"
# What to do with a file that we cannot read.
OTHER_WAYS = (
    "In ComfyUI, load it with the loader that it was made for (Load Diffusion Model, after an update, for "
    "ComfyUI's own formats); the other H3 Pack nodes take that. Or use an int8_convrot, w6a8, fp8_scaled or "
    "bf16 file."
)

_HEADER_KEY = "_quantization_metadata"
_ROTATIONS = [4**power for power in range(1, 7)]
_DEFAULT_ROTATION = 256
_MOST_DESCRIPTION_BYTES = 1 << 20
# Other libraries' quantisations, by a tensor's name.
_FOREIGN = {
    r"\.quant_state\.bitsandbytes__|\.SCB$": "bitsandbytes",
    r"\.qweight$": "SVDQuant, AWQ or GPTQ",
    r"\.weight\._data": "Quanto",
    r"\._weight_qdata$": "torchao",
    r"(^|\.)scaled_fp8$|\.scale_weight$": "ComfyUI's older scaled fp8",
}
_FOREIGN_SIGN = re.compile("|".join(_FOREIGN))


def read_formats(files: TensorFiles) -> dict[str, WeightFormat]:
    """Reads the format of each quantised layer in a file, by the layer's stored name."""
    if foreign := next(filter(_FOREIGN_SIGN.search, files.tensors), None):
        library = next(library for sign, library in _FOREIGN.items() if re.search(sign, foreign))
        raise H3Error(f"{files.path} is quantised with {library}, which H3 Pack does not read. {OTHER_WAYS}")
    formats = {
        name.removesuffix(".weight"): WeightFormat(GGUF + stored.block_type)
        for name, stored in files.tensors.items()
        if stored.is_packed
    }
    try:
        described = {
            name.removesuffix(f".{MARKER}"): read_description(stored)
            for name, stored in files.tensors.items()
            if name.endswith(f".{MARKER}")
        }
        if _HEADER_KEY in files.metadata:
            layers = parse_json(files.metadata[_HEADER_KEY])["layers"]
            described |= {layer.removeprefix(files.prefix): value for layer, value in layers.items()}
        return formats | {layer: _parsed(files, layer, description) for layer, description in described.items()}
    except H3Error:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise H3Error(
            f"{files.path} has a damaged description of its quantisation. Download it again."
        ) from None


def read_description(stored: StoredTensor) -> Any:
    """Reads the JSON that ComfyUI stores as a small tensor of bytes. Raises `ValueError` for anything else."""
    if stored.size > _MOST_DESCRIPTION_BYTES:
        raise ValueError(stored.name)
    return parse_json(stored.read().numpy().tobytes())


def marker(format: WeightFormat) -> Tensor:
    description: dict[str, Any] = {"format": format.name}
    if format.rotation:
        description |= {"convrot": True, "convrot_groupsize": format.rotation}
    if format.full_precision:
        description["full_precision_matrix_mult"] = True
    if format.group:
        description["group_size"] = format.group
    if format.int8_input:
        description["linear_dtype"] = "int8"
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8, device="cpu")


def described_format(name: str, description: Mapping[str, Any]) -> WeightFormat:
    """Builds a layer's quantisation format from the JSON that the file stores beside it.

    comfy-kitchen's layouts name its entries alike.
    """
    encoding = ENCODINGS[name]
    is_rotated = encoding.rotation == "always" or description.get("convrot")
    group = int(description.get("group_size", encoding.group))
    is_grouped = any(scale.one_for == "group" for scale in encoding.scales.values())
    return WeightFormat(
        name,
        rotation=int(description.get("convrot_groupsize", _DEFAULT_ROTATION)) if is_rotated else 0,
        full_precision=bool(description.get("full_precision_matrix_mult")),
        group=group if is_grouped and group != encoding.group else 0,
        int8_input=description.get("linear_dtype") == "int8",
    )


def scales_of(format: WeightFormat) -> dict[str, Scale]:
    """Returns the scales that a layer in this format may have, by the last part of their stored names."""
    return {**format.encoding.scales, **INPUT_SCALES}


def misfit(format: WeightFormat, tensors: Mapping[str, Tensor]) -> str | None:
    """Says how a layer's tensors fail to fit their quantisation format, or None if they fit."""
    weight = tensors["weight"]
    if weight.ndim != 2 or weight.dtype not in format.encoding.dtypes:
        return f"has a {weight.dtype} weight of shape {list(weight.shape)}"
    rows, columns = format.matrix_shape(weight.shape)
    group = format.group or format.encoding.group
    if columns % group or columns % (format.rotation or 1):
        return f"has {columns} columns, which are not whole groups"
    single: list[tuple[int, ...]] = [(), (1,), (1, 1)]
    groups = rows, columns // group
    shapes: dict[str, list[tuple[int, ...]]] = {
        "matrix": single,
        "row": [(rows,), (rows, 1), *(single if format.name == INT8 else [])],
        "column": [(columns,)],
        "group": [groups],
        "tiled group": [tuple(math.ceil(n / tile) * tile for n, tile in zip(groups, SCALE_TILE, strict=True))],
        "code": [(2 ** int(format.encoding.bits),)],
    }
    for name, scale in scales_of(format).items():
        if (tensor := tensors.get(name)) is None:
            if scale.is_needed:
                return f"lacks its {name}"
            continue
        has_type = tensor.dtype in scale.dtypes if scale.dtypes else tensor.is_floating_point()
        if not has_type or tensor.shape not in shapes[scale.one_for]:
            return f"has a {tensor.dtype} {name} of shape {list(tensor.shape)}"
    return None


def assemble(format: WeightFormat, tensors: Mapping[str, Tensor]) -> Quantised:
    """Builds a quantised weight from a layer's tensors as they are stored."""
    weight = _bytes_if_float8(tensors["weight"])
    held = {}
    for name, scale in scales_of(format).items():
        if (tensor := tensors.get(name)) is None:
            continue
        if scale.one_for in ("group", "tiled group"):
            tensor = _bytes_if_float8(tensor)
        elif scale.one_for in ("matrix", "row"):
            tensor = tensor.float().reshape(() if tensor.numel() == 1 else (-1, 1))
        else:
            tensor = tensor.float()
        held[scale.held_as] = tensor
    if "weight_scale" not in held:
        held["weight_scale"] = torch.ones((), dtype=torch.float32, device=weight.device)
    return Quantised(format, weight, **held)


def _bytes_if_float8(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _parsed(files: TensorFiles, layer: str, description: dict[str, Any]) -> WeightFormat:
    description = description.get("params", {}) | description
    # The first int8 converters wrote only the rotation.
    name = description.get("format") or (INT8 if "convrot" in description else "a format without a name")
    if name in ENCODINGS:
        format = described_format(name, description)
        may_be_rotated = format.encoding.rotation != "never"
        if not format.rotation or (may_be_rotated and format.rotation in _ROTATIONS):
            return format
        name = f"{name} rotated in groups of {format.rotation}"
    raise H3Error(f"{files.path} stores {layer} as {name}, which H3 Pack does not read. {OTHER_WAYS}")
