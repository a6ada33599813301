"""Bytes that an int8 block and the int8 decoder move, and the block's peak, on the simulated card.

Every kernel counts what it reads and writes once. No cache is assumed, so these are upper bounds.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from comfyui_h3.h3.diffusion.geometry import GROUP_FRAMES, ClipShape
from comfyui_h3.h3.diffusion.schedule import ATTENTIONS, EXACT
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.models.vae.video import WINDOW_LATENTS

from . import production
from .contenders import AT_EACH_STEP, AT_LOAD, BESIDE, Contenders, Request, int8_video_vae
from .kernel_contracts import ATTENTION, OTHER, PRODUCTS
from .simulated_cuda import CUDA, Tally, simulated_card

_ROWS = production.CLIP.rows + production.TEXT_ROWS


class BlockCost(NamedTuple):
    outside_gb: float  # of matrix products and attention
    all_gb: float
    kib_per_row: float


class Count(NamedTuple):
    measure: str
    ours: float
    stock: float | None = None
    limit: float | None = None

    @property
    def is_met(self) -> bool:
        return self.limit is None or self.ours <= self.limit


def _moved(tally: Tally) -> int:
    return sum(tally.moved[kind] for kind in (PRODUCTS, ATTENTION, OTHER))


def block_cost(
    attention: str = EXACT, *, stock: bool = False, int8: bool = True, **options: object
) -> BlockCost:
    """What a second block adds to a forward of one."""
    tallies = []
    with simulated_card() as card:
        for depth in 1, 2:
            config = replace(production.PRUNED_DIT, depth=depth)
            contenders = Contenders(config, CUDA, torch.bfloat16, int8)
            forward = contenders.stock(attention) if stock else contenders.ours(attention, **options)
            request = Request.random(config, production.CLIP, production.TEXT_ROWS, CUDA)
            if stock or depth == 1:  # for the trials, and stock's statistics of a step before
                forward(request)
            tallies.append(card.count())
            forward(request)
            card.count()
    one, two = tallies
    outside, moved = two.moved[OTHER] - one.moved[OTHER], _moved(two) - _moved(one)
    return BlockCost(outside / 1e9, moved / 1e9, two.peak_bytes / 1024 / _ROWS)


def decode_terabytes(shape: ClipShape = production.CLIP) -> float:
    """One window of a decoder of one layer and of two, scaled to all layers and windows."""
    moved, config = [], production.VIDEO_VAE
    with simulated_card() as card:
        latent = torch.empty(*shape.video_latent[:2], WINDOW_LATENTS, *shape.video_latent[3:], device=CUDA)
        for depth in 1, 1, 2:  # the first runs the trials
            vae = int8_video_vae(replace(config, decoder=replace(config.decoder, depth=depth)), CUDA)
            tally = card.count()
            vae.decode_window(latent)
            moved.append(_moved(tally))
    _, one, two = moved
    return (shape.frames // GROUP_FRAMES) * (one + (config.decoder.depth - 1) * (two - one)) / 1e12


def traffic_counts() -> list[Count]:
    costs = {attention: (block_cost(attention), block_cost(attention, stock=True)) for attention in ATTENTIONS}
    counts = [
        Count(f"GB outside products and attention, {attention}", ours.outside_gb, stock.outside_gb, 12)
        for attention, (ours, stock) in costs.items()
    ]
    whole = Runtime(chunk_rows=_ROWS, group_heads=production.DIT.block.heads)
    for attention, (ours, stock) in costs.items():
        roomy = block_cost(attention, runtime=whole)
        counts.append(Count(f"GB in all, {attention}", ours.all_gb, stock.all_gb, stock.all_gb))
        counts.append(
            Count("The same where the card has room", roomy.all_gb, stock.all_gb, 0.95 * stock.all_gb)
        )
    plain = costs[EXACT][0].all_gb  # which moves the least, so that a LoRA's fraction is the largest
    for lora, limit in (AT_LOAD, 1.15), (AT_EACH_STEP, 1.15), (BESIDE, 1.4):
        ratio = block_cost(lora=lora).all_gb / plain
        counts.append(Count(f"A block with a rank-64 LoRA {lora}, over one without", ratio, None, limit))
    return [*counts, Count("int8 decoder, TB for a clip", decode_terabytes(), None, 2.5)]


def peak_counts() -> list[Count]:
    """Each is the worst of no LoRA and either way to apply one."""
    counts = []
    for attention in ATTENTIONS:
        stock = block_cost(attention, stock=True).kib_per_row
        for low_memory, limit in (False, 48), (True, 36):
            costs = [
                block_cost(attention, lora=lora, low_memory=low_memory) for lora in (None, AT_EACH_STEP, BESIDE)
            ]
            name = f"Peak KiB per row, {attention}{', low-memory' if low_memory else ''}"
            counts.append(Count(name, max(cost.kib_per_row for cost in costs), stock, limit))
    return counts


def table(counts: list[Count]) -> list[str]:
    lines = ["| Measure | H3 Pack | Stock's calls | Target | Result |", "| --- " * 5 + "|"]
    for count in counts:
        stock = "" if count.stock is None else f"{count.stock:.3g}"
        target = (
            ("", "")
            if count.limit is None
            else (f"≤ {count.limit:.3g}", "met" if count.is_met else "**missed**")
        )
        lines.append(f"| {' | '.join([count.measure, f'{count.ours:.3g}', stock, *target])} |")
    return lines
