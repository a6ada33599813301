"""Sequence parallelism (Ulysses): one forward of the DiT across several GPUs.

Each keeps a run of rows, and attends for some of the heads.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from einops import rearrange
from torch import Tensor

from ..base.reporting import H3Error
from ..base.splitting import split_evenly
from ..diffusion.latents import NO_MASKS, Condition, Latents, Masks
from ..diffusion.packing import Packed, Span, audio_from_rows, pack, video_from_rows
from ..diffusion.schedule import Sigmas
from ..models.dit.network import DiT, Text
from ..models.runtime import Attend, GatedAttention, Runtime
from .ranks import Ranks


def parallel_forward(
    dit: DiT,
    ranks: Ranks,
    latents: Latents,
    sigmas: Sigmas,
    text: Text,
    conditions: Sequence[Condition],
    runtime: Runtime,
    masks: Masks = NO_MASKS,
) -> Latents:
    """Runs `DiT.forward` across ranks, without gradients. All pass the same inputs and get the whole result."""
    packed = pack(text.tags, conditions, latents, masks)
    if len(packed.roles) < ranks.count:
        raise H3Error(f"{ranks.count} devices cannot share a clip of {len(packed.roles)} rows. Use fewer.")
    splits = split_evenly(range(len(packed.roles)), ranks.count)
    own, lengths = splits[ranks.rank], [len(split) for split in splits]
    if (gated := runtime.gated) is not None:
        gated = GatedAttention(
            partial(_attend_gated, ranks, lengths, gated), gated.tile_of_row[own.start : own.stop]
        )
    runtime = replace(
        runtime,
        attend=partial(_attend, ranks, lengths, runtime.attend),
        gated=gated,
        # A multiple of the ranks. Half the usual size, since a group also exists as sent and as received.
        group_heads=ranks.count * max(1, runtime.group_heads // 2 // ranks.count),
        head_multiple=ranks.count,
    )
    parts = dit.velocity_rows(text.states[own.start : own.stop], _cut(packed, own), sigmas, runtime)
    video, audio = (
        _gathered(ranks, part, [len(_cut_span(spans[-1], split).values) for split in splits])
        for part, spans in zip(parts, (packed.video, packed.audio), strict=True)
    )
    return Latents(video_from_rows(video, latents.video.shape), audio_from_rows(audio))


def _attend(
    ranks: Ranks, lengths: Sequence[int], attend: Attend, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Attends across ranks: trades this rank's rows of all heads for all rows of its heads, and back again."""
    own = [lengths[ranks.rank]] * ranks.count
    by_rank = [rearrange(part, "1 (n h) row d -> n row h d", n=ranks.count) for part in (query, key, value)]
    whole = ranks.exchange(torch.stack(by_rank, dim=2).flatten(0, 1), own, lengths)
    attended = attend(*rearrange(whole, "row part h d -> part 1 h row d"))[0]
    del whole
    return rearrange(ranks.exchange(attended, lengths, own), "(n row) h d -> 1 row (n h) d", n=ranks.count)


def _attend_gated(
    ranks: Ranks, lengths: Sequence[int], gated: GatedAttention, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs FastH3's gated attention across ranks. The coarse result is small, so each rank gets all of it."""
    own_coarse = []

    def attend(*parts: Tensor) -> Tensor:
        fine, coarse = gated.attend(*parts)
        own_coarse.append(coarse)
        return fine

    attended, (coarse,) = _attend(ranks, lengths, attend, query, key, value), own_coarse
    everyone = _gathered(ranks, coarse.flatten(1), [len(coarse)] * ranks.count)
    return attended, rearrange(everyone, "(n tile) (h d) -> tile (n h) d", n=ranks.count, d=coarse.shape[-1])


def _gathered(ranks: Ranks, rows: Tensor, lengths: Sequence[int]) -> Tensor:
    return ranks.exchange(rows.repeat(ranks.count, 1), [len(rows)] * ranks.count, lengths)


def _cut(packed: Packed, split: range) -> Packed:
    """Cuts one GPU's share of tokens out of the sequence. A span that lies outside it stays, empty."""
    rows = slice(split.start, split.stop)
    video, audio = ([_cut_span(span, split) for span in spans] for spans in (packed.video, packed.audio))
    return Packed(packed.positions[rows], packed.roles[rows], video, audio, packed.clocks)


def _cut_span(span: Span, split: range) -> Span:
    first, stop = (max(0, edge - span.start) for edge in (split.start, split.stop))
    return Span(max(0, span.start - split.start), span.values[first:stop])
