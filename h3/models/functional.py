"""Arithmetic that several of the networks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rotation:
    """A rotary position embedding (RoPE): turns channel j with channel j + n, for each row's n angles."""

    cos: Tensor  # [rows, 1, n]
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, like: Tensor) -> "Rotation":
        """Builds the RoPE for these positions: every frequency for each axis in turn, with float32 angles."""
        angles = (positions.to(like.device)[:, :, None] * frequencies.to(like.device)).flatten(1)[:, None]
        return cls(angles.cos().to(like.dtype), angles.sin().to(like.dtype))

    @cached_property
    def matrices(self) -> Tensor:
        """The RoPE angles as rotation matrices of [rows, 1, n, 2, 2], which the fused kernel reads."""
        return torch.stack([self.cos, -self.sin, self.sin, self.cos], dim=-1).unflatten(-1, (2, 2))

    def part(self, rows: slice) -> "Rotation":
        return Rotation(self.cos[rows], self.sin[rows])

    def __call__(self, x: Tensor) -> Tensor:
        """Applies RoPE to [..., rows, heads, head_dim]; channels past the first 2n stay as they are."""
        n = self.cos.shape[-1]
        first, second, still = x.split([n, n, x.shape[-1] - 2 * n], dim=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return torch.cat([*turned, still], dim=-1)


def frequency_ladder(count: int, theta: float) -> Tensor:
    return 1 / theta ** (torch.arange(count, dtype=torch.float32, device="cpu") / count)


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    """Makes a tensor of per-channel values that broadcasts along the second axis of `like`."""
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 2))


def repeat_last(video: Tensor, length: int) -> Tensor:
    """Pads [batch, channels, time, height, width] to `length` in time by repeating the last frame."""
    missing = length - video.shape[2]
    return torch.cat([video, video[:, :, -1:].expand(-1, -1, missing, -1, -1)], dim=2) if missing else video


class LatentStatistics(NamedTuple):
    """Each latent channel's mean and standard deviation, which normalise a VAE's latents for the DiT."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def normalise(self, latent: Tensor) -> Tensor:
        return (latent - per_channel(self.mean, latent)) / per_channel(self.std, latent)

    def restore(self, latent: Tensor) -> Tensor:
        return latent * per_channel(self.std, latent) + per_channel(self.mean, latent)


def snake(x: Tensor, frequency: Tensor, damping: Tensor) -> Tensor:
    return x + (damping + 1e-9).reciprocal() * torch.sin(frequency * x).square()
