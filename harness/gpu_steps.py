"""A whole step of the int8 DiT with a LoRA, as the command line takes it, on this card and on smaller ones.

The model's file lists all the blocks and holds one, so it is written in a second and then read from the
system's cache. The baseline has all its blocks on the card, and its LoRA merged already: stock at its best.
"""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor

from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.schedule import EXACT, MERGED, SPARSE, SamplerSettings
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.models.upscaler import Upscaler
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.encode.upscaling import upscale
from comfyui_h3.h3.pipeline.network_cache import NetworkCache
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import plan, sample, sample_job
from comfyui_h3.h3.pipeline.sample.low_res import sample_low_first
from comfyui_h3.h3.weights import residency, tensor_files
from comfyui_h3.h3.weights.lora.adapter import comfy_tensors
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, LoraStack, open_stack
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.h3.weights.tensor_files import as_safetensors
from comfyui_h3.h3.weights.upscaler import open_upscaler

from .contenders import Contenders, Request, random_tensors
from .gpu_blocks import attentions, runs_int8
from .gpu_timing import Bench, heading, row
from .peers import BASELINE, OURS

MOST_OF_BASELINE, MOST_OF_EXACT = 0.95, 0.45
WITH_EXACT_LORA = f"{OURS}, LoRA applied exactly"  # the default
STEPS, LOW_RES_STEPS, MOST_OF_FULL_STEPS = 8, 6, 0.5
LOW_RES_FIRST = f"{OURS}, all {STEPS} steps with {LOW_RES_STEPS} at low resolution"
MEMORY_SHARE = 0.92  # past its memory, a card under Windows would crawl rather than fail


def write_repeated(tensors: Mapping[str, Tensor], depth: int, path: Path) -> Path:
    """Every block's entry in the header points at the first block's data."""
    content = memoryview(as_safetensors(tensors))
    start = 8 + int.from_bytes(content[:8], "little")
    header = {
        name.replace("blocks.0.", f"blocks.{block}."): entry
        for name, entry in json.loads(bytes(content[8:start])).items()
        for block in range(depth)
    }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, content[start:]])
    return path


@patch.object(tensor_files, "_check_apart", lambda files: None)  # here all the blocks share one block's bytes
def write_model(contenders: Contenders, depth: int, folder: Path) -> tuple[DiTPart, LoraStack]:
    part = open_dit(write_repeated(contenders.stored(), depth, folder / "dit.safetensors"))
    lora = write_repeated(comfy_tensors(contenders.lora()), depth, folder / "lora.safetensors")
    return part, open_stack([LoraChoice(lora)], Base.of(part.build(contenders.dtype)))


def job_for(request: Request, **options: str) -> Job:
    """Of two steps, late enough to be sparse. The first times the chunkings, and the second is warm."""
    return Job(
        SamplerSettings(2, denoise=0.5, **options),
        Text(request.text.cpu(), request.tags),
        [],
        Latents.empty(request.latents.clip_shape()),
    )


@contextmanager
def capped(gibibytes: float | None) -> Iterator[None]:
    """The allocator refuses more, and the pack is told that no more is free."""
    if gibibytes is None:
        yield
        return
    size, free_bytes = MEMORY_SHARE * gibibytes * 2**30, residency.free_bytes

    def left(device: torch.device) -> int:
        return min(free_bytes(device), int(size) - torch.cuda.memory_reserved())

    torch.cuda.set_per_process_memory_fraction(min(MEMORY_SHARE, size / torch.cuda.mem_get_info()[1]))
    try:
        with patch.object(residency, "free_bytes", left):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(MEMORY_SHARE)


@patch.object(tuning, "STEPS_PER_TRY", 0.5)  # its two steps try every chunking, as a render's eight do
def _our_step(bench: Bench, part: DiTPart, loras: LoraStack, job: Job) -> tuple[float, str]:
    """Seconds, and what the pack said."""
    ends, said = [], []

    def watch(stage: str):
        return lambda *_: ends.append(time.perf_counter()) if stage == "Sampling" else None

    context = Context(bench.device, bench.dtype, watch, said.append, log=said.append)
    sample(context, part, job, loras, plan(context, part, job, loras))
    return ends[-1] - ends[-2], " ".join(line for line in said if not line.startswith("Sampling released"))


def _low_res_first(bench: Bench, part: DiTPart, loras: LoraStack, job: Job) -> tuple[float, str]:
    """Times all the steps and the upscaler, with its loading and the tuning, once the DiT is loaded."""
    with without_weights():
        shapes = Upscaler(bench.sizes.upscaler).to(bench.dtype).state_dict()
    path = part.weights.path.with_name("upscaler.safetensors")
    path.write_bytes(as_safetensors(random_tensors(shapes, torch.device("cpu"))))
    times = []

    def watch(stage: str):
        return lambda *_: times.append(time.perf_counter()) if stage == "Sampling" else None

    enlarge = partial(upscale, open_upscaler(path), device=bench.device, dtype=bench.dtype)
    context = Context(bench.device, bench.dtype, watch, networks=NetworkCache(bench.device))
    job = replace(job, sampler=replace(job.sampler, steps=STEPS, low_res_steps=LOW_RES_STEPS, denoise=1))
    resizer = SimpleNamespace(enlarge=enlarge, settings={})  # the pack's own needs PyAV, which may be absent
    sample_low_first(job, partial(sample_job, context, part, loras), resizer, context.note)
    return times[-1] - times[0], ""


def step_table(bench: Bench) -> Iterator[str]:
    sizes, seconds = bench.sizes, {}
    config = replace(sizes.config, time_dim=8, time_table_rows=1025)
    contenders = Contenders(config, bench.device, bench.dtype, int8=True)
    request = Request.random(config, sizes.clips[0], sizes.text_rows, bench.device)
    yield heading("Card, GiB", "Attention", "Implementation", "Seconds", "Notes")

    def baseline(attention: str) -> tuple[float, str]:
        contenders.stock(attention)(request)
        forward = partial(contenders.stock(attention, sizes.depth), request)
        return bench.seconds(forward), ""

    def ours(attention: str, cap: float | None, lora_mode: str = MERGED) -> tuple[float, str]:
        with capped(cap):
            return _our_step(bench, *model, job_for(request, attention=attention, lora_mode=lora_mode))

    with tempfile.TemporaryDirectory() as folder:
        model, longest = write_model(contenders, sizes.depth, Path(folder)), 0.0
        for cap in None, *sizes.caps:
            for attention in reversed(attentions(bench)):
                cases = {BASELINE: partial(baseline, attention)} if cap is None and runs_int8(bench) else {}
                cases[OURS] = partial(ours, attention, cap)
                if cap is None and attention == EXACT:
                    cases[WITH_EXACT_LORA] = partial(ours, attention, cap, EXACT)
                    job = job_for(request, lora_mode=MERGED)
                    cases[LOW_RES_FIRST] = partial(_low_res_first, bench, *model, job)
                for name, work in cases.items():
                    begun, found = time.monotonic(), bench.attempt(work, 2 * longest)
                    longest = max(longest, time.monotonic() - begun)
                    seconds[cap, attention, name], notes = (found, "") if isinstance(found, str) else found
                    yield row(cap or "whole", attention, name, seconds[cap, attention, name], notes)

    yield f"\n{heading('Ratio', 'Measured', 'Target', 'Result')}"
    ratios = {
        f"{each}, over the baseline": (each, each, BASELINE, MOST_OF_BASELINE) for each in attentions(bench)
    }
    for name, (mode, other, whose, most) in (
        ratios | {"sparse over exact": (SPARSE, EXACT, OURS, MOST_OF_EXACT)}
    ).items():
        pair = seconds.get((None, mode, OURS)), seconds.get((None, other, whose))
        if all(isinstance(figure, float) for figure in pair):
            yield row(
                name, pair[0] / pair[1], f"at most {most}", "met" if pair[0] <= most * pair[1] else "**missed**"
            )
    low, step = seconds.get((None, EXACT, LOW_RES_FIRST)), seconds.get((None, EXACT, BASELINE))
    if isinstance(low, float) and isinstance(step, float):
        share = low / (STEPS * step)
        name = f"low resolution first, over {STEPS} steps of the baseline"
        yield row(
            name, share, f"at most {MOST_OF_FULL_STEPS}", "met" if share <= MOST_OF_FULL_STEPS else "**missed**"
        )
