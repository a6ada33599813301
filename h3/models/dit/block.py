"""One transformer block, in working memory that stays near four times the residual stream.

Whole at any moment are the stream, its normed copy, the attention's output and one group of heads.
Everything else passes through a chunk of rows at a time, with each weight prepared once for all its chunks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional import Rotation, swiglu
from ..fusing import Before, Project, Residual, joined, linear, projection
from ..norms import AdaptiveNorm, Modulated, fuses_rotation, norm_and_rotate_
from ..runtime import Attend, GatedAttention, Layers, Prepared, PreparedNorm, Runtime

MATRICES = "attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"  # nearly all of a block's work
GATED_MATRICES = MATRICES[0], "attn.to_gate_compress", *MATRICES[1:]  # FastH3's, in their order of use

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


# A sublayer's last product for the chunk of this index. It adds the `Residual` itself, for a kernel to fuse.
Branch = Callable[[int, Any], Tensor]


@dataclass(frozen=True)
class Rows:
    """The residual stream in chunks, with the two things that a block does to it: modulate, and add.

    The tables of scales, shifts and gates are [roles, width].
    """

    stream: Stream
    chunks: Sequence[Chunk]
    runtime: Runtime

    def prepare(self, layer: nn.Module) -> AbstractContextManager[Prepared]:
        return self.runtime.prepare(layer, self.stream[0].new_empty(0))  # a chunk itself would be kept alive

    @contextmanager
    def modulated(self, norm: nn.Module, scale: Tensor | None, shift: Tensor | None) -> Iterator[list[Before]]:
        """Yields a function for each chunk, norm(x) · (1 + scale) + shift, for its next product to apply."""
        with self.prepare(norm) as prepared:
            if scale is None or shift is None:
                yield [prepared] * len(self.chunks)
            else:
                tables = AdaptiveNorm(prepared, 1 + scale, shift)
                yield [Modulated(tables, chunk.role) for chunk in self.chunks]

    def add(self, gate: Tensor | None, sublayer: AbstractContextManager[Branch]) -> None:
        """Adds a sublayer's output to the residual stream, a chunk at a time: x += gate · sublayer."""
        with sublayer as branch:
            for index, chunk in enumerate(self.chunks):
                gates = None if gate is None else gate[chunk.role]
                self.stream[index] = branch(index, Residual(self.stream[index], gates))


Normed = AbstractContextManager[list[Before]]
Attended = Callable[[int], Tensor]  # the attended values of all heads, for the chunk of this index


def gathered(parts: Iterable[Tensor], rows: int) -> Tensor:
    """Concatenates tensors as they arrive, without holding all the parts beside the whole."""
    whole, start = None, 0
    for part in parts:
        if len(part) == rows:
            return part
        whole = part.new_empty(rows, part.shape[1]) if whole is None else whole
        whole[start : start + len(part)] = part
        start += len(part)
    assert whole is not None
    return whole


def _projection(qkv: Prepared, stream: Stream, norms: Sequence[Before], runtime: Runtime) -> Project:
    """Returns a function that norms the residual stream and projects it through given rows of QKV.

    In low-memory mode the normed stream is never whole: each group of heads computes it again.
    """
    pieces, length = list(zip(stream, norms, strict=True)), sum(map(len, stream))
    if not runtime.low_memory:
        return projection(qkv, pieces, runtime.fuse)
    return lambda rows: gathered(
        (linear(qkv, *piece, rows=rows, fuse=runtime.fuse) for piece in pieces), length
    )


def _positioned(
    raw: Sequence[Tensor], norms: Sequence[Prepared], rotation: Rotation | None, chunks: Sequence[slice]
) -> list[Tensor]:
    """Norms and rotates the queries and keys. Without gradients, the results overwrite the raw ones."""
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
        and isinstance(q_norm, PreparedNorm)
        and isinstance(k_norm, PreparedNorm)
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
        self.to_gate_compress = (
            layers.Linear(config.width, inner, bias=False, dtype=dtype) if config.has_sparse_gate else None
        )

    @contextmanager
    def forward(self, x: Rows, normed: Normed, rotation: Rotation | None) -> Iterator[Branch]:
        """Yields a function that adds out_proj(attention(q, k, v)) to a chunk; q and k are normed, rotated."""

        def branch(index: int, residual: Residual) -> Tensor:
            return linear(out_proj, attended(index), residual=residual, fuse=x.runtime.fuse)

        attention: AbstractContextManager[Attended]
        if self.to_gate_compress is None or x.runtime.gated is None:
            attention = nullcontext(self._attend_by_groups(x, normed, rotation, x.runtime.attend))
        else:
            attention = self._attend_gated(x, normed, rotation, x.runtime.gated, self.to_gate_compress)
        with attention as attended, x.prepare(self.out_proj) as out_proj:
            yield branch

    @contextmanager
    def _attend_gated(
        self, x: Rows, normed: Normed, rotation: Rotation | None, gated: GatedAttention, layer: nn.Module
    ) -> Iterator[Attended]:
        """Yields FastH3's gated attention for each chunk: fine + to_gate_compress(normed) · coarse.

        All the rows of a tile share one coarse result.
        """
        coarse_groups = []

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            fine_group, coarse_group = gated.attend(query, key, value)
            coarse_groups.append(coarse_group)
            return fine_group

        def attended(index: int) -> Tensor:
            gate = linear(to_gate, x.stream[index], norms[index], fuse=x.runtime.fuse)
            return fine(index).addcmul_(gate, coarse.index_select(0, gated.tile_of_row[x.chunks[index].rows]))

        with normed as norms:
            fine = self._attend_by_groups(x, nullcontext(norms), rotation, attend)
            coarse = torch.cat(coarse_groups, dim=1).flatten(1)
            with x.prepare(layer) as to_gate:
                yield attended

    def _attend_by_groups(self, x: Rows, normed: Normed, rotation: Rotation | None, attend: Attend) -> Attended:
        with (
            normed as norms,
            x.prepare(self.qkv_proj) as qkv,
            x.prepare(self.q_norm) as q_norm,
            x.prepare(self.k_norm) as k_norm,
        ):
            project = _projection(qkv, x.stream, norms, x.runtime)
            groups = [
                attend(*self._project(project, heads, (q_norm, k_norm), rotation, x.runtime))[0]
                for heads in x.runtime.head_groups(self.heads)
            ]
        return lambda index: joined([group[x.chunks[index].rows] for group in groups], dim=1).flatten(1)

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

    @contextmanager
    def forward(self, x: Rows, normed: Normed) -> Iterator[Branch]:
        """Yields a function that adds the MLP's output, fc2(swiglu(fc1(normed))), to a chunk of the stream."""

        def branch(index: int, residual: Residual) -> Tensor:
            hidden = linear(fc1, x.stream[index], norms[index], fuse=x.runtime.fuse)
            return linear(fc2, hidden, swiglu, residual, fuse=x.runtime.fuse)

        with normed as norms, x.prepare(self.fc1) as fc1, x.prepare(self.fc2) as fc2:
            yield branch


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

        x.add(gate1, self.attn(x, x.modulated(self.norm1, scale1, shift1), rotation))
        x.add(gate2, self.mlp(x, x.modulated(self.norm2, scale2, shift2)))
        return x.stream
