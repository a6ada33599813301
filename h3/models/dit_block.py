"""One transformer block, in working memory that stays near four times the residual stream.

Whole at any moment are the stream, its normed copy, the attention's output and one group of heads.
Everything else passes through a chunk of rows at a time, with each weight held across all its chunks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .functional import Rotation, swiglu
from .fusing import Before, Project, Residual, linear, projection
from .norms import AdaptiveNorm, Modulated, fuses_rotation, norm_and_rotate_
from .runtime import Held, HeldNorm, Layers, Runtime

MATRICES = "attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"  # nearly all of a block's work

# The residual stream, a tensor for each chunk. A fused product gives a chunk's new value in a tensor of its
# own, which then takes the old one's place with no copy.
Stream = list[Tensor]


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


def _norms(norm: Held, modulation: Modulation | None, chunks: Sequence[Chunk]) -> list[Before]:
    if modulation is None:
        return [norm] * len(chunks)
    tables = AdaptiveNorm(norm, modulation.gain, modulation.shift)
    return [Modulated(tables, chunk.role) for chunk in chunks]


def _residual(x: Tensor, modulation: Modulation | None, chunk: Chunk) -> Residual:
    return Residual(x, None if modulation is None else modulation.gate[chunk.role])


def _gathered(parts: Iterable[Tensor], rows: int) -> Tensor:
    """As `torch.cat`, without holding the parts beside the whole."""
    whole, start = None, 0
    for part in parts:
        if len(part) == rows:
            return part
        whole = part.new_empty(rows, part.shape[1]) if whole is None else whole
        whole[start : start + len(part)] = part
        start += len(part)
    assert whole is not None
    return whole


def _projection(qkv: Held, stream: Stream, norms: Sequence[Before], runtime: Runtime) -> Project:
    """In low-memory mode the normed stream is never whole: each group of heads computes it again."""
    pieces, length = list(zip(stream, norms, strict=True)), sum(map(len, stream))
    if not runtime.low_memory:
        return projection(qkv, pieces, runtime.fuse)
    return lambda rows: _gathered(
        (linear(qkv, *piece, rows=rows, fuse=runtime.fuse) for piece in pieces), length
    )


def _positioned(
    raw: Sequence[Tensor], norms: Sequence[Held], rotation: Rotation | None, chunks: Sequence[slice]
) -> list[Tensor]:
    """The queries and keys, normed and rotated. Without gradients, they overwrite the raw ones."""
    (q_norm, k_norm), like = norms, raw[0]
    results = [torch.empty_like(part) if torch.is_grad_enabled() else part for part in raw]

    def plain() -> list[Tensor]:
        for rows in chunks:
            for result, source, norm in zip(results, raw, norms, strict=True):
                normed = norm(source[rows])
                result[rows] = normed if rotation is None else rotation.part(rows)(normed)
        return results

    if not (
        rotation is not None
        and isinstance(q_norm, HeldNorm)
        and isinstance(k_norm, HeldNorm)
        and fuses_rotation(like.device, like.dtype, like.shape[-1], rotation.cos.shape[-1])
    ):
        return plain()
    query, key = (result.detach()[None] for result in results)
    if torch.is_grad_enabled():
        # The plain gradient, but the kernel's values: training compares forwards with and without one.
        plain()
        query[:], key[:] = (source.detach() for source in raw)
    norm_and_rotate_(query, key, q_norm, k_norm, rotation)
    return results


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
        self, stream: Stream, norms: Sequence[Before], rotation: Rotation | None, runtime: Runtime
    ) -> list[Tensor]:
        """The attended values of each group of heads, as [rows, heads, head_dim], before `out_proj`."""
        hold, like = runtime.hold, stream[0]
        with (
            hold(self.qkv_proj, like) as qkv,
            hold(self.q_norm, like) as q_norm,
            hold(self.k_norm, like) as k_norm,
        ):
            project = _projection(qkv, stream, norms, runtime)
            groups = runtime.head_groups(self.heads)
            return [self._attend(project, group, (q_norm, k_norm), rotation, runtime) for group in groups]

    def _attend(
        self, project: Project, heads: range, norms: Sequence[Held], rotation: Rotation | None, runtime: Runtime
    ) -> Tensor:
        thirds = [part * self.heads for part in range(3)]
        rows = [slice((at + heads.start) * self.head_dim, (at + heads.stop) * self.head_dim) for at in thirds]
        *raw, value = project(rows).unflatten(-1, (3, len(heads), self.head_dim)).unbind(1)
        # A group is a fraction of a row's width, so its chunks can be that much longer.
        chunks = runtime.chunks(0, len(value), stretch=self.heads // len(heads))
        query, key = _positioned(raw, norms, rotation, chunks)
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
        stream: Stream,
        chunks: Sequence[Chunk],
        runtime: Runtime,
        time: Tensor | None = None,
        rotation: Rotation | None = None,
    ) -> Stream:
        """Without gradients, the list that it is given is the one that it changes."""
        for_attention = for_mlp = None
        if self.adaln_proj is not None:
            shift1, scale1, gate1, shift2, scale2, gate2 = self.adaln_proj(time, stream[0], runtime)
            for_attention, for_mlp = (
                Modulation(shift1, 1 + scale1, gate1),
                Modulation(shift2, 1 + scale2, gate2),
            )
        stream = list(stream) if torch.is_grad_enabled() else stream
        self._add_attention(stream, chunks, for_attention, rotation, runtime)
        self._add_mlp(stream, chunks, for_mlp, runtime)
        return stream

    def _add_attention(
        self,
        stream: Stream,
        chunks: Sequence[Chunk],
        modulation: Modulation | None,
        rotation: Rotation | None,
        runtime: Runtime,
    ) -> None:
        like = stream[0].new_empty(0)  # a hold would keep a chunk itself alive
        with runtime.hold(self.norm1, like) as norm:
            groups = self.attn(stream, _norms(norm, modulation, chunks), rotation, runtime)
        with runtime.hold(self.attn.out_proj, like) as out_proj:
            for index, chunk in enumerate(chunks):
                attended = torch.cat([group[chunk.rows] for group in groups], dim=1).flatten(1)
                residual = _residual(stream[index], modulation, chunk)
                stream[index] = linear(out_proj, attended, residual=residual, fuse=runtime.fuse)

    def _add_mlp(
        self, stream: Stream, chunks: Sequence[Chunk], modulation: Modulation | None, runtime: Runtime
    ) -> None:
        hold, like = runtime.hold, stream[0].new_empty(0)
        with hold(self.norm2, like) as norm, hold(self.mlp.fc1, like) as fc1, hold(self.mlp.fc2, like) as fc2:
            for index, (chunk, normed) in enumerate(zip(chunks, _norms(norm, modulation, chunks), strict=True)):
                hidden = linear(fc1, stream[index], normed, fuse=runtime.fuse)
                residual = _residual(stream[index], modulation, chunk)
                stream[index] = linear(fc2, hidden, swiglu, residual, fuse=runtime.fuse)
                del hidden, residual  # before the next chunk's are made
