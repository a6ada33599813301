"""The baseline: a block that makes the kernel calls of ComfyUI 0.45's, in its order, on our int8 weights.

Stock runs every layer on all rows and heads at once, norms and modulates in three passes, and fuses the
rotation and SwiGLU. It merges LoRAs beforehand, so they cost this nothing. Its sparse attention projects
4,096 rows at a time straight into the kernel's buffers, with the last step's statistics.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from comfyui_h3.h3.diffusion.schedule import INT8, SPARSE
from comfyui_h3.h3.models.attention.approximate import Protected, int8_attention, sparse_options
from comfyui_h3.h3.models.dit.block import Block, Chunk, Stream
from comfyui_h3.h3.models.functional import Rotation
from comfyui_h3.h3.models.quant.kernels import int8_linear
from comfyui_h3.h3.models.runtime import Runtime, torch_attention

_PRODUCER_ROWS = 4096


def role_runs(roles: Tensor) -> list[tuple[slice, int]]:
    runs, start = [], 0
    for role, rows in groupby(roles.tolist()):
        runs.append((slice(start, start := start + len(list(rows))), role))
    return runs


class StockBlock(nn.Module):
    """Takes a block's place in a forward, and keeps all rows in one tensor."""

    def __init__(
        self, block: Block, attention: str, runs: Sequence[tuple[slice, int]], protected: Protected
    ) -> None:
        super().__init__()
        self.block, self.attention, self.runs, self.protected = block, attention, runs, protected
        self.statistics = {}

    def forward(
        self, stream: Stream, chunks: Sequence[Chunk], runtime: Runtime, time: Tensor, rotation: Rotation
    ) -> Stream:
        if len(stream) > 1:  # in the first block alone
            stream[:] = [torch.cat(stream)]
        (x,), block = stream, self.block
        shift1, scale1, gate1, shift2, scale2, gate2 = block.adaln_proj(time, x, runtime)
        attended = self._attend(self._modulated(block.norm1(x), scale1, shift1), rotation)
        self._add(x, _product(block.attn.out_proj, attended), gate1)
        del attended
        hidden = _product(block.mlp.fc1, self._modulated(block.norm2(x), scale2, shift2))
        self._add(x, _product(block.mlp.fc2, hidden, input_act="swiglu"), gate2)
        return stream

    def _modulated(self, normed: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        for rows, role in self.runs:
            normed[rows].mul_(1 + scale[role]).add_(shift[role])
        return normed

    def _add(self, x: Tensor, update: Tensor, gate: Tensor) -> None:
        for rows, role in self.runs:
            x[rows].addcmul_(update[rows], gate[role])

    def _attend(self, normed: Tensor, rotation: Rotation) -> Tensor:
        import comfy_kitchen

        attn, turns = self.block.attn, rotation.matrices[None]
        gains = attn.q_norm.weight, attn.k_norm.weight
        if self.attention == SPARSE:

            def projected() -> Iterator[Tensor]:
                return (_product(attn.qkv_proj, part) for part in normed.split(_PRODUCER_ROWS))

            options = sparse_options(self.protected) | {"rope_eps": attn.q_norm.eps}
            attended, kmean, vscale = comfy_kitchen.sol_attn_chunked(
                projected, len(normed), attn.heads, turns, gains, **options, **self.statistics
            )
            self.statistics = {"kmean": kmean, "vscale": vscale}
            return attended[0].flatten(1)
        parts = _product(attn.qkv_proj, normed).view(1, len(normed), 3, attn.heads, -1).unbind(2)
        turned = 2 * turns.shape[3]
        comfy_kitchen.rms_rope_split_half_(*parts[:2], turns, *gains, epsilon=attn.q_norm.eps, rot_dim=turned)
        attend = int8_attention if self.attention == INT8 else torch_attention  # with stock's order of backends
        return attend(*(part.transpose(1, 2) for part in parts))[0].flatten(1)


def _product(layer: nn.Module, x: Tensor, **fusions: str) -> Tensor:
    return int8_linear(x, layer.prepare(x).weight, None, **fusions)
