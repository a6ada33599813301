"""The table of weight formats: the tensors that each has in a file, and the numbers that they stand for.

A weight is `decode(tensors)`, times `weight_scale` in an integer format, with any rotation then undone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .gguf_blocks import BLOCK_TYPES, BlockType, bit_fields

INT8, FP8, FP8_E5M2, MXFP8, NVFP4 = "int8_tensorwise", "float8_e4m3fn", "float8_e5m2", "mxfp8", "nvfp4"
W3A8, W4A8, W5A8, W6A8 = GROUPED = "w3a8_int8", "asym_w4a8_int8", "w5a8_int8", "w6a8_int8"
W4A4 = "convrot_w4a4"
GGUF = "gguf_"  # before the name of a block type
SCALE_TILE = (128, 4)  # tensor cores read block scales in tiles of this many rows and blocks

Tensors = Mapping[str, Tensor]  # by their names in a `Quantised`

_NVFP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E4M3 = torch.float8_e4m3fn, torch.uint8
_PLAIN, _TILED = "(down quarter row) (across block)", "(down across row quarter block)"


class Scale(NamedTuple):
    """The description of a scale or codebook tensor that a file stores beside a quantised weight."""

    held_as: str  # its name in a `Quantised`
    one_for: Literal["matrix", "row", "column", "group", "tiled group", "code"]
    dtypes: tuple[torch.dtype, ...] = ()  # none stands for any float
    is_needed: bool = True


@dataclass(frozen=True)
class Encoding:
    decode: Callable[[Tensors], Tensor]  # to a float32 matrix
    bits: float  # of `weight`, for each value
    dtypes: tuple[torch.dtype, ...]  # that a file may give `weight`
    scales: Mapping[str, Scale] = field(default_factory=dict)  # by the last part of their stored names
    group: int = 1  # columns that share a block scale, unless the file says otherwise
    rotation: Literal["never", "if stated", "always"] = "never"
    is_integer: bool = False  # `decode` gives whole numbers within ±127, so the int8 kernel can multiply them

    @property
    def is_tiled(self) -> bool:
        """Whether the format's block scales mix rows, so that a file's rows cannot be picked or reordered."""
        return any(scale.one_for == "tiled group" for scale in self.scales.values())


def untiled(scales: Tensor, rows: int, groups: int) -> Tensor:
    """Reorders a weight's block scales into plain rows, from the tiled order that tensor cores read."""
    sizes = {"down": len(scales) // SCALE_TILE[0], "row": 32, "quarter": 4, "block": 4}
    return rearrange(scales.flatten(), f"{_TILED} -> {_PLAIN}", **sizes)[:rows, :groups].contiguous()


def tiled(scales: Tensor) -> Tensor:
    """Pads a weight's block scales to whole tiles, and puts them in the order that tensor cores read."""
    padded = F.pad(scales, (0, -scales.shape[1] % SCALE_TILE[1], 0, -len(scales) % SCALE_TILE[0]))
    return rearrange(padded, f"{_PLAIN} -> {_TILED}", row=32, quarter=4, block=4).view(padded.shape)


def _int8(tensors: Tensors) -> Tensor:
    return tensors["weight"].float()


def _float8(name: str, tensors: Tensors) -> Tensor:
    return _looked_up(tensors["weight"], name).mul_(tensors["weight_scale"])


def _mxfp8(tensors: Tensors) -> Tensor:
    """Decodes an MXFP8 weight to float32. A block's scale is a bare float32 exponent."""
    values = _looked_up(tensors["weight"], FP8)
    exponents = untiled(tensors["block_scale"], len(values), values.shape[1] // ENCODINGS[MXFP8].group)
    return _by_group(values, (exponents.int() << 23).view(torch.float32))


def _nvfp4(tensors: Tensors) -> Tensor:
    values = _looked_up(tensors["weight"], NVFP4)
    scales = untiled(tensors["block_scale"], len(values), values.shape[1] // ENCODINGS[NVFP4].group)
    return _by_group(values, _looked_up(scales, FP8) * tensors["weight_scale"])


def _w4a4(tensors: Tensors) -> Tensor:
    """Decodes a 4-bit weight, stored as nibbles in two's complement, to unscaled float32 values."""
    return (bit_fields(tensors["weight"].view(torch.uint8), 4) ^ 8).float().sub_(8)


def _grouped(planes: tuple[int, ...], tensors: Tensors) -> Tensor:
    """Decodes comfy-kitchen's grouped codes, of which a row has all the low bits and then all the high ones.

    `planes` gives the number of each. A code indexes the codebook, or else counts from the middle of its range.
    """
    packed = tensors["weight"].view(torch.uint8)
    bits = sum(planes)
    low_bytes = packed.shape[1] * planes[0] // bits
    codes = bit_fields(packed[:, :low_bytes], planes[0])
    if len(planes) > 1:
        codes |= bit_fields(packed[:, low_bytes:], planes[1]) << planes[0]
    if "codebook" in tensors:
        levels = tensors["codebook"].index_select(0, codes.flatten().int()).view(codes.shape)
    else:
        levels = codes.float().sub_(2 ** (bits - 1))
    scales = tensors["block_scale"]
    if not scales.is_floating_point():
        scales = _looked_up(scales, FP8)
    return _by_group(levels, scales).round_().clamp_(-127, 127)


def _grouped_encoding(planes: tuple[int, ...], scales: Mapping[str, Scale]) -> Encoding:
    decode = partial(_grouped, planes)
    return Encoding(decode, sum(planes), (torch.int8,), scales, group=16, rotation="always", is_integer=True)


def _gguf(block: BlockType, tensors: Tensors) -> Tensor:
    """Decodes a GGUF weight to a float32 matrix. Blocks run on from one row into the next."""
    return block.decode(tensors["weight"].reshape(-1, block.size)).view(len(tensors["weight"]), -1)


_PER_MATRIX = {"weight_scale": Scale("weight_scale", "matrix")}
_PER_ROW = {"weight_scale": Scale("weight_scale", "row")}
_MXFP8_SCALES = {"weight_scale": Scale("block_scale", "tiled group", (torch.uint8,))}
_NVFP4_SCALES = {
    "weight_scale": Scale("block_scale", "tiled group", _E4M3),
    "weight_scale_2": Scale("weight_scale", "matrix"),
}
_UNIFORM_SCALES = {
    "weight_s_rel": Scale("block_scale", "group", (*_E4M3, torch.float32)),
    "weight_s_channel": Scale("weight_scale", "row"),
}
_W3A8_SCALES = _UNIFORM_SCALES | {"weight_codebook": Scale("codebook", "code")}
_W4A8_SCALES = _UNIFORM_SCALES | {"weight_codebook": Scale("codebook", "code", is_needed=False)}
# Any format may have these.
INPUT_SCALES = {
    "pre_quant_scale": Scale("pre_quant_scale", "column", is_needed=False),
    "input_scale": Scale("input_scale", "matrix", is_needed=False),
}

ENCODINGS = {
    INT8: Encoding(_int8, 8, (torch.int8,), _PER_ROW, rotation="if stated", is_integer=True),
    W6A8: _grouped_encoding((4, 2), _UNIFORM_SCALES),
    W5A8: _grouped_encoding((4, 1), _UNIFORM_SCALES),
    W4A8: _grouped_encoding((4,), _W4A8_SCALES),
    W3A8: _grouped_encoding((2, 1), _W3A8_SCALES),
    W4A4: Encoding(_w4a4, 4, (torch.int8,), _PER_ROW, rotation="always", is_integer=True),
    FP8: Encoding(partial(_float8, FP8), 8, _E4M3, _PER_MATRIX),
    FP8_E5M2: Encoding(partial(_float8, FP8_E5M2), 8, (torch.float8_e5m2, torch.uint8), _PER_MATRIX),
    MXFP8: Encoding(_mxfp8, 8, _E4M3, _MXFP8_SCALES, group=32),
    NVFP4: Encoding(_nvfp4, 4, (torch.uint8,), _NVFP4_SCALES, group=16),
    **{
        GGUF + name: Encoding(partial(_gguf, block), 8 * block.size / block.weights, (torch.uint8,))
        for name, block in BLOCK_TYPES.items()
    },
}
# The scales that go with their rows when a weight's rows are reordered.
ROW_SCALES = {
    name
    for row in ENCODINGS.values()
    for name, scale in row.scales.items()
    if scale.one_for in ("row", "group")
}


def _by_group(values: Tensor, scales: Tensor) -> Tensor:
    return values.view(*scales.shape, -1).mul_(scales[:, :, None]).view(values.shape)


def _looked_up(codes: Tensor, name: str) -> Tensor:
    return _byte_values(name, codes.device).index_select(0, codes.flatten().int()).view(len(codes), -1)


@cache
def _byte_values(name: str, device: torch.device) -> Tensor:
    """Returns the value of each byte in an fp8 format, or its two values in nvfp4, high nibble first."""
    if name == NVFP4:
        magnitudes = torch.tensor(_NVFP4_MAGNITUDES, dtype=torch.float32, device="cpu")
        nibbles = torch.cat([magnitudes, -magnitudes])
        return torch.cartesian_prod(nibbles, nibbles).to(device)
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(getattr(torch, name)).float().to(device)
