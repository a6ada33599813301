"""Bytes that the nvfp4 text encoder's weights cost a prompt, and twenty prompts, on the simulated card."""

from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from comfyui_h3.h3.models import linears
from comfyui_h3.h3.models.runtime import Prepared
from comfyui_h3.h3.models.text_encoder.encoder import DEPTH

from . import production
from .kernel_contracts import OTHER
from .random_qwen import FULL_WIDTH, RandomWeights, prompts, random_encoder
from .simulated_cuda import CUDA, Card, simulated_card
from .traffic import Count

MOST_GB = 100
MANY = 20


class WeightCost(NamedTuple):
    readying_gb: float  # read and written on the card, to turn stored weights into plain matrices
    copied_gb: float  # of stored weights, to the card


def weight_cost(card: Card, weights: RandomWeights, count: int) -> WeightCost:
    """This counts one layer for so many prompts, and scales that to all the layers."""
    readying, prepare = 0, linears.prepare_matrix

    def counted(matrix: linears.Matrix, like: Tensor) -> Prepared:
        nonlocal readying
        before = card.tally.moved[OTHER]
        prepared = prepare(matrix, like)
        readying += card.tally.moved[OTHER] - before
        return prepared

    encoder, tally = random_encoder(FULL_WIDTH, 1, weights), card.count()
    with patch.object(linears, "prepare_matrix", counted):
        encoder.encode_group(prompts(count, production.TEXT_ROWS), CUDA, torch.bfloat16)
    return WeightCost(DEPTH * readying / 1e9, DEPTH * tally.hidden_bytes / 1e9)


def text_counts() -> list[Count]:
    weights = RandomWeights()
    with simulated_card() as card:
        _, one, many = (weight_cost(card, weights, count) for count in (1, 1, MANY))  # the first has the trial
    return [
        Count("Text encoder, GB to ready its weights for a prompt", one.readying_gb, None, MOST_GB),
        Count(f"The same for {MANY} prompts", many.readying_gb, None, MOST_GB),
        Count("Text encoder, GB copied to the card for a prompt", one.copied_gb),
        Count(f"The same for {MANY} prompts, over one's", many.copied_gb / one.copied_gb, None, 1),
    ]
