"""Weights on their way to a card: in order, a bounded number at a time, and none left behind."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.models import prefetch
from comfyui_h3.h3.models.linears import Matrix
from comfyui_h3.h3.weights import residency
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.parts import layer_bytes
from comfyui_h3.harness import production
from support.networks import CPU
from support.wide import write_wide

LAYERS = [torch.nn.Identity() for _ in range(10)]


@pytest.fixture
def reads(monkeypatch):
    """The numbers of the layers that were read, each with whether the main thread read it."""
    monkeypatch.setattr(prefetch, "has_streams", lambda device: True)
    for name in "Stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in "stream", "device":
        monkeypatch.setattr(torch.cuda, name, lambda _: nullcontext())
    monkeypatch.setattr(torch.Tensor, "pin_memory", Mock(side_effect=RuntimeError("out of pinned memory")))
    return []


def prefetcher(reads, failing=None):
    def read(number):
        reads.append((number, threading.current_thread() is threading.main_thread()))
        if number == failing:
            raise H3Error("The file was cut short.")
        return Matrix(torch.full((2, 2), number), None)

    return prefetch.Prefetcher({layer: partial(read, n) for n, layer in enumerate(LAYERS)}, CPU, ahead=2)


def test_each_is_read_once_by_another_thread_and_only_a_few_ahead(reads):
    ahead = prefetcher(reads)
    for _ in range(2):  # as for two steps
        with ahead:
            for number, layer in enumerate(LAYERS):
                assert ahead.take(layer).weight.eq(number).all()
                assert min(10, number + 3) <= len(reads) <= number + 4
        assert reads == [(number, False) for number in range(10)]
        reads.clear()
    assert torch.cuda.Stream().record_event().synchronize.call_count == 2 * 10 - 2  # never more than 2 behind


def test_a_layer_out_of_turn_is_still_the_right_one(reads):
    with prefetcher(reads) as ahead:
        assert [int(ahead.take(LAYERS[number]).weight[0, 0]) for number in (0, 7, 1, 8, 8)] == [0, 7, 1, 8, 8]


def test_a_failed_read_is_raised_where_it_is_needed_and_leaves_no_thread(reads):
    with pytest.raises(H3Error, match="cut short"), prefetcher(reads, failing=5) as ahead:
        for layer in LAYERS:
            ahead.take(layer)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("h3-prefetch")]


def test_streamed_blocks_are_spread_over_the_depth(tmp_path):
    part = open_dit(write_wide(tmp_path / "dit.safetensors", depth=1))
    part = replace(part, config=replace(part.config, depth=production.DIT.depth))
    sizes = layer_bytes(part.build(torch.float32), part.weights)
    streamed = residency.streamed_layers(part, torch.float32, int(0.7 * sum(sizes.values())))
    blocks = sorted(
        int(name.split(".")[1]) for name in streamed if name.startswith("blocks.") and "fc2" in name
    )
    assert 10 < len(blocks) < 20 and min(torch.tensor(blocks).diff()) >= 2


def test_ram_is_left_for_the_rest_of_the_machine(monkeypatch):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: Mock(available=24 << 30))  # of 32 GB
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", Mock(exists=lambda: False))
    assert 13 << 30 < memory.ram_budget(torch.device("cuda")) < 16 << 30
    assert memory.ram_budget(CPU) == memory.ram_budget(torch.device("mps")) == 0
