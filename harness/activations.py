"""The DiT's working memory for each row, beside diffusers' and stock ComfyUI's.

One bfloat16 forward of two production-width blocks at 1344×768, on the meta device.
"""

import math
from dataclasses import replace
from unittest.mock import patch

import torch

from comfyui_h3.h3.diffusion.geometry import ClipShape
from comfyui_h3.h3.diffusion.latents import NO_MASKS, Masks
from comfyui_h3.h3.diffusion.packing import audio_rows, video_rows
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.dit.network import DiT, Text
from comfyui_h3.h3.models.runtime import Runtime

from . import production
from .meter import Cost, measure
from .peers import COMFYUI, DIFFUSERS, LOW_MEMORY, OURS, has_comfyui, has_diffusers, load_comfyui

DEPTH = 2
# The peers differ in trifles: the rows that the heads run on, and how many timesteps are projected.
_FLOP_TOLERANCE = 1e-3
_SIGMAS = Sigmas(0.9, 0.7)


def ours(shape: ClipShape = production.CLIP, runtime: Runtime | None = None, masks: Masks = NO_MASKS) -> Cost:
    runtime = runtime or Runtime()
    with torch.device("meta"):
        dit = DiT(replace(production.DIT, depth=DEPTH), dtype=torch.bfloat16)
    latents, text = production.meta_inputs(shape)
    return measure(
        lambda: dit(
            latents, _SIGMAS, Text(dit.refine_text(text.states, runtime), text.tags), [], runtime, masks
        )
    )


def diffusers(shape: ClipShape = production.CLIP) -> Cost:
    from diffusers import MiniMaxH3Transformer3DModel

    with torch.device("meta"):
        dit = MiniMaxH3Transformer3DModel(num_layers=DEPTH)
    for name, layer in dit.named_children():
        layer.to(torch.float32 if name in dit._keep_in_fp32_modules else torch.bfloat16)
    latents, text = production.meta_inputs(shape)
    video, audio = video_rows(latents.video), audio_rows(latents.audio)
    rows = torch.empty(_rows(shape), dtype=torch.long, device="meta")
    indices = rows.split([len(video), len(audio), len(text.tags)])
    times, positions = torch.empty(2, device="meta"), torch.empty(len(rows), 3, device="meta")
    return measure(
        lambda: dit(video[None], audio[None], text.states[None], times, rows, rows, positions, *indices)
    )


def comfyui(shape: ClipShape = production.CLIP) -> Cost:
    load_comfyui()
    import comfy.ldm.minimax.model as stock
    import comfy.ops
    import comfy.quant_ops
    from comfy.ldm.modules.attention import attention_pytorch

    with torch.device("meta"):
        dit = stock.MiniMaxH3Model(
            num_layers=DEPTH, dtype=torch.bfloat16, operations=comfy.ops.disable_weight_init
        )
    latents, text = production.meta_inputs(shape)
    timestep = torch.tensor([1000 * _SIGMAS.video])
    with (
        # What it runs on a GPU: fused attention, and a norm and rotation that allocate nothing.
        patch.object(stock, "optimized_attention", attention_pytorch),
        patch.object(comfy.quant_ops.ck, "rms_rope_split_half_", lambda *_, **__: None),
    ):
        return measure(lambda: dit(list(latents), timestep, text.states[None]))


def kib_per_row(cost: Cost, shape: ClipShape = production.CLIP) -> float:
    return cost.peak_bytes / 1024 / _rows(shape)


def check_equal_work(name: str, theirs: Cost, our_cost: Cost) -> None:
    if not math.isclose(theirs.flops, our_cost.flops, rel_tol=_FLOP_TOLERANCE):
        raise AssertionError(f"{name} did {theirs.flops:,} FLOPs and H3 Pack {our_cost.flops:,}")


def figures() -> dict[str, float]:
    """KiB per row, for each implementation at hand."""
    costs = {OURS: ours(), LOW_MEMORY: ours(runtime=Runtime(low_memory=True))}
    costs |= {COMFYUI: comfyui()} if has_comfyui() else {}
    costs |= {DIFFUSERS: diffusers()} if has_diffusers() else {}
    for name, cost in costs.items():
        check_equal_work(name, cost, costs[OURS])
    return {name: kib_per_row(cost) for name, cost in costs.items()}


def _rows(shape: ClipShape) -> int:
    return shape.rows + production.TEXT_ROWS
