"""Loaded networks that wait for their next use: on the device while there is room, and else in RAM."""

from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from ..base.memory import SPARE_BYTES, free_bytes, ram_budget, release_memory

Network = TypeVar("Network", bound=nn.Module)


class NetworkCache:
    """Has one network for each role. A network's `key` is all that it was loaded from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[Hashable, tuple[object, Any]] = {}
        self._has_room_for: object = None

    def find(self, role: Hashable, key: object) -> Any:
        """The role's network, or None. One that was loaded from anything else is let go."""
        if role in self._kept and self._kept[role][0] != key:
            del self._kept[role]
        return self._kept[role][1] if role in self._kept else None

    def fetch(self, role: Hashable, key: object, needed: int, load: Callable[[], Network]) -> Network:
        """The network on the device. `needed` counts the bytes of its weights and of its work."""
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
        for other in sorted(self._kept, key=self.resident_bytes):
            release_memory(self._device)
            if free_bytes(self._device) + self.resident_bytes(role) >= needed + SPARE_BYTES:
                return
            if other == role or not (size := self.resident_bytes(other)):
                continue
            if size < ram_budget(self._device):
                self._kept[other][1].cpu()
            else:
                del self._kept[other]
        release_memory(self._device)

    def resident_bytes(self, role: Hashable) -> int:
        network = self._kept[role][1] if role in self._kept else nn.Module()
        tensors = chain(network.parameters(), network.buffers())
        return sum(tensor.nbytes for tensor in tensors if tensor.device.type == self._device.type)

    def clear(self, *roles: Hashable) -> None:
        """Lets go of these, or else of all."""
        for role in roles or list(self._kept):
            self._kept.pop(role, None)
        release_memory(self._device)
