"""comfy-kitchen's fused kernels on the CPU, through its own fallbacks."""

from collections import Counter
from functools import cache

import comfy_kitchen

from comfyui_h3.h3.models import dit_block, kernels, linears
from comfyui_h3.h3.models.quantised import FP8, INT8


def use_fused(monkeypatch):
    """As on a recent NVIDIA card, with no earlier trial remembered. Counts the fused calls, trials included."""
    calls, rotate, multiply = Counter(), comfy_kitchen.rms_rope_split_half_, comfy_kitchen.int8_linear

    def counted_rotation(*args, **options):
        calls["rotation"] += 1
        return rotate(*args, **options)

    def counted_product(*args, **options):
        calls[options.get("input_act", "product")] += 1
        return multiply(*args, **options)

    monkeypatch.setattr(comfy_kitchen, "rms_rope_split_half_", counted_rotation)
    monkeypatch.setattr(comfy_kitchen, "int8_linear", counted_product)
    monkeypatch.setattr(kernels, "has_kitchen", lambda device: True)
    monkeypatch.setattr(kernels, "native_formats", lambda device: frozenset(kernels.KERNELS))
    monkeypatch.setattr(dit_block, "fuses_rotation", cache(kernels.fuses_rotation.__wrapped__))
    monkeypatch.setattr(linears, "fuses_swiglu", cache(kernels.fuses_swiglu.__wrapped__))
    return calls


def use_kernels(monkeypatch):
    """Run comfy-kitchen's products on the CPU too, as a recent NVIDIA card would."""
    monkeypatch.setattr(kernels, "native_formats", lambda device: frozenset({INT8, FP8}))
