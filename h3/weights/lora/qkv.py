"""Telling from a LoRA's values whether its rows for Q, K and V are stacked or per head.

B has a slab of rows for each head's Q, K and V. Training moves the three differently, so slabs of one kind
resemble each other: those in the same third if they are stacked, and every third slab if they are per head.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kinds import QkvOrder

MOST_LAYERS = 16  # more would only take longer to read
_MOST_COLUMNS = 32
_FEWEST_HEADS = 4  # with fewer, hardly any pair of slabs tells the orders apart
_NEGLIGIBLE = 1e-3  # keeps rounding errors from passing for a pattern


def order_shown(ups: Sequence[Tensor], head_dim: int) -> QkvOrder | None:
    """Returns the order that the B matrices of fused QKV layers show, or None if they leave any doubt."""
    heads = len(ups[0]) // (3 * head_dim) if ups else 0
    if heads < _FEWEST_HEADS:
        return None
    lead = stacked_lead(ups, head_dim)
    # Chance gives a lead of about 1, or up to 3 where heads differ. A true one grows with the number of heads.
    if abs(lead) < 2 * math.sqrt(heads):
        return None
    return "stacked" if lead > 0 else "per-head"


def stacked_lead(ups: Sequence[Tensor], head_dim: int) -> float:
    """Scores the evidence that a LoRA's Q, K and V rows are stacked, and not interleaved by attention head.

    The score is by how many standard errors slabs of a kind are more alike if they are read as stacked.
    """
    likeness = torch.stack([_likeness(up, head_dim) for up in ups])
    slabs = torch.arange(likeness.shape[1])
    heads = len(slabs) // 3

    def same(labels: Tensor) -> Tensor:
        return labels[:, None] == labels

    # Slabs of one head are alike too, so a pair that either order puts in one head does not count.
    pairs = (slabs[:, None] < slabs) & ~same(slabs % heads) & ~same(slabs // 3)
    if_stacked, if_per_head = same(slabs // heads), same(slabs % 3)
    stacked = likeness[:, pairs & if_stacked & ~if_per_head]
    per_head = likeness[:, pairs & if_per_head & ~if_stacked]
    spread = torch.cat([each - each.mean(1, keepdim=True) for each in (stacked, per_head)], 1).std()
    error = spread.clamp(min=_NEGLIGIBLE) * math.sqrt(1 / stacked.numel() + 1 / per_head.numel())
    return float((stacked.mean() - per_head.mean()) / error)


def _likeness(up: Tensor, head_dim: int) -> Tensor:
    """Compares each two head-sized slabs of a LoRA's B matrix, to help tell the order of its Q, K and V rows.

    They are compared in the directions that they use, and in which rows are long.
    """
    columns = up[:, :: math.ceil(up.shape[1] / _MOST_COLUMNS)].float().nan_to_num(0, 0, 0)
    # Whitened, since one direction that all slabs share would hide the rest.
    directions, sizes, _ = torch.linalg.svd(columns, full_matrices=False)
    slabs = (directions * (sizes > _NEGLIGIBLE * sizes[0])).unflatten(0, (-1, head_dim))
    _, sizes, axes = torch.linalg.svd(slabs, full_matrices=False)
    shapes = F.normalize(((axes.mT * sizes[:, None]) @ axes).flatten(1))  # heads vary too widely in size
    lengths = slabs.norm(dim=2).clamp(min=_NEGLIGIBLE**2).log()
    traits = [F.normalize(each - each.mean(0), eps=_NEGLIGIBLE) for each in (shapes, lengths)]
    joined = torch.cat(traits, 1)
    return joined @ joined.T
