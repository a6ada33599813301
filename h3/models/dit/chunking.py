"""How a block's rows are cut into chunks, and its heads into groups.

Larger ones read each weight fewer times and fill a card better, and take more memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import SHORT_CHUNK, Runtime, even_chunks
from .block import BlockConfig, Chunk, Stream

_MOST_RUNS = 8  # a run of one role gets chunks of its own if it has this share of the rows, one in so many
# The wider chunkings, as how many chunks the rows make and how many groups the heads. The last is stock's.
_WIDER = (3, 4), (2, 2), (1, 1)
_MOST_VALUES = 2**31  # in a product: comfy-kitchen's Triton kernels index theirs in int32, and crash beyond
_SLAB_HEADS = 4  # LoRAs are merged this many heads at a time, and only whole slabs round alike


class Chunking(NamedTuple):
    """How much a block works on at once: the most rows in a chunk, and the most heads in a group."""

    chunk_rows: int
    group_heads: int

    def __str__(self) -> str:
        return f"{self.chunk_rows:,} rows and {self.group_heads} heads at a time"

    def wider(self, rows: int, block: BlockConfig) -> list["Chunking"]:
        """Lists larger chunk sizes to try for speed, up to all tokens and attention heads at once."""
        found, heads = [self], block.heads
        for chunks, groups in _WIDER:
            chunk_rows = max(self.chunk_rows, -(-rows // chunks))
            in_slabs = _SLAB_HEADS * -(-heads // (groups * _SLAB_HEADS))
            group_heads = max(self.group_heads, min(heads, in_slabs))
            products = chunk_rows * 2 * block.mlp_width, rows * 3 * group_heads * block.head_dim
            if max(products) < _MOST_VALUES:
                found.append(Chunking(chunk_rows, group_heads))
        return list(dict.fromkeys(found))[1:]


def chunks_by_role(roles: Tensor, chunk_rows: int, device: torch.device) -> list[Chunk]:
    """Cuts a token sequence into chunks, so that most chunks have a single modality and timestep.

    Such a chunk needs no gather, and its residual is fused, which rounds differently. So `chunk_rows` has no
    say in which rows those are, and int8 results do not depend on it.
    """
    if len(roles) <= min(chunk_rows, SHORT_CHUNK):  # too few to be worth a second read of the weights
        return [Chunk(slice(0, len(roles)), shared_role(roles, device))]
    edges = {0, len(roles)}
    changes = (roles.diff().nonzero().flatten() + 1).tolist()
    for start, stop in pairwise([0, *changes, len(roles)]):
        if (stop - start) * _MOST_RUNS >= len(roles):
            edges |= {start, stop}
    runs = [slice(start, stop) for start, stop in pairwise(sorted(edges))]
    return _cut([Chunk(rows, shared_role(roles[rows], device)) for rows in runs], chunk_rows)


def rechunked(chunks: Sequence[Chunk], chunk_rows: int) -> list[Chunk]:
    """Splits a block's chunks of tokens again for another chunk size, as `chunks_by_role` would have."""
    runs = []
    for role, neighbours in groupby(chunks, lambda chunk: chunk.role if isinstance(chunk.role, int) else None):
        run = list(neighbours)
        rows = slice(run[0].rows.start, run[-1].rows.stop)
        if role is None:
            runs.append(Chunk(rows, torch.cat([torch.as_tensor(chunk.role) for chunk in run])))
        else:
            runs.append(Chunk(rows, role))
    return _cut(runs, chunk_rows)


def run_chunked(
    block: Callable[..., Stream],
    chunking: Chunking,
    stream: Stream,
    chunks: Sequence[Chunk],
    runtime: Runtime,
    *rest: Any,
) -> Stream:
    """Runs a DiT block after cutting its residual stream, which may come in any chunks, to `chunking`."""
    chunks = rechunked(chunks, chunking.chunk_rows)
    lengths = [chunk.rows.stop - chunk.rows.start for chunk in chunks]
    if lengths != [len(part) for part in stream]:
        stream[:] = [torch.cat(stream)]
        stream[:] = [part.clone() for part in stream[0].split(lengths)]  # views would keep all rows alive
    return block(stream, chunks, replace(runtime, group_heads=chunking.group_heads), *rest)


def shared_role(roles: Tensor, device: torch.device) -> int | Tensor:
    """Returns the modulation index of a chunk of tokens: one number if all share it, else a tensor."""
    if len(roles) and bool((roles == roles[0]).all()):
        return int(roles[0])
    return roles.to(device)


def _cut(runs: Sequence[Chunk], chunk_rows: int) -> list[Chunk]:
    chunks = []
    for rows, role in runs:
        for part in even_chunks(rows.start, rows.stop, chunk_rows):
            own = slice(part.start - rows.start, part.stop - rows.start)
            chunks.append(Chunk(part, role if isinstance(role, int) else role[own]))
    return chunks
