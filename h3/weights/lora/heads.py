"""Per-step heads in a LoRA: n times an output layer's rows, the first head whole and the rest as offsets."""

from dataclasses import replace

import torch
from torch import Tensor

from ...diffusion.geometry import AUDIO_CHANNELS, PATCH, VIDEO_CHANNELS
from .keys import HEADS
from .patch import Part
from .terms import Dense

HEAD_OUTPUTS = dict(zip(HEADS, (VIDEO_CHANNELS * PATCH**2, AUDIO_CHANNELS), strict=True))


def as_offsets(part: Part, layer: str) -> Part:
    """Rewrites a LoRA's per-step heads as offsets from the first, if the file holds each of them whole.

    The keys are the same both ways, but a whole head lies nearer to the first than to 0.
    """
    count = part.count // HEAD_OUTPUTS[layer]
    if count == 1 or not part.replaces or not isinstance(part.term, Dense):
        return part
    heads = part.term.matrix.float().unflatten(0, (count, -1))
    are_whole = (heads[1:] - heads[0]).norm() < heads[1:].norm()

    def offsets(rows: Tensor) -> Tensor:
        first, rest = rows.float().unflatten(0, (count, -1)).tensor_split([1])
        return torch.cat([first, torch.where(are_whole, rest - first, rest)]).flatten(0, 1)

    bias = offsets(part.bias) if part.bias is not None and part.replaces_bias else part.bias
    return replace(part, term=Dense(offsets(part.term.matrix)), bias=bias)
