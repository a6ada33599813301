"""Bringing weights to the GPU while it computes with the ones before them.

A thread reads each from RAM or its file into pinned memory, and a second stream copies it from there. Only
the few on their way are pinned, since Windows lets a program pin half of the RAM at most.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .dit.block import GATED_MATRICES, MATRICES
from .linears import StreamedLinear
from .runtime import Runtime


class Movable(Protocol):
    def mapped(self, change: Callable[[Tensor], Tensor]) -> Any:
        """Returns a copy of these weights with `change` applied to each tensor."""


Load = TypeVar("Load", bound=Movable)
PINNING_VARIABLE = "H3_PINNED_MEMORY"  # 0 turns it off

_may_pin = ContextVar("may_pin", default=True)


@contextmanager
def pinning(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids pinned RAM for weight prefetching within a block: it makes some systems unstable."""
    token = _may_pin.set(is_allowed)
    try:
        yield
    finally:
        _may_pin.reset(token)


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


class Prefetcher(Generic[Load]):
    """A loader that copies layers' weights to the GPU ahead of their use, but only while it is entered.

    `reads` are in their order of use.
    """

    def __init__(
        self, reads: Mapping[nn.Module, Callable[[], Load]], device: torch.device, ahead: int = len(MATRICES)
    ) -> None:
        self._reads, self._device, self._ahead = dict(reads), device, ahead
        self._to_come: list[nn.Module] = []
        self._reading: dict[nn.Module, Future[Load]] = {}
        self._copying: dict[nn.Module, tuple[Load, torch.cuda.Event]] = {}
        self._queued: deque[torch.cuda.Event] = deque()

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._reads

    def __enter__(self) -> "Prefetcher[Load]":
        self._pin = _may_pin.get() and os.environ.get(PINNING_VARIABLE) != "0"
        self._reader = ThreadPoolExecutor(1, "h3-prefetch")
        if self._reads and has_streams(self._device):
            self._compute = torch.cuda.current_stream(self._device)
            self._copies = torch.cuda.Stream(self._device)
            self._to_come = list(self._reads)
            self._read_ahead()
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._pass_over(len(self._to_come))

    def take(self, layer: nn.Module) -> Load:
        """Returns a layer's weights: on the device if they were prefetched, else wherever they are read to."""
        if layer not in self._to_come:
            return self._reads[layer]()
        self._pass_over(self._to_come.index(layer))
        self.advance(extra=1)
        load, _ = self._copying[layer]
        self._pass_over(1)
        return load

    def advance(self, extra: int = 0) -> None:
        """Starts copying the next weights to the GPU.

        It waits for their reading, so call it while the GPU has work.
        """
        self._read_ahead()
        for layer in self._to_come[: self._ahead + extra]:
            if layer not in self._copying:
                self._copying[layer] = self._copy(self._reading.pop(layer).result())

    def _read_ahead(self) -> None:
        for layer in self._to_come[: 2 * self._ahead]:
            if layer not in self._reading and layer not in self._copying:
                self._reading[layer] = self._reader.submit(self._staged, layer)

    def _staged(self, layer: nn.Module) -> Load:
        load = self._reads[layer]()
        if not self._pin:
            return load
        with torch.cuda.device(self._compute.device):  # a new thread starts on the first card
            return load.mapped(_pinned)

    def _copy(self, load: Load) -> tuple[Load, torch.cuda.Event]:
        """Starts copying a layer's weights to the GPU, and returns them with the event that marks the end.

        Their memory is the compute stream's, so it is freed like any tensor and may be in use until now.
        """
        pairs = []

        def room_for(tensor: Tensor) -> Tensor:
            pairs.append((torch.empty_like(tensor, device=self._device), tensor))
            return pairs[-1][0]

        on_device = load.mapped(room_for)
        self._copies.wait_stream(self._compute)
        with torch.cuda.stream(self._copies):
            for room, tensor in pairs:
                room.copy_(tensor, non_blocking=True)
        copied = self._copies.record_event()
        self._queued.append(copied)
        if len(self._queued) > self._ahead:  # else we would run ahead of the GPU, pinning ever more
            self._queued.popleft().synchronize()
        return on_device, copied

    def _pass_over(self, count: int) -> None:
        """Drops the next `count` layers from the queue, and makes the compute stream wait for their copies.

        Whether their memory is used or freed next, the copy into it must have ended.
        """
        for layer in self._to_come[:count]:
            self._reading.pop(layer, None)
            if layer in self._copying:
                self._compute.wait_event(self._copying[layer][1])
                del self._copying[layer]
        del self._to_come[:count]


def matrix_layers(dit: nn.Module, gates: Mapping[nn.Module, nn.Module] | None = None) -> list[nn.Module]:
    """Lists the large linear layers of the DiT's blocks in their order of use, with a runtime's `gates`."""
    layers = []
    for block in dit.get_submodule("blocks").children():
        qkv, gate, *others = attrgetter(*GATED_MATRICES)(block)
        layers += [qkv, gates[block.get_submodule("attn")] if gates else gate, *others]
    return [layer for layer in layers if layer is not None]


def with_prefetcher(runtime: Runtime, prefetcher: Prefetcher[Any]) -> Runtime:
    """Returns a runtime that prefetches weights while each forward goes through its blocks."""

    def blocks(each: Iterable[nn.Module]) -> Iterator[nn.Module]:
        with prefetcher:
            for block in runtime.blocks(each):
                yield block
                prefetcher.advance()

    return replace(runtime, blocks=blocks)


def prefetch_streamed(layers: Iterable[nn.Module], device: torch.device, ahead: int) -> Prefetcher[Any]:
    """Makes a prefetcher, and has the streamed layers among `layers` take their weights from it."""
    streamed = [layer for layer in layers if isinstance(layer, StreamedLinear)]
    prefetcher = Prefetcher({layer: layer.read for layer in streamed}, device, ahead)
    for layer in streamed:
        layer.fetch = partial(prefetcher.take, layer)
    return prefetcher


def _pinned(tensor: Tensor) -> Tensor:
    try:
        return tensor.pin_memory()
    except RuntimeError:  # the system has no more to pin, which costs only speed
        return tensor
