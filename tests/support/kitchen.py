"""comfy-kitchen's kernels on the CPU, through its own fallbacks."""

from collections import Counter
from functools import wraps
from types import SimpleNamespace

import pytest
import torch

from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.functional import swiglu
from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.h3.pipeline.sample import fast_paths

needs_kitchen = pytest.mark.skipif(kitchen.version() is None, reason="needs comfy-kitchen")
needs_newest = pytest.mark.skipif(bool(kitchen.lacking("sol_attn")), reason="needs a later comfy-kitchen")


def use_kernels(monkeypatch):
    """As on a recent NVIDIA card, with no earlier trial remembered. Counts the calls, trials included."""
    comfy_kitchen, calls = pytest.importorskip("comfy_kitchen"), Counter()

    def count(function, name):
        original = getattr(comfy_kitchen, function)

        @wraps(original)
        def counted(*args, **options):
            calls.update([options.get("input_act", name), *{"residual"} & options.keys()])
            return original(*args, **options)

        monkeypatch.setattr(comfy_kitchen, function, counted)

    for function, name in (
        ("rms_rope_split_half_", "rotation"),
        ("rms_adaln", "norm"),
        ("int8_linear", "product"),
        ("dequantize_nvfp4", "nvfp4"),
    ):
        count(function, name)
    if hasattr(comfy_kitchen, "group_norm_silu_pad3d"):
        count("group_norm_silu_pad3d", "padding")

    def obstacle(device, function, *_, **__):
        return "it has no fallback for a CPU" if function == "int8_attention" else kitchen.lacking(function)

    monkeypatch.setattr(kitchen, "obstacle", obstacle)
    monkeypatch.setattr(kitchen, "_verdicts", {})
    _use_halves(monkeypatch, calls)
    return calls


def _use_halves(monkeypatch, calls):
    """The two halves of the int8 product exist only as CUDA code. These do as its fallback's own two do."""
    from comfy_kitchen.backends import cuda, eager
    from comfy_kitchen.tensor.int8_utils import _build_hadamard, _rotate_activation

    def quantise(x, size, input_act=None):
        calls.update(["quantised", *filter(None, [input_act])])
        x = swiglu(x) if input_act == "swiglu" else x
        return eager.quantize_int8_rowwise(_rotate_activation(x, _build_hadamard(size, dtype=x.dtype), size))

    def multiply(codes, weight, row_scales, weight_scales, bias, result, dtype_code, stream):
        calls["from codes"] += 1
        result[:] = torch._int_mm(codes, weight.T.contiguous()).float() * (row_scales * weight_scales)
        return True

    monkeypatch.setattr(cuda, "quantize_int8_rowwise_convrot64", quantise)
    widen = eager.w4a8_int8._dequant_int4_grouped_to_int8
    monkeypatch.setattr(cuda, "_dequant_int4_grouped_to_int8", widen, raising=False)
    monkeypatch.setattr(cuda, "_C", SimpleNamespace(cutlass_int8_dequant=multiply))
    monkeypatch.setattr(cuda, "_wrap_for_dlpack", lambda tensor: tensor)
    monkeypatch.setattr(kernels, "_stream_handle", lambda device: 0)


def sparse_from_the_first_row(rank=0):
    """Sets up a process of its own, in which short clips are then sparse too."""
    fast_paths.FEWEST_SPARSE_ROWS = 0
