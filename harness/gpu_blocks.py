"""One DiT block on a device: its errors against float32, and its times."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from comfyui_h3.h3.diffusion.schedule import EXACT, SPARSE
from comfyui_h3.h3.diffusion.schedule import INT8 as INT8_ATTENTION
from comfyui_h3.h3.models.attention.approximate import int8_obstacle, sparse_obstacle
from comfyui_h3.h3.models.dit.chunking import Chunking, run_chunked
from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.h3.models.quant.quantised import INT8, WeightFormat
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.models.working_memory import usual_chunking

from .contenders import AT_EACH_STEP, AT_LOAD, BESIDE, Contenders, Request, block_flops
from .gpu_timing import Bench, heading, row
from .peers import BASELINE, COMFYUI, DIFFUSERS, LOW_MEMORY, OURS

TOLERANCE = 0.03  # of the result's length; bfloat16 rounds each value by up to 0.004, and int8 by more
_SLOWEST_SHARE = 0.3  # of the matrix rate, for guessing how long a case will take

Build = Callable[[Contenders], Callable[[Request], object]]


def error(result: tuple[torch.Tensor, ...], exact: tuple[torch.Tensor, ...]) -> float:
    """The worse stream's. NaN stays NaN."""
    fractions = [
        (ours.float() - theirs).norm() / theirs.norm() for ours, theirs in zip(result, exact, strict=True)
    ]
    return torch.stack(fractions).max().item()


def runs_int8(bench: Bench) -> bool:
    return not kernels.product_obstacle(WeightFormat(INT8, 256), bench.device, bench.dtype)


def attentions(bench: Bench) -> list[str]:
    """Those that this device runs."""
    given = bench.device, bench.dtype, bench.sizes.config.block.head_dim
    obstacles = {EXACT: None, INT8_ATTENTION: int8_obstacle(*given), SPARSE: sparse_obstacle(*given, 0)}
    return [attention for attention, obstacle in obstacles.items() if not obstacle]


def _cases(bench: Bench, int8: bool, attention: str, peers: list[str]) -> dict[str, Build]:
    """The peers merge a LoRA into their weights beforehand, so it costs them nothing in a forward."""
    ours, has_kernel = partial(Contenders.ours, attention=attention), int8 and runs_int8(bench)
    cases: dict[str, Build] = {BASELINE: partial(Contenders.stock, attention=attention)} if has_kernel else {}
    cases |= {OURS: ours, LOW_MEMORY: partial(ours, low_memory=True)}
    for lora in (BESIDE, AT_LOAD, AT_EACH_STEP) if has_kernel else (BESIDE,):
        cases[f"{OURS}, LoRA {lora}"] = partial(ours, lora=lora)
    if attention == EXACT:
        cases |= {COMFYUI: Contenders.comfyui} if COMFYUI in peers else {}
        cases |= {DIFFUSERS: Contenders.diffusers} if DIFFUSERS in peers and not int8 else {}
    return cases


def _weights(bench: Bench, int8: bool) -> str:
    return "int8" if int8 else str(bench.dtype).removeprefix("torch.")


def parity(bench: Bench, int8: bool, peers: list[str]) -> dict[str, object]:
    """Each dense case's distance from plain float32 on the same weights, or why it has none."""
    sizes, contenders = bench.sizes, Contenders(bench.sizes.config, bench.device, bench.dtype, int8)
    request = Request.random(sizes.config, sizes.short, sizes.text_rows, bench.device)
    plain, with_lora = (contenders.ours(exact=True, lora=lora)(request) for lora in (None, BESIDE))
    if not error(with_lora, plain) > 3 * TOLERANCE:
        raise AssertionError("The check is blind: a LoRA on the block barely moves the result.")

    def distance(name: str, build: Build) -> float:
        return error(build(contenders)(request), with_lora if "LoRA" in name else plain)

    cases = _cases(bench, int8, EXACT, [peer for peer in peers if peer != DIFFUSERS])
    if INT8_ATTENTION in attentions(bench):
        cases[f"{OURS}, int8 attention"] = partial(Contenders.ours, attention=INT8_ATTENTION)
    return {name: bench.attempt(partial(distance, name, build)) for name, build in cases.items()}


def parity_table(bench: Bench, peers: list[str]) -> Iterator[str]:
    yield heading("Weights", "Implementation", f"Error against float32 (at most {TOLERANCE})")
    for int8 in False, True:
        found = bench.attempt(partial(parity, bench, int8, peers))
        for name, distance in ({OURS: found} if isinstance(found, str) else found).items():
            if name.startswith(OURS) and isinstance(distance, float) and not distance <= TOLERANCE:
                bench.failures.append(f"{name} is {distance:.3g} from float32")
            yield row(_weights(bench, int8), name, distance)


def block_table(bench: Bench, peers: list[str], rate: float) -> Iterator[str]:
    """A block's time is what a second one adds to a forward."""
    sizes = bench.sizes
    yield heading(
        "Frames", "Weights", "Attention", "Implementation", "Seconds", "Over the baseline", "Peak GiB"
    )

    def cost(pair: list[Contenders], build: Build, request: Request) -> tuple[float, float]:
        costs = []
        for contenders in pair:
            forward = partial(build(contenders), request)
            forward()
            costs.append(bench.cost(forward))
        return costs[1][0] - costs[0][0], costs[1][1]

    for shape in sizes.clips:
        request = Request.random(sizes.config, shape, sizes.text_rows, bench.device)
        expected = 6 * block_flops(sizes.config, shape.rows + sizes.text_rows) / rate / _SLOWEST_SHARE
        for int8 in True, False:
            pair = [Contenders(replace(sizes.config, depth=n), bench.device, bench.dtype, int8) for n in (1, 2)]
            for attention in reversed(attentions(bench)) if int8 else [EXACT]:
                cases, baseline = _cases(bench, int8, attention, peers), None
                for name, build in cases.items():
                    found = bench.attempt(partial(cost, pair, build, request), expected)
                    seconds, peak = (found, "") if isinstance(found, str) else found
                    baseline = seconds if name == BASELINE else baseline
                    ratio = seconds / baseline if type(seconds) is type(baseline) is float else ""
                    yield row(shape.frames, _weights(bench, int8), attention, name, seconds, ratio, peak)


def chunking_table(bench: Bench) -> Iterator[str]:
    """Each chunking that a render may time, on one block: whether it gives the usual bits, and so competes."""
    sizes, attention = bench.sizes, attentions(bench)[-1]
    contenders = Contenders(sizes.config, bench.device, bench.dtype, int8=True)
    request = Request.random(sizes.config, sizes.clips[0], sizes.text_rows, bench.device)
    usual = usual_chunking(rows := sizes.clips[0].rows + sizes.text_rows)
    yield heading("Attention", "LoRA", "Chunking", "Same bits", "Seconds for a forward", "Peak GiB")

    def measure(attention: str, lora: str | None, chunking: Chunking, results: list) -> tuple[object, ...]:
        def blocks(each):  # the layers outside the blocks keep their chunks, as under the tuner
            return [partial(run_chunked, block, chunking) for block in each]

        forward = partial(contenders.ours(attention, lora=lora, runtime=Runtime(blocks=blocks)), request)
        results.append(forward().video.cpu())
        return "yes" if torch.equal(results[0], results[-1]) else "no", *bench.cost(forward)

    for mode, lora in dict.fromkeys([(EXACT, BESIDE), (attention, None)]):
        results = []
        for chunking in usual, *usual.wider(rows, sizes.config.block):
            found = bench.attempt(partial(measure, mode, lora, chunking, results))
            yield row(mode, lora or "none", chunking, *((found, "", "") if isinstance(found, str) else found))
