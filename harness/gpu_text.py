"""The GPU report's section on the nvfp4 text encoder: its errors, and its seconds for one prompt and many."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from comfyui_h3.h3.models.quant import quantised
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder

from .gpu_timing import Bench, heading, row
from .random_qwen import FULL_WIDTH, TOY_WIDTH, RandomWeights, prompts, random_encoder, with_picture

TOLERANCE = 0.03  # of the result's length
MANY = 20
_LAYERS = 4


def text_table(bench: Bench, has_numbers: bool = True) -> Iterator[str]:
    """This runs a few layers whose weights wait in RAM. Without numbers, errors are run but not judged."""
    widths = TOY_WIDTH if bench.device.type == "cpu" else FULL_WIDTH
    depth = _LAYERS if has_numbers else 1  # the simulated card takes its time over each call
    encoder = random_encoder(widths, depth, RandomWeights())
    yield heading("Text encoder", "Error", "At most")
    cases = [
        ("The nvfp4 kernel against plain arithmetic", partial(_kernel_error, bench, encoder), TOLERANCE),
        ("Prompts together against each alone", partial(_group_error, bench, encoder), 0),
    ]
    if has_numbers:  # beside the simulated card, the CPU has no attention
        cases.append(("A picture against the CPU, at toy widths", partial(_picture_error, bench), TOLERANCE))
    for name, measure, most in cases:
        error = bench.attempt(measure)
        if isinstance(error, float) and not has_numbers:
            error = "no numbers"
        if isinstance(error, float) and not error <= most:
            bench.failures.append(f"{name} is {error:.3g} off")
        yield row(name, error, most)

    yield f"\n{heading('Prompts', 'nvfp4 kernel', f'Seconds for {depth} of the 50 layers, with setting up')}"
    for count, with_kernel in (1, False), (1, True), (MANY, True):
        seconds = bench.attempt(partial(_seconds, bench, encoder, count, with_kernel))
        yield row(count, "where it runs" if with_kernel else "off", seconds)


def _kernel_error(bench: Bench, encoder: TextEncoder) -> float:
    (shown,) = prompts(1, bench.sizes.text_rows)
    with _without_kernel():
        plain = encoder.encode(shown, bench.device, bench.dtype)
    return _relative(encoder.encode(shown, bench.device, bench.dtype), plain)


def _picture_error(bench: Bench) -> float:
    encoder, shown = random_encoder(TOY_WIDTH, 2, RandomWeights()), with_picture(*prompts(1, 8))
    expected = encoder.encode(shown, torch.device("cpu"), torch.float32)
    return _relative(encoder.encode(shown, bench.device, bench.dtype), expected)


def _group_error(bench: Bench, encoder: TextEncoder) -> float:
    first, second = prompts(2, bench.sizes.text_rows)
    group = [first, with_picture(second)]
    alone = [encoder.encode(shown, bench.device, bench.dtype) for shown in group]
    return _relative(torch.cat(encoder.encode_group(group, bench.device, bench.dtype)), torch.cat(alone))


def _seconds(bench: Bench, encoder: TextEncoder, count: int, with_kernel: bool) -> float:
    group = prompts(count, bench.sizes.text_rows)
    with nullcontext() if with_kernel else _without_kernel():
        return bench.seconds(partial(encoder.encode_group, group, bench.device, bench.dtype))


def _without_kernel() -> AbstractContextManager[object]:
    return patch.object(quantised, "has_kernel", lambda *_: False)


def _relative(ours: Tensor, expected: Tensor) -> float:
    return float((ours.float() - expected.float()).norm() / expected.float().norm())
