"""The doctor's timing of one transformer block. Its weights are random, so it needs no file."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...base.memory import empty_caches
from ...diffusion.geometry import STILL_FRAMES, Canvas, ClipShape
from ...diffusion.latents import Latents
from ...diffusion.packing import Tag
from ...diffusion.schedule import Sigmas
from ...models.attention.approximate import int8_attention
from ...models.dit.block import MATRICES, BlockConfig
from ...models.dit.network import DiT, DiTConfig, Text
from ...models.flops import dit_flops
from ...models.kitchen import noise
from ...models.linears import QuantisedLinear, without_weights
from ...models.quant.quantised import Quantised
from ...models.runtime import Attend, Runtime, torch_attention
from .hardware import H3, TEXT_ROWS, USUAL_CLIP, USUAL_ROWS
from .kernels import ROTATED_INT8
from .report import Finding

_RUNS = 3  # the first also warms up, and the quickest counts
_DISTINCT_ROWS = 64  # drawing every value would take longer than the timing
# For a device on which H3's own block would take minutes, or has no room.
_SMALL_BLOCK = BlockConfig(width=1024, heads=8, head_dim=128, mlp_width=2816)
_SMALL_CLIP, _SMALL_TEXT_ROWS = ClipShape(Canvas(320, 256), STILL_FRAMES), 16


class BlockTime(NamedTuple):
    """The seconds of one block, and those of a step of H3 on the usual clip, calculated from them."""

    is_full_size: bool
    seconds: float  # with exact attention
    int8_seconds: float | None  # with int8 attention
    step_seconds: float


def time_block(device: torch.device, dtype: torch.dtype, is_full_size: bool, has_int8: bool) -> BlockTime:
    """Times H3's block in int8 on the usual clip, or else a small plain block on a few rows."""
    block, shape, text_rows = _SMALL_BLOCK, _SMALL_CLIP, _SMALL_TEXT_ROWS
    if is_full_size:
        block, shape, text_rows = H3.block, USUAL_CLIP, TEXT_ROWS
    config = replace(H3, block=block, depth=1, refiner_depth=0)
    dit = _random_dit(config, device, dtype, is_full_size)
    latents = Latents(noise(*shape.video_latent), noise(*shape.audio_latent))
    text = Text(_values((text_rows, block.width), device, dtype), torch.full((text_rows,), Tag.TEXT))

    seconds = _quickest(dit, latents, text, torch_attention)
    int8_seconds = _quickest(dit, latents, text, int8_attention) if has_int8 and is_full_size else None
    del dit, text
    empty_caches(device)
    share_of_a_step = sum(dit_flops(config, shape.rows + text_rows)) / sum(dit_flops(H3, USUAL_ROWS))
    return BlockTime(is_full_size, seconds, int8_seconds, seconds / share_of_a_step)


def check_time(timed: BlockTime) -> Iterator[Finding]:
    canvas, frames, step = USUAL_CLIP.canvas, USUAL_CLIP.frames, timed.step_seconds
    if timed.is_full_size:
        text = (
            f"One block of H3 took {1000 * timed.seconds:.0f} ms with exact attention, at {canvas} and "
            f"{frames} frames. That is about {step:.0f} s a step, if the weights arrive in time."
        )
    else:
        text = (
            f"A small block took {1000 * timed.seconds:.0f} ms. By its arithmetic, a step of H3 at {canvas} "
            f"and {frames} frames would take about {step / 60:.0f} minutes."
        )
    yield Finding("speed", "ok", text)
    if timed.int8_seconds is not None:
        seconds = timed.int8_seconds
        text = (
            f"With int8 attention it took {1000 * seconds:.0f} ms, or about {H3.depth * seconds:.0f} s a step."
        )
        yield Finding("speed", "ok", text)


def _quickest(dit: DiT, latents: Latents, text: Text, attend: Attend) -> float:
    """Runs a forward that goes through its one block several times, and returns the block's least seconds."""
    device, times = text.states.device, []

    def now() -> float:
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def blocks(each: Iterable[nn.Module]) -> Iterator[nn.Module]:
        for block in _RUNS * list(each):
            start = now()
            yield block
            times.append(now() - start)

    dit(latents, Sigmas(0.5, 0.5), text, [], Runtime(attend=attend, blocks=blocks))
    return min(times)


def _random_dit(config: DiTConfig, device: torch.device, dtype: torch.dtype, is_int8: bool) -> DiT:
    with without_weights():
        dit = DiT(config, dtype=dtype)
    del dit.condition_proj  # the text is given at the blocks' width
    tensors = {}
    for name, like in dit.state_dict().items():
        layer = name.removesuffix(".weight")
        if is_int8 and layer.endswith(MATRICES):
            dit.set_submodule(layer, _int8_layer(like.shape, device))
        elif like.ndim == 1:
            tensors[name] = torch.ones_like(like, device=device)
        else:
            tensors[name] = _values(like.shape, device, like.dtype, scale=like.shape[1] ** -0.5)
    dit.load_state_dict(tensors, strict=False, assign=True)
    return dit


def _int8_layer(shape: torch.Size, device: torch.device) -> nn.Module:
    spread = 20  # of the codes, which all stay within a byte
    scales = torch.full((shape[0], 1), shape[1] ** -0.5 / spread, device=device)
    return QuantisedLinear(Quantised(ROTATED_INT8, _values(shape, device, torch.int8, spread), scales), None)


def _values(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """Makes a matrix of noise on the device, by repeating a few rows."""
    rows, columns = shape
    distinct = (scale * noise(_DISTINCT_ROWS, columns)).to(device, dtype)
    return distinct.repeat(-(-rows // _DISTINCT_ROWS), 1)[:rows]
