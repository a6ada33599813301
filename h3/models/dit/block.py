"""One transformer block, in working memory that stays near four times the residual stream.

Whole at any moment are the stream, its normed copy, the attention's output and one group of heads.
Everything else passes through a chunk of rows at a time, with each weight prepared once for all its chunks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..functional import Rotation, swiglu
from ..fusing import (
    AdaptiveNorm,
    Before,
    Modulated,
    Project,
    Residual,
    fuses_rotation,
    joined,
    linear,
    norm_and_rotate_,
    projection,
)
from ..runtime import GatedAttention, Layers, Prepared, PreparedNorm, Runtime

MATRICES = "attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"  # nearly all of a block's work
GATED_MATRICES = MATRICES[0], "attn.to_gate_compress", *MATRICES[1:]  # FastH3's, in their order of use

# The residual stream, a tensor for each chunk. A fused product gives a chunk's new value in a tensor of its
# own, which then takes the old one's place with no copy.
Stream = list[Tensor]
Attended = TypeVar("Attended")


@dataclass(frozen=True)
class BlockConfig:
    width: int
    heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5
    has_sparse_gate: bool = False  # FastH3's, on the coarse branch of its attention

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def matrices(self) -> tuple[str, ...]:
        return GATED_MATRICES if self.has_sparse_gate else MATRICES

    @property
    def matrix_weights(self) -> int:
        """The number of weights in one block's large matrices."""
        return self.width * ((5 if self.has_sparse_gate else 4) * self.attention_width + 3 * self.mlp_width)


class Chunk(NamedTuple):
    rows: slice
    role: int | Tensor  # picks from a modulation table: one entry for all rows, or one for each


class Modulation(NamedTuple):
    """The norm, scale, shift and gate around a sublayer f: x + gate · f(norm(x) · (1 + scale) + shift).

    The sublayer applies it, so that its first and last products can fuse it. The tables are [roles, width].
    A sublayer that is given no modulation returns f(x) alone.
    """

    norm: nn.Module
    shift: Tensor | None
    scale: Tensor | None
    gate: Tensor | None


@dataclass(frozen=True)
class Rows:
    """A transformer block's hidden states, held in chunks of tokens that a sublayer updates one by one."""

    stream: Stream
    chunks: Sequence[Chunk]
    runtime: Runtime

    def prepare(self, layer: nn.Module) -> AbstractContextManager[Prepared]:
        return self.runtime.prepare(layer, self.stream[0].new_empty(0))  # a chunk itself would be kept alive

    def linear(
        self, layer: Prepared, x: Tensor, before: Before | None = None, residual: Residual | None = None
    ) -> Tensor:
        return linear(layer, x, before, residual, fuse=self.runtime.fuse)

    @contextmanager
    def norms(self, modulation: Modulation | None) -> Iterator[Sequence[Before | None]]:
        """Gives each chunk of hidden states its modulated norm, as a function for the next layer to apply.

        That is norm(x) · (1 + scale) + shift.
        """
        if modulation is None:
            yield [None] * len(self.chunks)
            return
        with self.prepare(modulation.norm) as norm:
            if modulation.scale is None or modulation.shift is None:
                yield [norm] * len(self.chunks)
            else:
                tables = AdaptiveNorm(norm, 1 + modulation.scale, modulation.shift)
                yield [Modulated(tables, chunk.role) for chunk in self.chunks]

    def residual(self, index: int, modulation: Modulation | None) -> Residual | None:
        """Returns a chunk of hidden states with its gate, so that a sublayer's output can be added to it."""
        if modulation is None:
            return None
        gate = None if modulation.gate is None else modulation.gate[self.chunks[index].role]
        return Residual(self.stream[index], gate)


def gathered(parts: Iterable[Tensor], rows: int) -> Tensor:
    """Concatenates tensors as they arrive, without holding all the parts beside the whole."""
    whole, start = None, 0
    for part in parts:
        if len(part) == rows:
            return part
        if whole is None:
            whole = part.new_empty(rows, part.shape[1])
        whole[start : start + len(part)] = part
        start += len(part)
    assert whole is not None
    return whole


def _projection(qkv: Prepared, x: Rows, norms: Sequence[Before | None]) -> Project:
    """Returns a function that computes queries, keys and values from hidden states, for some heads.

    In low-memory mode the normed stream is never whole: each group of heads computes it again.
    """
    pieces = list(zip(x.stream, norms, strict=True))
    if not x.runtime.low_memory:
        return projection(qkv, pieces, x.runtime.fuse)

    def project(rows: Sequence[slice] | None) -> Tensor:
        parts = (linear(qkv, part, norm, rows=rows, fuse=x.runtime.fuse) for part, norm in pieces)
        return gathered(parts, sum(map(len, x.stream)))

    return project


def _positioned(
    raw: Sequence[Tensor], norms: Sequence[Prepared], rotation: Rotation | None, chunks: Sequence[slice]
) -> list[Tensor]:
    """Norms and rotates the queries and keys. Without gradients, the results overwrite the raw ones."""
    q_norm, k_norm = norms
    results = [torch.empty_like(part) if torch.is_grad_enabled() else part for part in raw]

    def plain() -> list[Tensor]:
        for rows in chunks:
            for result, source, norm in zip(results, raw, norms, strict=True):
                normed = norm(source[rows])
                result[rows] = normed if rotation is None else rotation.part(rows)(normed)
        return results

    if not (
        rotation is not None
        and isinstance(q_norm, PreparedNorm)
        and isinstance(k_norm, PreparedNorm)
        and fuses_rotation(raw[0].device, raw[0].dtype, raw[0].shape[-1], rotation.cos.shape[-1])
    ):
        return plain()
    query, key = (result.detach()[None] for result in results)
    if torch.is_grad_enabled():
        # The plain gradient, but the kernel's values: training compares forwards with and without one.
        plain()
        query[:], key[:] = (source.detach() for source in raw)
    norm_and_rotate_(query, key, q_norm, k_norm, rotation)
    return results


def _all_heads(groups: Sequence[Tensor], rows: slice) -> Tensor:
    """Merges the attention results of all groups of heads for some tokens, into [rows, attention_width]."""
    return joined([group[rows] for group in groups], dim=1).flatten(1)


class Attention(nn.Module):
    def __init__(self, config: BlockConfig, layers: Layers, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self.head_dim = config.heads, config.head_dim
        inner = config.attention_width
        self.qkv_proj = layers.Linear(config.width, 3 * inner, bias=False, dtype=dtype)
        self.q_norm = layers.RMSNorm(config.head_dim, eps=config.qk_norm_eps, dtype=dtype)
        self.k_norm = layers.RMSNorm(config.head_dim, eps=config.qk_norm_eps, dtype=dtype)
        self.out_proj = layers.Linear(inner, config.width, bias=False, dtype=dtype)
        self.to_gate_compress = (
            layers.Linear(config.width, inner, bias=False, dtype=dtype) if config.has_sparse_gate else None
        )

    def forward(self, x: Rows, modulation: Modulation | None, rotation: Rotation | None) -> Rows:
        """Computes out_proj(attention(q, k, v)) within `modulation`, in place. q and k are normed, rotated."""
        gate = x.runtime.gates.get(self, self.to_gate_compress)
        if gate is not None and x.runtime.gated is not None:
            return self._attend_gated(x, modulation, rotation, x.runtime.gated, gate)
        with x.norms(modulation) as norms:
            groups = [group[0] for group in self._attend_by_groups(x, norms, rotation, x.runtime.attend)]
        with x.prepare(self.out_proj) as out_proj:
            for index, chunk in enumerate(x.chunks):
                attended = _all_heads(groups, chunk.rows)
                x.stream[index] = x.linear(out_proj, attended, residual=x.residual(index, modulation))
                del attended  # before the next chunk's is made
        return x

    def _attend_gated(
        self,
        x: Rows,
        modulation: Modulation | None,
        rotation: Rotation | None,
        gated: GatedAttention,
        layer: nn.Module,
    ) -> Rows:
        """Computes FastH3's sparse attention, which adds a gated coarse result to the fine one.

        That is out_proj(fine + layer(x) · coarse). A tile's rows share one coarse.
        """
        with x.norms(modulation) as norms:
            groups = self._attend_by_groups(x, norms, rotation, gated.attend)
            fine = [group[0] for group, _ in groups]
            coarse = torch.cat([group for _, group in groups], dim=1).flatten(1)
            with x.prepare(layer) as to_gate, x.prepare(self.out_proj) as out_proj:
                for index, chunk in enumerate(x.chunks):
                    gate = x.linear(to_gate, x.stream[index], norms[index])
                    attended = _all_heads(fine, chunk.rows)
                    attended.addcmul_(gate, coarse.index_select(0, gated.tile_of_row[chunk.rows]))
                    del gate
                    x.stream[index] = x.linear(out_proj, attended, residual=x.residual(index, modulation))
                    del attended
        return x

    def _attend_by_groups(
        self,
        x: Rows,
        norms: Sequence[Before | None],
        rotation: Rotation | None,
        attend: Callable[..., Attended],
    ) -> list[Attended]:
        """Runs `attend` on one group of heads at a time, so that only its queries, keys and values exist."""
        with (
            x.prepare(self.qkv_proj) as qkv,
            x.prepare(self.q_norm) as q_norm,
            x.prepare(self.k_norm) as k_norm,
        ):
            project = _projection(qkv, x, norms)
            return [
                attend(*self._project(project, heads, (q_norm, k_norm), rotation, x.runtime))
                for heads in x.runtime.head_groups(self.heads)
            ]

    def _project(
        self,
        project: Project,
        heads: range,
        norms: Sequence[Prepared],
        rotation: Rotation | None,
        runtime: Runtime,
    ) -> list[Tensor]:
        """Computes the queries, keys and values of a group of heads, as [1, heads, rows, head_dim]."""
        thirds = [part * self.heads for part in range(3)]
        rows = [slice((at + heads.start) * self.head_dim, (at + heads.stop) * self.head_dim) for at in thirds]
        *raw, value = project(rows).unflatten(-1, (3, len(heads), self.head_dim)).unbind(1)
        # A group is a fraction of a row's width, so its chunks can be that much longer.
        chunks = runtime.chunks(0, len(value), stretch=self.heads // len(heads))
        query, key = _positioned(raw, norms, rotation, chunks)
        return [part.transpose(0, 1)[None] for part in (query, key, value)]


class Mlp(nn.Module):
    def __init__(self, config: BlockConfig, layers: Layers, dtype: torch.dtype) -> None:
        super().__init__()
        self.fc1 = layers.Linear(config.width, 2 * config.mlp_width, bias=False, dtype=dtype)
        self.fc2 = layers.Linear(config.mlp_width, config.width, bias=False, dtype=dtype)

    def forward(self, x: Rows, modulation: Modulation | None) -> Rows:
        """Computes fc2(swiglu(fc1(x))) within `modulation`, in place."""
        with x.norms(modulation) as norms, x.prepare(self.fc1) as fc1, x.prepare(self.fc2) as fc2:
            for index, norm in enumerate(norms):
                hidden = x.linear(fc1, x.stream[index], norm)
                x.stream[index] = x.linear(fc2, hidden, swiglu, x.residual(index, modulation))
                del hidden  # before the next chunk's is made
        return x


class AdaLN(nn.Module):
    """The layer that turns time features into `parts` modulation tables, indexed by timestep and tag."""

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
    """A transformer block: pre-norm attention and MLP. The text refiner's have no AdaLN, time or rotation."""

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
        """Runs the block on the residual stream. Without gradients, it changes the given list in place."""
        x = Rows(list(stream) if torch.is_grad_enabled() else stream, chunks, runtime)
        tables = [None] * 6 if self.adaln_proj is None else self.adaln_proj(time, stream[0], runtime)
        shift1, scale1, gate1, shift2, scale2, gate2 = tables

        # Each is x + gate · sublayer(norm(x) · (1 + scale) + shift).
        x = self.attn(x, Modulation(self.norm1, shift1, scale1, gate1), rotation)
        x = self.mlp(x, Modulation(self.norm2, shift2, scale2, gate2))
        return x.stream
