"""Runs the CUDA tests, checks H3 Pack's results on this device, times them, and writes one report.

It needs no weights, and leaves out what would take it past eight minutes. Close ComfyUI first.
"""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.base.devices import compute_dtype
from comfyui_h3.h3.models import kitchen

from . import gpu_blocks, gpu_vae
from .gpu_attention import attention_table
from .gpu_steps import MEMORY_SHARE, step_table
from .gpu_text import text_table
from .gpu_timing import FULL, SHALLOW, SMALL, Bench
from .peers import COMFYUI, DIFFUSERS, has_comfyui, has_diffusers, load_comfyui
from .simulated_cuda import simulated_card

CHECKOUT = Path(__file__).absolute().parents[1]
TESTS = CHECKOUT / "tests" / "models" / "test_on_device.py"
SIMULATED = "simulated"
_SECONDS, _TEST_SECONDS = 420, 150
_STEPS_SHARE = 0.7  # of the time that is left when they begin, so that the blocks get theirs


def _tests(bench: Bench, is_real: bool) -> Iterator[str]:
    """In a process of their own, since a faulty kernel leaves CUDA unusable. With no card, their twins."""
    if not TESTS.exists() or find_spec("pytest") is None:
        yield "Left out: they need pytest, and a git clone of the pack."
        return
    command = [sys.executable, CHECKOUT / "benchmarks" / "gpu.py", "--pytest", TESTS, "-v", "--tb=short"]
    command += ["-m", "cuda" if is_real else "not cuda", "-p", "no:cacheprovider"]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:  # kept if they are stopped
        try:
            done = subprocess.run(command, stdout=log, stderr=log, cwd=CHECKOUT, timeout=_TEST_SECONDS)
            has_passed = done.returncode == 0
        except subprocess.TimeoutExpired:
            has_passed = False
            yield f"Stopped after {_TEST_SECONDS} s.\n"
        log.seek(0)
        printed = log.read()
    bench.failures += [] if has_passed else ["the tests failed"]
    yield f"```\n{printed.strip()}\n```"


def _machine(bench: Bench, peers: list[str], rate: float) -> Iterator[str]:
    if bench.device.type == "cuda":
        card = torch.cuda.get_device_properties(bench.device)
        yield f"- {card.name}, {card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}"
        driver = memory.card_memory(bench.device)
        by_driver = "there is no NVML" if driver is None else f"{driver.free / 2**30:.2f} by NVML"
        yield f"- Free: {torch.cuda.mem_get_info(bench.device)[0] / 2**30:.2f} GiB by CUDA, and {by_driver}"
    yield f"- {platform.platform()}, Python {platform.python_version()}, torch {torch.__version__}"
    yield f"- comfy-kitchen {kitchen.version() or 'is absent'}"
    yield f"- Attention: {', '.join(gpu_blocks.attentions(bench))}"
    yield f"- Peers: {', '.join(peers) or 'none found'}"
    yield f"- Matrix rate: {rate / 1e12:.3g} TFLOP/s in {bench.dtype}"


def _matrix_rate(bench: Bench) -> float:
    matrix = torch.randn(bench.sizes.matrix, bench.sizes.matrix, device=bench.device, dtype=bench.dtype)
    matrix @ matrix
    return 2 * len(matrix) ** 3 / bench.seconds(lambda: matrix @ matrix)


def _find_peers(bench: Bench) -> list[str]:
    peers = [DIFFUSERS] if has_diffusers() else []
    if has_comfyui():
        loaded = replace(bench, failures=[]).attempt(partial(load_comfyui, bench.device))
        if not isinstance(loaded, str):
            return [COMFYUI, *peers]
        print(f"Importing ComfyUI {loaded}")
    return peers


def _steps(bench: Bench) -> Iterator[str]:
    now = time.monotonic()
    yield from step_table(replace(bench, deadline=now + _STEPS_SHARE * (bench.deadline - now)))


def _report(bench: Bench, place: str) -> Iterator[str]:
    begun, is_simulated = time.monotonic(), place == SIMULATED
    yield f"# H3 Pack on {'a simulated card, whose times mean nothing' if is_simulated else place}"
    yield "\n## Tests\n"
    yield from _tests(bench, place == "cuda")
    with simulated_card() if is_simulated else nullcontext():
        if bench.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(MEMORY_SHARE)
        peers, rate = [] if is_simulated else _find_peers(bench), _matrix_rate(bench)
        sections = {
            "Machine": _machine(bench, peers, rate),
            "Errors": ["It has no numbers."] if is_simulated else gpu_blocks.parity_table(bench, peers),
            "Exact attention": attention_table(bench),
            "The text encoder": text_table(bench, has_numbers=not is_simulated),
            "The video encoder": gpu_vae.encoder_table(bench),
            "The int8 decoder": gpu_vae.decoder_table(bench),
            "The latent upscaler": gpu_vae.upscaler_table(bench),
            "Widening 3- to 6-bit weights": gpu_vae.widening_table(bench),
            "Chunkings": gpu_blocks.chunking_table(bench),
            "A whole step with a LoRA": _steps(bench),
            "One block": gpu_blocks.block_table(bench, peers, rate),
        }
        for title, lines in sections.items():
            yield f"\n## {title}\n"
            yield from lines
        bench.failures += kitchen.failed_trials()  # or a fallback's time would pass for a kernel's
    verdict = f"FAILED: {'; '.join(bench.failures)}" if bench.failures else "Nothing failed"
    yield f"\n{verdict}. This took {time.monotonic() - begun:.0f} s."


@torch.no_grad()
def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu.py", description=__doc__)
    parser.add_argument(
        "--device",
        default="cuda",
        choices=["cuda", "cpu", SIMULATED],
        help="the other two rehearse it: cpu at toy sizes, and simulated with no numbers",
    )
    parser.add_argument("--report", type=Path, default=Path("h3-gpu-report.md"), help="default %(default)s")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch finds no CUDA or ROCm card. Use ComfyUI's Python, or try --device cpu.")
    device = torch.device("cpu" if options.device == "cpu" else "cuda:0")
    sizes = {"cuda": FULL, "cpu": SMALL, SIMULATED: SHALLOW}[options.device]
    dtype = compute_dtype(device) if options.device == "cuda" else torch.bfloat16
    bench = Bench(sizes, device, dtype, time.monotonic() + _SECONDS)

    with options.report.open("w", encoding="utf-8") as report:
        for line in _report(bench, options.device):
            print(line, file=report, flush=True)  # as it goes, in case it is stopped
            print(line.encode("ascii", "replace").decode(), flush=True)
    return 1 if bench.failures else 0
