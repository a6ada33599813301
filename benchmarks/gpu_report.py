"""Checks H3 Pack's bfloat16 and int8 results on this device, then times one DiT block beside the peers'.

It needs no weights, and leaves out what would take it past five minutes. Close ComfyUI first.
"""

import argparse
import gc
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata

import torch

from comfyui_h3.h3.checkpoints import tiny_model
from comfyui_h3.h3.devices import compute_dtype
from comfyui_h3.h3.geometry import Canvas, ClipShape
from comfyui_h3.h3.latents import Latents
from comfyui_h3.h3.models import kernels
from comfyui_h3.h3.models.dit import DiTConfig
from comfyui_h3.h3.models.quantised import INT8, Format

from . import production
from .contenders import Contenders, Request, block_flops
from .peers import COMFYUI, DIFFUSERS, LOW_MEMORY, OURS, has_comfyui, has_diffusers, load_comfyui

TOLERANCE = 0.03  # of the result's length; bfloat16 rounds each value by up to 0.004, and int8 by more
_LORA = "H3 Pack, LoRA"
_SECONDS = 240  # no case starts that should end later
_REPEATS, _ENOUGH_SECONDS = 3, 2
_MEMORY_SHARE = 0.92  # past its memory, a card under Windows would crawl rather than fail


@dataclass(frozen=True)
class Sizes:
    config: DiTConfig
    text_rows: int
    short: ClipShape  # for parity and for warming up
    clips: tuple[ClipShape, ...]
    matrix: int


FULL = Sizes(
    replace(production.DIT, depth=1),
    production.TEXT_ROWS,
    ClipShape(production.CANVAS, 5),
    (production.CLIP, production.LONG_CLIP),
    8192,
)
SMALL = Sizes(replace(tiny_model.DIT, depth=1), 8, production.SPECK, (ClipShape(Canvas(96, 64), 22),), 128)


def error(result: Latents, exact: Latents) -> float:
    """The worse stream's. NaN stays NaN."""
    shares = [
        (ours.float() - theirs).norm() / theirs.norm() for ours, theirs in zip(result, exact, strict=True)
    ]
    return torch.stack(shares).max().item()


def _cases(contenders: Contenders, peers: list[str]) -> dict[str, Callable[[], Callable]]:
    """The peers merge a LoRA into their weights, so it costs them nothing in a forward."""
    cases = {
        OURS: contenders.ours,
        COMFYUI: contenders.comfyui,
        DIFFUSERS: contenders.diffusers,
        _LORA: partial(contenders.ours, lora=True),
        LOW_MEMORY: partial(contenders.ours, low_memory=True),
    }
    absent = {COMFYUI, DIFFUSERS} - set(peers) | ({DIFFUSERS} if contenders.int8 else set())
    return {name: build for name, build in cases.items() if name not in absent}


def _weights(contenders: Contenders) -> str:
    return "int8" if contenders.int8 else str(contenders.dtype).removeprefix("torch.")


def parity(contenders: Contenders, sizes: Sizes, peers: list[str]) -> dict[str, float | str]:
    """Each case's distance from plain float32 on the same weights, or why it has none."""
    request = Request.random(sizes.config, sizes.short, sizes.text_rows, contenders.device)
    exact = {lora: contenders.ours(exact=True, lora=lora)(request) for lora in (False, True)}
    if not error(exact[True], exact[False]) > 3 * TOLERANCE:
        raise AssertionError("The check is blind: a LoRA on the block barely moves the result.")

    def distance(name: str, build: Callable[[], Callable]) -> float:
        return error(build()(request), exact[name == _LORA])

    cases = _cases(contenders, [peer for peer in peers if peer != DIFFUSERS])
    return {name: _attempt(partial(distance, name, build)) for name, build in cases.items()}


def _attempt(work: Callable[[], object]) -> object:
    """One case's failure is a finding, and must not cost the rest of the report."""
    try:
        return work()
    except torch.cuda.OutOfMemoryError:
        return "out of memory"
    except Exception as failure:
        return "failed: " + " ".join(repr(failure).split())[:200]


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of a few runs, or of one if it is long."""
    runs: list[float] = []
    wait = torch.get_device_module(device).synchronize
    while len(runs) < _REPEATS and sum(runs) < _ENOUGH_SECONDS:
        wait()
        start = time.perf_counter()
        work()
        wait()
        runs.append(time.perf_counter() - start)
    return min(runs)


def matrix_rate(size: int, device: torch.device, dtype: torch.dtype) -> float:
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    matrix @ matrix
    return 2 * size**3 / _seconds(lambda: matrix @ matrix, device)


def _cost(build: Callable[[], Callable], warm_up: Request, request: Request) -> tuple[float, float | None]:
    """Seconds, and on CUDA the peak in GiB above the weights and inputs."""
    forward, device = build(), request.text.device
    forward(warm_up)
    if device.type != "cuda":
        return _seconds(partial(forward, request), device), None
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds = _seconds(partial(forward, request), device)
    return seconds, (torch.cuda.max_memory_allocated() - before) / 2**30


def timings(
    every: list[Contenders], sizes: Sizes, peers: list[str], rate: float, deadline: float
) -> Iterator[str]:
    yield "| Frames | Weights | Implementation | Seconds a block | Share of matrix rate | Peak GiB |"
    yield "|---" * 6 + "|"
    request_for = partial(Request.random, sizes.config, text_rows=sizes.text_rows, device=every[0].device)
    warm_up, slowest = request_for(sizes.short), 1.0
    for shape in sizes.clips:
        request, flops = request_for(shape), block_flops(sizes.config, shape.rows + sizes.text_rows)
        for contenders in every:
            for name, build in _cases(contenders, peers).items():
                if time.monotonic() + flops / rate / slowest > deadline:
                    cost = "left out for time"
                else:
                    cost = _attempt(partial(_cost, build, warm_up, request))
                if isinstance(cost, str):
                    cells = f"{cost} | |"
                else:
                    seconds, peak = cost
                    share = flops / seconds / rate
                    slowest = min(slowest, share)
                    cells = f"{seconds:.3f} | {share:.0%} | {'' if peak is None else f'{peak:.2f}'}"
                yield f"| {shape.frames} | {_weights(contenders)} | {name} | {cells} |"


def _machine(device: torch.device, dtype: torch.dtype, config: DiTConfig) -> Iterator[str]:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        yield f"{card.name}, {card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}"
    yield f"{platform.platform()}, Python {platform.python_version()}, torch {torch.__version__} on {device}"
    kitchen = next(iter(metadata.distributions(name="comfy-kitchen")), None)
    has_int8 = INT8 in kernels.native_formats(device)
    used = {
        "int8 products": has_int8,
        "fused SwiGLU": has_int8 and kernels.fuses_swiglu(device, dtype, Format(INT8, 256)),
        "fused norm and rotation": kernels.fuses_rotation(
            device, dtype, config.block.head_dim, 3 * config.rope_frequencies
        ),
    }
    answers = ", ".join(f"{name}: {'yes' if is_used else 'no'}" for name, is_used in used.items())
    yield f"comfy-kitchen {kitchen.version if kitchen else 'is absent'}; {answers}"


def _find_peers(device: torch.device) -> list[str]:
    peers = [DIFFUSERS] if has_diffusers() else []
    if has_comfyui():
        loaded = _attempt(partial(load_comfyui, device))
        if not isinstance(loaded, str):
            return [COMFYUI, *peers]
        print(f"Importing ComfyUI {loaded}")
    return peers


@torch.no_grad()
def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu.py", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries it at toy sizes")
    device, deadline = torch.device(parser.parse_args(arguments).device), time.monotonic() + _SECONDS
    if device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("this PyTorch finds no CUDA or ROCm card. Use ComfyUI's Python, or try --device cpu.")
        device = torch.device("cuda", torch.cuda.current_device())
        torch.cuda.set_per_process_memory_fraction(_MEMORY_SHARE)
    sizes, dtype = (FULL, compute_dtype(device)) if device.type == "cuda" else (SMALL, torch.bfloat16)

    peers = _find_peers(device)
    rate = matrix_rate(sizes.matrix, device, dtype)
    print(*_machine(device, dtype, sizes.config), sep="\n")
    print(f"Peers: {', '.join(peers) or 'none found'}. Matrix rate: {rate / 1e12:.3g} TFLOP/s in {dtype}.\n")

    every = [Contenders(sizes.config, device, dtype, int8) for int8 in (False, True)]
    print(f"| Weights | Implementation | Error against float32 (at most {TOLERANCE}) |\n|---|---|---|")
    passed = True
    for contenders in every:
        found = _attempt(partial(parity, contenders, sizes, peers))
        for name, distance in ({OURS: found} if isinstance(found, str) else found).items():
            is_number = isinstance(distance, float)
            passed &= name in peers or (is_number and distance <= TOLERANCE)
            print(f"| {_weights(contenders)} | {name} | {f'{distance:.4f}' if is_number else distance} |")
    print(f"\nParity {'holds' if passed else 'FAILED'}.\n", flush=True)

    for line in timings(every, sizes, peers, rate, deadline):
        print(line, flush=True)
    return 0 if passed else 1
