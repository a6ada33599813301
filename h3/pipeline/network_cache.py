"""Keeps loaded networks for their next use: on the device while there is room, and else in RAM."""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from ..base.memory import SPARE_BYTES, free_bytes, ram_budget, release_memory
from ..models.linears import StreamedLinear
from ..models.text_encoder.kept_weights import KeptWeights, stored_bytes

Network = TypeVar("Network", bound=nn.Module)

# Pipelines on one card, such as H3-Image's and H3's, take turns at its memory.
_CACHES: "weakref.WeakSet[NetworkCache]" = weakref.WeakSet()
_CACHES_LOCK = threading.Lock()


class NetworkCache:
    """A cache of loaded networks, one for each role. A network's `key` is all that it was loaded from.

    With `keeps_text`, the text encoder's weights stay in whatever RAM the networks leave. `weight_ram` then
    bounds those weights and what the networks have in RAM together.
    """

    def __init__(
        self, device: torch.device, keeps_text: bool = False, weight_ram: int | None = None, sharers: int = 1
    ) -> None:
        self._device, self._sharers = device, sharers  # the processes that have to share the machine's RAM
        self._kept: dict[Hashable, tuple[object, Any]] = {}
        self._has_room_for: object = None
        self._most_needed: dict[Hashable, int] = {}
        self._weight_ram = math.inf if weight_ram is None else weight_ram
        self._text_limit = self._weight_ram
        self.text_weights = KeptWeights(lambda: self._text_limit) if keeps_text else None
        self._in_use = threading.RLock()

    def yield_when_idle(self, in_use: "threading.RLock") -> None:
        """Lets other caches on the card drop these networks for room, unless another thread holds `in_use`."""
        self._in_use = in_use
        with _CACHES_LOCK:
            _CACHES.add(self)

    def find(self, role: Hashable, key: object) -> Any:
        """Returns the cached network for a role, or None. A network loaded under another key is dropped."""
        if role in self._kept and self._kept[role][0] != key:
            del self._kept[role]
        return self._kept[role][1] if role in self._kept else None

    def fetch(self, role: Hashable, key: object, needed: int, load: Callable[[], Network]) -> Network:
        """Returns a role's network on the device, loading it if absent.

        `needed` counts the bytes of its weights and of its work.
        """
        network = self.find(role, key)
        if network is None or self._has_room_for != (role, needed):
            self.make_room(needed, role)
            if network is None:
                network = load()
            elif any(weight.device.type != self._device.type for weight in network.parameters()):
                network.to(self._device)
            self._kept[role], self._has_room_for = (key, network), (role, needed)
        return network

    def make_room(self, needed: int, role: Hashable = None) -> None:
        """Moves the other roles' networks off the device, the smallest first, until `needed` bytes fit."""
        self._has_room_for = None
        self._drop_idle(needed - self.resident_bytes(role))
        self.leave_ram(self._ram_wanted(needed, role))
        for other in sorted(self._kept, key=self.resident_bytes):
            release_memory(self._device)
            if free_bytes(self._device) + self.resident_bytes(role) >= needed + SPARE_BYTES:
                return
            if other == role or not (size := self.resident_bytes(other)):
                continue
            self.leave_ram(size + self._ram_wanted(needed, role))
            if size < ram_budget(self._device) // self._sharers:
                self._kept[other][1].cpu()
            else:
                del self._kept[other]
        release_memory(self._device)

    def leave_device(self) -> None:
        """Moves all the cached networks off the device, so that another process can use it."""
        self.make_room(sys.maxsize)

    def leave_ram(self, needed: int) -> None:
        """Drops cached text encoder weights until a network can take `needed` more bytes of RAM."""
        if self.text_weights is not None:
            self._text_limit = self._weight_ram - needed - sum(map(self._offloaded_bytes, self._kept))
            self.text_weights.give_way(needed)

    def all_resident_bytes(self) -> int:
        return sum(map(self.resident_bytes, self._kept))

    def resident_bytes(self, role: Hashable) -> int:
        network = self._kept[role][1] if role in self._kept else nn.Module()
        tensors = chain(network.parameters(), network.buffers())
        return sum(tensor.nbytes for tensor in tensors if tensor.device.type == self._device.type)

    def clear(self, *roles: Hashable) -> None:
        """Drops these roles' networks, or else all. The text encoder's weights give way only to a load."""
        for role in roles or list(self._kept):
            self._kept.pop(role, None)
        release_memory(self._device)

    def unload(self) -> None:
        """Drops all the cached networks, and the text encoder's weights too."""
        if self.text_weights is not None:
            self.text_weights.release()
        self.clear()

    def _drop_idle(self, needed: int) -> None:
        """Drops the networks that idle pipelines keep on this card, until `needed` more bytes fit."""
        with _CACHES_LOCK:
            others = [cache for cache in _CACHES if cache is not self and cache._device == self._device]
        for cache in others:
            if self._device.type != "cpu" and cache._in_use.acquire(blocking=False):
                try:
                    if cache.all_resident_bytes() and free_bytes(self._device) < needed + SPARE_BYTES:
                        cache.clear()
                finally:
                    cache._in_use.release()

    def _ram_wanted(self, needed: int, role: Hashable) -> int:
        """Returns the bytes of RAM to leave for a network.

        One that is about to load may put all of itself in RAM. On a CPU, its work is there too.
        """
        if role is not None:
            self._most_needed[role] = max(needed, self._most_needed.get(role, 0))
            if role not in self._kept:
                return self._most_needed[role]
        if self._device.type in ("cpu", "mps"):
            return max(0, needed - self.resident_bytes(role))
        return 0

    def _offloaded_bytes(self, role: Hashable) -> int:
        """Counts the bytes of a network's weights that wait in RAM, and not on the device."""
        network = self._kept[role][1]
        whole = sum(tensor.nbytes for tensor in chain(network.parameters(), network.buffers()))
        streamed = [layer.kept for layer in network.modules() if isinstance(layer, StreamedLinear)]
        return whole - self.resident_bytes(role) + sum(map(stored_bytes, filter(None, streamed)))
