"""GGUF's block types, decoded on the device. The `gguf` package decodes them only in NumPy.

Each decoder takes [blocks, bytes] and gives float32 values with the blocks on the first axis.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    weights: int
    size: int  # in bytes
    decode: Callable[[Tensor], Tensor]


def bit_fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpacks each row's bytes into fields of `bits` bits.

    A `run` of bytes gives all its lowest fields, then all its next ones.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return ((data.unflatten(1, (-1, 1, run)) >> shifts[:, None]) & ((1 << bits) - 1)).flatten(1)


def _half(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _scaled(codes: Tensor, steps: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Scales and offsets the codes of GGUF blocks, which are in as many equal groups as there are steps."""
    values = codes.unflatten(1, (steps.shape[1], -1)) * steps[:, :, None]
    return values if offsets is None else values.add_(offsets[:, :, None])


def _centred(codes: Tensor, zero: int) -> Tensor:
    return codes.view(torch.int8) - zero


def _five_bits(data: Tensor) -> Tensor:
    return bit_fields(data[:, 4:], 4, 16) | bit_fields(data[:, :4], 1) << 4


def _iq4_levels(data: Tensor) -> Tensor:
    codes = bit_fields(data, 4, 16)
    return _iq4_table(data.device).index_select(0, codes.flatten().int()).view(codes.shape)


@cache
def _iq4_table(device: torch.device) -> Tensor:
    return torch.tensor(_IQ4_LEVELS, dtype=torch.int8, device="cpu").to(device)


def _steps_and_offsets(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Unpacks the eight 6-bit steps and offsets of each Q4_K or Q5_K block.

    The last four use the first four's spare bits.
    """
    first, last = blocks[:, 4:12], bit_fields(blocks[:, 12:16], 4, 4)
    halves = (part.unflatten(1, (2, 4)) for part in (first & 63, last | first >> 6 << 4))
    steps, minima = torch.cat(list(halves), dim=2).unbind(1)
    return _half(blocks[:, :2]) * steps, -_half(blocks[:, 2:4]) * minima


def _q4_0(blocks: Tensor) -> Tensor:
    return _scaled(_centred(bit_fields(blocks[:, 2:], 4, 16), 8), _half(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> Tensor:
    return _scaled(bit_fields(blocks[:, 4:], 4, 16), _half(blocks[:, :2]), _half(blocks[:, 2:4]))


def _q5_0(blocks: Tensor) -> Tensor:
    return _scaled(_centred(_five_bits(blocks[:, 2:]), 16), _half(blocks[:, :2]))


def _q5_1(blocks: Tensor) -> Tensor:
    return _scaled(_five_bits(blocks[:, 4:]), _half(blocks[:, :2]), _half(blocks[:, 2:4]))


def _q8_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks[:, 2:].view(torch.int8), _half(blocks[:, :2]))


def _q2_k(blocks: Tensor) -> Tensor:
    scales, codes, step, minimum = blocks.split([16, 64, 2, 2], dim=1)
    return _scaled(bit_fields(codes, 2, 32), _half(step) * (scales & 15), -_half(minimum) * (scales >> 4))


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, low_scales, high_scales, step = blocks.split([32, 64, 8, 4, 2], dim=1)
    codes = bit_fields(low, 2, 32) | bit_fields(high, 1, 32) << 2
    scales = bit_fields(low_scales, 4, 8) | bit_fields(high_scales, 2, 4) << 4
    return _scaled(_centred(codes, 4), _half(step) * _centred(scales, 32))


def _q4_k(blocks: Tensor) -> Tensor:
    return _scaled(bit_fields(blocks[:, 16:], 4, 32), *_steps_and_offsets(blocks))


def _q5_k(blocks: Tensor) -> Tensor:
    codes = bit_fields(blocks[:, 48:], 4, 32) | bit_fields(blocks[:, 16:48], 1, 32) << 4
    return _scaled(codes, *_steps_and_offsets(blocks))


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, scales, step = blocks.split([128, 64, 16, 2], dim=1)
    codes = bit_fields(low, 4, 64) | bit_fields(high, 2, 32) << 4
    return _scaled(_centred(codes, 32), _half(step) * scales.view(torch.int8))


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _scaled(_iq4_levels(blocks[:, 2:]), _half(blocks[:, :2]))


def _iq4_xs(blocks: Tensor) -> Tensor:
    step, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], dim=1)
    scales = bit_fields(low_scales, 4) | bit_fields(high_scales, 2) << 4
    return _scaled(_iq4_levels(codes), _half(step) * _centred(scales, 32))


BLOCK_TYPES = {
    "Q2_K": BlockType(256, 84, _q2_k),
    "Q3_K": BlockType(256, 110, _q3_k),
    "Q4_0": BlockType(32, 18, _q4_0),
    "Q4_1": BlockType(32, 20, _q4_1),
    "Q4_K": BlockType(256, 144, _q4_k),
    "IQ4_NL": BlockType(32, 18, _iq4_nl),
    "IQ4_XS": BlockType(256, 136, _iq4_xs),
    "Q5_0": BlockType(32, 22, _q5_0),
    "Q5_1": BlockType(32, 24, _q5_1),
    "Q5_K": BlockType(256, 176, _q5_k),
    "Q6_K": BlockType(256, 210, _q6_k),
    "Q8_0": BlockType(32, 34, _q8_0),
}
