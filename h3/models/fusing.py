"""Fusing a norm with its modulation or rotation, and a linear layer with what comes before and after it.

The networks say what they want computed. A layer that can do some of it inside its own kernel does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import kitchen
from .functional import Rotation
from .kitchen import TRIAL_ROWS, noise, trial
from .runtime import Prepared, PreparedNorm

# The kernel takes gain − 1 in bfloat16, which would cancel most of a small gain's digits. So it is given a
# gain this much larger, and the product that follows divides it out. A power of two costs no rounding.
BOOST = 256


@dataclass(frozen=True, eq=False)
class AdaptiveNorm:
    """An adaptive norm (AdaLN), `norm(x) · gain + shift`, with tables of [roles, width]."""

    norm: Prepared
    gain: Tensor
    shift: Tensor

    @cached_property
    def boosted_tables(self) -> tuple[Tensor, Tensor]:
        assert isinstance(self.norm, PreparedNorm)
        scale = BOOST * self.gain.float() * self.norm.weight.float() - 1
        return scale.to(self.gain.dtype), BOOST * self.shift


@dataclass(frozen=True, eq=False)
class Modulated:
    """An adaptive norm (AdaLN) for one chunk of tokens.

    `role` picks its table entries: one for all rows, or one each.
    """

    tables: AdaptiveNorm
    role: int | Tensor

    def __call__(self, x: Tensor) -> Tensor:
        tables = self.tables
        return torch.addcmul(tables.shift[self.role], tables.norm(x), tables.gain[self.role])

    def can_boost(self, x: Tensor) -> bool:
        return isinstance(self.tables.norm, PreparedNorm) and fuses_modulation(x.device, x.dtype)

    def boosted(self, x: Tensor) -> Tensor:
        """Normalises and modulates the input in one fused kernel, whose result is `BOOST` times too large."""
        import comfy_kitchen

        assert isinstance(self.tables.norm, PreparedNorm)
        scale, shift = (table[self.role] for table in self.tables.boosted_tables)
        return comfy_kitchen.rms_adaln(x, scale, shift, self.tables.norm.eps)


def fuses_modulation(device: torch.device, dtype: torch.dtype) -> bool:
    has_range = dtype != torch.float16  # for the boost
    return has_range and not (kitchen.obstacle(device, "rms_adaln") or _modulation_trial(device, dtype))


def norm_and_rotate_(
    query: Tensor, key: Tensor, q_norm: PreparedNorm, k_norm: PreparedNorm, turn: Rotation
) -> None:
    """Norms and rotates [batch, rows, heads, head_dim] queries and keys in place, with one `eps`."""
    import comfy_kitchen

    gains = q_norm.weight.detach(), k_norm.weight.detach()
    comfy_kitchen.rms_rope_split_half_(
        query, key, turn.matrices[None], *gains, epsilon=q_norm.eps, rot_dim=2 * turn.cos.shape[-1]
    )


def fuses_rotation(device: torch.device, dtype: torch.dtype, head_dim: int, angles: int) -> bool:
    obstacle = kitchen.obstacle(device, "rms_rope_split_half_", dtype=dtype)
    return not (obstacle or _rotation_trial(device, dtype, head_dim, angles))


@trial("fused norm and modulation")
def _modulation_trial(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    weight, gain, shift = (noise(2, 512, seed=seed).to(device, dtype) for seed in range(1, 4))
    x = 3 * noise(TRIAL_ROWS, 512).to(device, dtype)
    tables = AdaptiveNorm(PreparedNorm(weight[0], 1e-5), gain, shift)
    cases = Modulated(tables, 1), Modulated(tables, (torch.arange(TRIAL_ROWS, device="cpu") % 2).to(device))
    return torch.cat([case.boosted(x) for case in cases]) / BOOST, torch.cat([case(x) for case in cases])


@trial("fused norm and rotation")
def _rotation_trial(
    device: torch.device, dtype: torch.dtype, head_dim: int, angles: int
) -> tuple[Tensor, Tensor]:
    packed = noise(2, TRIAL_ROWS, 3, 2, head_dim).to(device, dtype)
    query, key, _ = packed.unbind(2)
    q_norm, k_norm = (PreparedNorm(gain, 1e-5) for gain in 2 + noise(2, head_dim).to(packed))
    turn = Rotation.at(3 * noise(TRIAL_ROWS, angles), torch.ones(1, device="cpu"), like=packed)
    plain = torch.stack([turn(q_norm(query)), turn(k_norm(key))], dim=2)
    norm_and_rotate_(query, key, q_norm, k_norm, turn)
    return packed[:, :, :2], plain


Before = Callable[[Tensor], Tensor]
# Runs of rows, one after another, each with what it passes through first.
Pieces = Sequence[tuple[Tensor, Before | None]]
# Puts one input through these rows of a weight, or all of them.
Project = Callable[[Sequence[slice] | None], Tensor]


class Residual(NamedTuple):
    stream: Tensor
    gate: Tensor | None = None  # [width], or one for each row

    def plus(self, update: Tensor) -> Tensor:
        return self.stream + update if self.gate is None else torch.addcmul(self.stream, update, self.gate)


class Fusing(ABC):
    """The base class of linear layers that can fuse a norm, an activation or a residual into their kernel.

    They do so only without gradients.
    """

    @abstractmethod
    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor: ...

    def linear(
        self, x: Tensor, before: Before | None, residual: Residual | None, rows: Sequence[slice] | None
    ) -> Tensor:
        return linear(self, x, before, residual, rows, fuse=False)

    def projection(self, pieces: Pieces) -> Project:
        return projection(self, pieces, fuse=False)


def linear(
    prepared: Prepared,
    x: Tensor,
    before: Before | None = None,
    residual: Residual | None = None,
    rows: Sequence[slice] | None = None,
    fuse: bool = True,
) -> Tensor:
    """Computes `residual + gate · prepared(before(x))`, fused into the layer's kernel where it can be."""
    if fuse and isinstance(prepared, Fusing) and not torch.is_grad_enabled():
        return prepared.linear(x, before, residual, rows)
    return added(residual, prepared(applied(before, x), rows))


def projection(prepared: Prepared, pieces: Pieces, fuse: bool = True) -> Project:
    """Returns a function that projects one input, readied only once, to any group of heads."""
    if fuse and isinstance(prepared, Fusing) and not torch.is_grad_enabled():
        return prepared.projection(pieces)
    return partial(prepared, joined([applied(before, x) for x, before in pieces]))


def applied(before: Before | None, x: Tensor) -> Tensor:
    return x if before is None else before(x)


def added(residual: Residual | None, update: Tensor) -> Tensor:
    return update if residual is None else residual.plus(update)


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenates tensors as `torch.cat` does, but returns a single part without copying it."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
