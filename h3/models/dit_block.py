"""One transformer block, in working memory that stays near four times the residual stream.

Whole at any moment are the stream, its normed copy, the attention's output and one group of heads.
Everything else passes through a chunk of rows at a time, with each weight held across all its chunks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .functional import Rotation
from .kernels import fuses_rotation, norm_and_rotate_
from .linears import after_swiglu
from .runtime import Held, HeldNorm, Layers, Runtime

MATRICES = "attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"  # nearly all of a block's work

# Puts the normed stream through these rows of the held QKV weight.
Project = Callable[[Held, Sequence[slice]], Tensor]


@dataclass(frozen=True)
class BlockConfig:
    width: int
    heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def matrix_weights(self) -> int:
        """How many numbers the `MATRICES` hold."""
        return self.width * (4 * self.attention_width + 3 * self.mlp_width)


class Chunk(NamedTuple):
    rows: slice
    role: int | Tensor  # picks from a modulation table: one entry for all rows, or one for each


class Modulation(NamedTuple):
    """Tables of [roles, width]."""

    shift: Tensor
    gain: Tensor
    gate: Tensor


def _modulated(normed: Tensor, modulation: Modulation | None, chunk: Chunk) -> Tensor:
    if modulation is None:
        return normed
    return torch.addcmul(modulation.shift[chunk.role], normed, modulation.gain[chunk.role])


def _added(stream: Tensor, update: Tensor, modulation: Modulation | None, chunk: Chunk) -> Tensor:
    return stream + update if modulation is None else torch.addcmul(stream, update, modulation.gate[chunk.role])


def _overwritable(x: Tensor) -> Tensor:
    """Where to write the new value of `x`: over it, unless backward will need the old one."""
    return torch.empty_like(x) if torch.is_grad_enabled() else x


def _by_chunks(compute: Callable[[Chunk], Tensor], chunks: Sequence[Chunk]) -> Tensor:
    """As `torch.cat`, without holding the parts beside the whole."""
    part = compute(chunks[0])
    if len(chunks) == 1:
        return part
    whole = part.new_empty(chunks[-1].rows.stop, part.shape[1])
    whole[chunks[0].rows] = part
    del part
    for chunk in chunks[1:]:
        whole[chunk.rows] = compute(chunk)
    return whole


def _projection(normed: Callable[[Chunk], Tensor], chunks: Sequence[Chunk], runtime: Runtime) -> Project:
    """In low-memory mode the normed stream is never whole: each group of heads computes it again."""
    if runtime.low_memory:
        return lambda qkv, rows: _by_chunks(lambda chunk: qkv(normed(chunk), rows), chunks)
    whole = _by_chunks(normed, chunks)
    return lambda qkv, rows: qkv(whole, rows)


def _position(
    targets: Sequence[Tensor],
    sources: Sequence[Tensor],
    rows: slice,
    norms: Sequence[Held],
    rotation: Rotation | None,
) -> None:
    """Norms and rotates these rows of the queries and keys. Without gradients, the targets are the sources."""
    (q_norm, k_norm), like = norms, sources[0]
    turn = None if rotation is None else rotation.part(rows)

    def plain() -> None:
        for target, source, norm in zip(targets, sources, norms, strict=True):
            normed = norm(source[rows])
            target[rows] = normed if turn is None else turn(normed)

    if not (
        turn is not None
        and isinstance(q_norm, HeldNorm)
        and isinstance(k_norm, HeldNorm)
        and fuses_rotation(like.device, like.dtype, like.shape[-1], turn.cos.shape[-1])
    ):
        return plain()
    query, key = (target.detach()[rows] for target in targets)
    if torch.is_grad_enabled():
        # The plain gradient, but the kernel's values: training compares forwards with and without one.
        plain()
        query[:], key[:] = (source.detach()[rows] for source in sources)
    norm_and_rotate_(query, key, q_norm, k_norm, turn)


class Attention(nn.Module):
    def __init__(self, config: BlockConfig, layers: Layers, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self.head_dim = config.heads, config.head_dim
        inner = config.attention_width
        self.qkv_proj = layers.Linear(config.width, 3 * inner, bias=False, dtype=dtype)
        self.q_norm = layers.RMSNorm(config.head_dim, eps=config.qk_norm_eps, dtype=dtype)
        self.k_norm = layers.RMSNorm(config.head_dim, eps=config.qk_norm_eps, dtype=dtype)
        self.out_proj = layers.Linear(inner, config.width, bias=False, dtype=dtype)

    def forward(
        self, project: Project, like: Tensor, rotation: Rotation | None, runtime: Runtime
    ) -> list[Tensor]:
        """The attended values of each group of heads, before `out_proj`."""
        hold, size = runtime.hold, runtime.group_heads
        with (
            hold(self.qkv_proj, like) as qkv,
            hold(self.q_norm, like) as q_norm,
            hold(self.k_norm, like) as k_norm,
        ):
            groups = [range(self.heads)[first : first + size] for first in range(0, self.heads, size)]
            return [
                self._attend(partial(project, qkv), group, (q_norm, k_norm), rotation, runtime)
                for group in groups
            ]

    def _attend(
        self,
        project: Callable[[Sequence[slice]], Tensor],
        heads: range,
        norms: Sequence[Held],
        rotation: Rotation | None,
        runtime: Runtime,
    ) -> Tensor:
        thirds = [part * self.heads for part in range(3)]
        rows = [slice((at + heads.start) * self.head_dim, (at + heads.stop) * self.head_dim) for at in thirds]
        *raw, value = project(rows).unflatten(-1, (3, len(heads), self.head_dim)).unbind(1)
        query, key = positioned = [_overwritable(part) for part in raw]
        # A group is a fraction of a row's width, so its chunks can be that much longer.
        for chunk in runtime.chunks(0, len(value), stretch=self.heads // len(heads)):
            _position(positioned, raw, chunk, norms, rotation)
        return runtime.attend(*(part.transpose(0, 1)[None] for part in (query, key, value)))[0]


class Mlp(nn.Module):
    def __init__(self, config: BlockConfig, layers: Layers, dtype: torch.dtype) -> None:
        super().__init__()
        self.fc1 = layers.Linear(config.width, 2 * config.mlp_width, bias=False, dtype=dtype)
        self.fc2 = layers.Linear(config.mlp_width, config.width, bias=False, dtype=dtype)


class AdaLN(nn.Module):
    """Projects the time features to `parts` tables, each with an entry for every timestep and tag."""

    def __init__(
        self, time_dim: int, width: int, parts: int, tags: int, layers: Layers, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.table_shape, self.dtype = (parts, width), dtype
        self.linear = layers.Linear(time_dim, tags * parts * width, dtype=dtype)

    def forward(self, time: Tensor, like: Tensor, runtime: Runtime) -> tuple[Tensor, ...]:
        # A host may store the weight in bfloat16 and compute in float32.
        tables = runtime.call(self.linear, time.to(torch.promote_types(self.dtype, like.dtype))).to(like.dtype)
        return tables.view(-1, *self.table_shape).unbind(1)


class Block(nn.Module):
    """Pre-norm attention and MLP. The text refiner's blocks have no AdaLN, time or rotation."""

    def __init__(
        self, config: BlockConfig, layers: Layers, dtype: torch.dtype, adaln: AdaLN | None = None
    ) -> None:
        super().__init__()
        self.norm1 = layers.RMSNorm(config.width, eps=config.norm_eps, dtype=dtype)
        self.attn = Attention(config, layers, dtype)
        self.norm2 = layers.RMSNorm(config.width, eps=config.norm_eps, dtype=dtype)
        self.mlp = Mlp(config, layers, dtype)
        self.adaln_proj = adaln

    def forward(
        self,
        x: Tensor,
        chunks: Sequence[Chunk],
        runtime: Runtime,
        time: Tensor | None = None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        for_attention = for_mlp = None
        if self.adaln_proj is not None:
            shift1, scale1, gate1, shift2, scale2, gate2 = self.adaln_proj(time, x, runtime)
            for_attention, for_mlp = (
                Modulation(shift1, 1 + scale1, gate1),
                Modulation(shift2, 1 + scale2, gate2),
            )
        x = self._attention(x, chunks, for_attention, rotation, runtime)
        return self._mlp(x, chunks, for_mlp, runtime)

    def _attention(
        self,
        x: Tensor,
        chunks: Sequence[Chunk],
        modulation: Modulation | None,
        rotation: Rotation | None,
        runtime: Runtime,
    ) -> Tensor:
        with runtime.hold(self.norm1, x) as norm:
            project_qkv = _projection(
                lambda chunk: _modulated(norm(x[chunk.rows]), modulation, chunk), chunks, runtime
            )
            groups = self.attn(project_qkv, x, rotation, runtime)
        del project_qkv

        result = _overwritable(x)
        with runtime.hold(self.attn.out_proj, x) as project:
            for chunk in chunks:
                update = project(torch.cat([group[chunk.rows] for group in groups], dim=-1))
                result[chunk.rows] = _added(x[chunk.rows], update, modulation, chunk)
        return result

    def _mlp(
        self, x: Tensor, chunks: Sequence[Chunk], modulation: Modulation | None, runtime: Runtime
    ) -> Tensor:
        result, hold = _overwritable(x), runtime.hold
        with hold(self.norm2, x) as norm, hold(self.mlp.fc1, x) as widen, hold(self.mlp.fc2, x) as narrow:
            for chunk in chunks:
                update = after_swiglu(narrow, widen(_modulated(norm(x[chunk.rows]), modulation, chunk)))
                result[chunk.rows] = _added(x[chunk.rows], update, modulation, chunk)
        return result
