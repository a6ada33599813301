"""Checkpoints that store each per-step head whole, as FastVideo's own do, read as offsets from the first."""

from dataclasses import replace

import torch
from torch import Tensor

from ..base.errors import H3Error
from .keymaps import Source
from .stored import Weights

_HEADS = "final_layer.video_out.", "final_layer.audio_out."


def with_offset_heads(weights: Weights, count: int) -> Weights:
    """Returns the weights with any per-step heads that are stored whole read as offsets from the first.

    Names and shapes are alike both ways, but a whole head lies nearer to the first than to 0.
    """
    if count == 1:
        return weights
    name = f"{_HEADS[0]}weight"
    first, second = (weights.read_row(name, row).float() for row in (0, weights.shape(name)[0] // count))
    if (second - first).norm() >= second.norm():
        return weights
    if any(weights.format(f"{head}weight") for head in _HEADS):
        raise H3Error(
            f"{weights.path} stores each per-step head whole and quantised, which H3 Pack does not read. "
            "Use a file made for ComfyUI."
        )

    def offsets(rows: Tensor) -> Tensor:
        head, rest = rows.float().unflatten(0, (count, -1)).tensor_split([1])
        return torch.cat([head, rest - head]).flatten(0, 1)

    def locate(name: str) -> Source:
        source = weights.locate(name)
        return Source(source.names, offsets) if name.startswith(_HEADS) else source

    return replace(weights, locate=locate)
