"""The GPU report's sections on the video VAE, the upscaler and widening: errors and times."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from comfyui_h3.h3.diffusion.geometry import CELL, GROUP_FRAMES, STILL_FRAMES
from comfyui_h3.h3.models.attention.approximate import int8_attention, int8_obstacle
from comfyui_h3.h3.models.kitchen import noise
from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.h3.models.quant.encodings import GROUPED, W3A8, W4A8
from comfyui_h3.h3.models.quant.quantised import WeightFormat
from comfyui_h3.h3.models.runtime import Attend, torch_attention
from comfyui_h3.h3.models.upscaler import Upscaler
from comfyui_h3.h3.models.upscaler_slabs import upscale_in_slabs
from comfyui_h3.h3.models.vae.video import TILE_CELLS, VIDEO_STATISTICS, WINDOW_LATENTS, tile_starts
from comfyui_h3.h3.models.vae.video_encoder import encoding_dtype, fuses_padding

from .contenders import int8_video_vae, random_tensors
from .gpu_timing import Bench, heading, row
from .peers import BASELINE, OURS
from .stock_encoder import stock_encoder
from .vae_traffic import for_all_groups, random_encoder

# Of the result's length. float16 rounds each value by up to 0.0005, and int8 by about 0.01.
ENCODER_TOLERANCE, DECODER_TOLERANCE = 0.01, 0.02
UPSCALER_TOLERANCE = 0.03  # as a block's, in bfloat16
_COMPARED_DEPTH = 2  # of the decoder, all of whose float32 weights would not fit a small card


def encoder_table(bench: Bench) -> Iterator[str]:
    """Encodes one tile, and scales its seconds to the clip's tiles and groups of frames."""
    shape, device = bench.sizes.clips[0], bench.device
    yield heading(
        "Implementation",
        f"Error against float32 (at most {ENCODER_TOLERANCE})",
        f"Seconds for {shape.frames} frames",
        "Peak GiB",
    )
    sides = shape.canvas.height, shape.canvas.width
    tiles = len(tile_starts(sides[0] // CELL)) * len(tile_starts(sides[1] // CELL))
    tile = [min(side, TILE_CELLS * CELL) for side in sides]
    frames = (128 + 50 * noise(GROUP_FRAMES + STILL_FRAMES, *tile, 3)).clamp(0, 255).to(torch.uint8)
    vae = cache(partial(random_encoder, bench.sizes.vae, device))

    def ours(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        return lambda frames: vae().posterior(frames, device, dtype)[0]

    exact = cache(partial(ours(torch.float32), frames))

    def measure(name: str, build: Callable[[], Callable[[Tensor], Tensor]]) -> tuple[object, ...]:
        encode = build()
        error = _error(bench, f"the encoder, {name},", encode(frames), exact(), ENCODER_TOLERANCE)
        cost = cache(lambda count: bench.cost(partial(encode, frames[:count])))
        seconds = tiles * for_all_groups(lambda count: cost(count)[0], shape.frames)
        return error, seconds, cost(len(frames))[1]

    cases = {f"{OURS}, float32": partial(ours, torch.float32)}
    if encoding_dtype(device, shape.frames) == torch.float16:
        cases[f"{OURS}, float16"] = partial(ours, torch.float16)
    if fuses_padding(device):
        cases[BASELINE] = lambda: stock_encoder(vae(), device)
    for name, build in cases.items():
        yield _row(name, bench.attempt(partial(measure, name, build)))


def decoder_table(bench: Bench) -> Iterator[str]:
    """Decodes one window, and scales its seconds to the clip's. Stock's calls are ours in int8 attention."""
    shape, config, device = bench.sizes.clips[0], bench.sizes.vae, bench.device
    yield heading(
        "Attention",
        f"Error against float32 (at most {DECODER_TOLERANCE})",
        f"Seconds for {shape.frames} frames",
        "Peak GiB",
    )
    latent = noise(*shape.video_latent[:2], WINDOW_LATENTS, *shape.video_latent[3:]).to(device)
    tile = latent[..., :TILE_CELLS, :TILE_CELLS]
    shallow = replace(config, decoder=replace(config.decoder, depth=min(config.decoder.depth, _COMPARED_DEPTH)))
    exact = cache(lambda: int8_video_vae(shallow, device, exact=True).decode_window(tile))
    whole = cache(partial(int8_video_vae, config, device))

    def measure(name: str, attend: Attend) -> tuple[object, ...]:
        found = int8_video_vae(shallow, device).decode_window(tile, attend)
        error = _error(bench, f"the decoder in {name} attention", found, exact(), DECODER_TOLERANCE)
        seconds, peak = bench.cost(partial(whole().decode_window, latent, attend))
        return error, seconds * (shape.frames // GROUP_FRAMES), peak

    cases: dict[str, Attend] = {"exact": torch_attention}
    if not int8_obstacle(device, torch.float16, config.decoder.head_dim):
        cases["int8"] = int8_attention
    for name, attend in cases.items():
        yield _row(name, bench.attempt(partial(measure, name, attend)))


def upscaler_table(bench: Bench) -> Iterator[str]:
    """Enlarges a clip from half its sides in slabs. The error is two latents', against the plain forward."""
    shape = bench.sizes.clips[0]
    yield heading(
        "Precision",
        f"Error against float32 (at most {UPSCALER_TOLERANCE})",
        f"Seconds for {shape.frames} frames",
        "Peak GiB",
    )

    def measure() -> tuple[object, ...]:
        with without_weights():
            network = Upscaler(bench.sizes.upscaler)
        network.load_state_dict(random_tensors(network.state_dict(), bench.device), assign=True)
        *leading, height, width = shape.video_latent
        latent, size = noise(*leading, height // 2, width // 2), (height, width)
        exact = network(latent[:, :, :2].to(bench.device), size)
        network.load_state_dict({n: t.to(bench.dtype) for n, t in network.state_dict().items()}, assign=True)
        found = upscale_in_slabs(network, latent[:, :, :2], size)
        error = _error(
            bench, "the upscaler", *map(VIDEO_STATISTICS.normalise, (found, exact)), UPSCALER_TOLERANCE
        )
        return error, *bench.cost(partial(upscale_in_slabs, network, latent, size))

    yield _row(str(bench.dtype).removeprefix("torch."), bench.attempt(measure))


def widening_table(bench: Bench) -> Iterator[str]:
    """Widens a matrix of the size of a block's smallest. The kernel must give PyTorch's very codes."""
    block = bench.sizes.config.block
    yield heading("Format", "Error against PyTorch (none allowed)", "Milliseconds", "The same in PyTorch")

    def measure(name: str) -> tuple[object, ...]:
        size, has_codebook = (block.width, block.attention_width), name in (W3A8, W4A8)
        weight = kernels.narrow_trial_weight(WeightFormat(name, 256), size, torch.uint8, has_codebook).to(
            bench.device
        )
        plain = 1e3 * bench.seconds(weight.integers)
        if not kernels.has_kernel(weight):
            return "no kernel", "", plain
        error = _error(bench, f"widened {name}", kernels.widened(weight).weight, weight.integers(), 0)
        return error, 1e3 * bench.seconds(partial(kernels.widened, weight)), plain

    for name in GROUPED:
        yield _row(name, bench.attempt(partial(measure, name)))


def _error(bench: Bench, name: str, found: Tensor, exact: Tensor, tolerance: float) -> float | str:
    found, exact = found.cpu().float(), exact.cpu().float()
    if not (found.any() or exact.any()):  # the simulated card gives back zeros
        return "no numbers"
    error = ((found - exact).norm() / exact.norm()).item()
    if not error <= tolerance:
        bench.failures.append(f"{name} is off by {error:.3g}")
    return error


def _row(name: str, found: object) -> str:
    """Lays out a case's three figures, or why it has none."""
    return row(name, *(found if isinstance(found, tuple) else (found, "", "")))
