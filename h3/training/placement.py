"""Where the DiT's weights go, so as to leave room for training: on the device, in shards, or in the file."""

import sys
from collections.abc import Sequence
from operator import itemgetter
from typing import get_args

import torch

from ..diffusion.geometry import ClipShape
from ..distributed.sharding import block_matrices, shard_blocks, why_unshardable
from ..models.dit import DiT
from ..models.working_memory import audio_bytes, replay_bytes, video_decode_bytes, video_encode_bytes
from ..pipeline.context import Context
from ..weights.parts import DiTPart, Half
from ..weights.residency import streamed_blocks, streamed_layers, weight_budget
from .networks import Networks
from .rows import Row, Size, blaming


def load_dit(context: Context, networks: Networks, rows: Sequence[Row], size: Size, in_step: bool) -> DiT:
    """Loads as much of the DiT as fits beside the work on the largest row. The rest streams from the file.

    Ranks that run `in_step` shard what one could not hold.
    """
    part, budget = networks.dit, context.weight_budget
    if budget is None:
        budget = _free_for_weights(context, networks, rows, size)
    budget = min(context.ranks.gather(budget))
    streamed = streamed_layers(part, context.dtype, budget)
    sharded = _to_shard(context, part, budget, in_step) if streamed_blocks(streamed) else range(0)
    if sharded:
        streamed = streamed_layers(part, context.dtype, sys.maxsize)
        streamed.update(name for block in range(part.config.depth) for name in block_matrices(block))
        context.note(f"{len(sharded)} blocks of the model are sharded over {context.ranks.count} devices.")
    if count := streamed_blocks(streamed) - len(sharded):
        context.note(
            f"Training leaves {max(budget, 0) / 1e9:.1f} GB for the model, so {count} of its "
            f"{part.config.depth} blocks are read from the file at each pass. Only the speed changes."
        )
    dit = part.load(context.device, context.dtype, context.watch("Loading the model"), streamed)
    if sharded:
        shard_blocks(dit, part, sharded, context.ranks)
    return dit


def _free_for_weights(context: Context, networks: Networks, rows: Sequence[Row], size: Size) -> int:
    part = networks.dit
    length, shape = max((_extent(networks, row, size) for row in rows), key=itemgetter(0))
    room = max(replay_bytes(part.config, length, context.dtype.itemsize), _vae_bytes(context, networks, shape))
    return context.per_rank(weight_budget(part, length, context.device, context.dtype)) - room


def _extent(networks: Networks, row: Row, size: Size) -> tuple[int, ClipShape]:
    """The length of its packed sequence, and the shape of its clip."""
    with blaming(row.location):
        shot = row.shot(size)
        text = networks.text_encoder.processor.process(row.prompt, shot.shown())
    return len(text.tags) + shot.shape.rows + sum(item.rows for item in shot.media), shot.shape


def _vae_bytes(context: Context, networks: Networks, shape: ClipShape) -> int:
    """The weights of both encoders or both decoders, and the most that one needs for such a clip."""
    (video, audio), canvas = networks.vaes, shape.canvas
    weights = max(sum(vae.size(context.device, half) for vae in (video, audio)) for half in get_args(Half))
    return weights + max(
        video_encode_bytes(video.config.encoder, shape.frames),
        video_decode_bytes(video.config.decoder, canvas.height, canvas.width, torch.float32.itemsize),
        audio_bytes(audio.config, shape.audio_latent[-1]),
    )


def _to_shard(context: Context, part: DiTPart, budget: int, in_step: bool) -> range:
    ranks = context.ranks
    if ranks.count == 1:
        return range(0)
    uneven = None if in_step else "the groups, their clips or the updates do not divide evenly among them"
    if reason := next(filter(None, ranks.gather(why_unshardable(part, ranks, context.device))), uneven):
        context.note(f"The model's weights are not sharded over the devices, because {reason}.")
        return range(0)
    size = part.config.block.matrix_weights * context.dtype.itemsize
    # FSDP2 has a block as gathered and as unpacked, and the next one on its way.
    spare = 3 * size if context.weight_budget is None else 0
    return range(min(part.config.depth, min(ranks.gather(budget - spare)) * ranks.count // size))
