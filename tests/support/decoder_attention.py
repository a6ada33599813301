"""Plants what a CPU lacks: a render that records int8 attention, and a decoder that has another attention."""

import pytest

from comfyui_h3.h3.models.runtime import torch_attention
from comfyui_h3.h3.pipeline import vaes
from comfyui_h3.h3.pipeline.sample.fast_paths import FastPaths


def counted_attention(path):
    """Stands for `decoder_attention`. Its attention is exact, and adds a byte to this file at each call."""

    def attend(*parts):
        with path.open("a") as file:
            file.write("x")
        return torch_attention(*parts)

    return lambda *_: attend


def approximate_render(folder, rank, patcher=None):
    """Without a `patcher`, it sets up a process of its own."""
    patcher = patcher or pytest.MonkeyPatch()
    patcher.setattr(FastPaths, "attention", "int8")
    patcher.setattr(vaes, "decoder_attention", counted_attention(folder / f"attended{rank}"))
