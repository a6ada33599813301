"""The DiT's frozen blocks in shards, with FSDP2: each rank keeps a part, and gathers a block to run it."""

from collections.abc import Sequence

import torch
from torch import nn

from ..models.dit.block import MATRICES, Stream
from ..models.dit.network import DiT
from ..weights.parts import DiTPart
from .ranks import Ranks


def block_matrices(block: int) -> list[str]:
    """Names the linear layers of a transformer block that are sharded across GPUs.

    Its norms and AdaLN are small, or used outside its forward.
    """
    return [f"blocks.{block}.{name}" for name in MATRICES]


def why_unshardable(part: DiTPart, ranks: Ranks, device: torch.device) -> str | None:
    names = (name for block in range(part.config.depth) for name in block_matrices(block))
    if any(part.weights.format(f"{name}.weight") for name in names):
        return "they are quantised"
    return None if ranks.wire == device else "this system has no NCCL"


def shard_blocks(dit: DiT, part: DiTPart, blocks: Sequence[int], ranks: Ranks) -> None:
    """Reads these blocks' matrices from the file and shards them, with only one block whole at a time.

    From here on, all ranks must make the same forwards and backwards in the same order.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = DeviceMesh.from_group(ranks.data, ranks.wire.type)
    for index in blocks:
        block = dit.blocks[index]
        whole = set(block.parameters())
        for name in block_matrices(index):
            weight = part.weights.plain(f"{name}.weight").to(ranks.wire, dit.dtype)
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            layer.weight = nn.Parameter(weight, requires_grad=False)
            dit.set_submodule(name, layer)
        ranks.barrier()
        fully_shard(
            block,
            mesh=mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False),
            ignored_params=whole,
        )
        _barrier_before_gathering(block, ranks)


def _barrier_before_gathering(block: nn.Module, ranks: Ranks) -> None:
    """Puts barriers before FSDP2's hooks on a block, which would otherwise wait for a rank that has failed."""

    def before_backward(block: nn.Module, inputs: object, stream: Stream) -> None:
        if stream[0].requires_grad:
            torch.autograd.graph.register_multi_grad_hook(stream, lambda _: ranks.barrier(), mode="any")

    block.register_forward_pre_hook(lambda *_: ranks.barrier(), prepend=True)
    block.register_forward_hook(before_backward, prepend=True)
