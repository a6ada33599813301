from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..progress import Note, Progress, unwatched


@dataclass(frozen=True)
class Context:
    """Where the stages compute, and whom they tell."""

    device: torch.device
    dtype: torch.dtype
    watch: Callable[[str], Progress] = lambda stage: unwatched
    note: Note = lambda line: None
    weight_budget: int | None = None  # bytes of DiT weights on the device; None for all that fit
