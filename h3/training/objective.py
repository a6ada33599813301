"""The GRPO objective: advantages from rewards, and the clipped policy loss."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_SPREAD_FLOOR = 1e-4
_MAX_ADVANTAGE = 5


def group_advantages(scores: Sequence[float], group_size: int) -> list[float]:
    """Returns how far each score is above its group's mean, in standard deviations of all the scores."""
    groups = torch.tensor(scores, dtype=torch.float64).view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(correction=0) + _SPREAD_FLOOR)
    return advantages.clamp(-_MAX_ADVANTAGE, _MAX_ADVANTAGE).flatten().tolist()


def joint(streams: Iterable[Tensor]) -> Tensor:
    """Averages a value over picture and sound, so both count alike. By size, the sound would be under 4%."""
    return torch.stack(list(streams)).mean()


def clipped_loss(log_ratio: Tensor, advantage: float, clip_range: float) -> Tensor:
    ratio = log_ratio.exp()
    return torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip_range, 1 + clip_range))
