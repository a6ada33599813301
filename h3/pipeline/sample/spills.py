"""Notices that a card's memory has overflowed into RAM.

Under Windows the driver does that in place of an error, and a step then takes many times as long.
"""

import platform
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import nn

from ...base import memory
from ...base.memory import SPARE_BYTES, free_bytes
from ...distributed.ranks import Ranks
from ...models.runtime import Runtime

_FULL_BYTES = 256 << 20  # the driver starts to spill before the card's last bytes are taken


class Spill(Exception):
    """The exception raised when a GPU's memory overflows into RAM.

    `excess` is the bytes to free on this one.
    """

    def __init__(self, excess: int) -> None:
        super().__init__(excess)
        self.excess = excess


def can_spill(device: torch.device) -> bool:
    """Says whether a full card would spill into RAM, as under Windows and WSL. Elsewhere it raises an error."""
    return device.type == "cuda" and (sys.platform == "win32" or "microsoft" in platform.release().lower())


def excess_bytes(device: torch.device) -> int:
    """Returns the bytes that should leave a full card to restore its spare memory, or 0 if it is not full."""
    if (free := free_bytes(device)) >= _FULL_BYTES:
        return 0
    card = memory.card_memory(device)
    # What we hold beyond all that the card holds must be in RAM.
    in_ram = 0 if card is None else max(0, torch.cuda.memory_reserved(device) - card.used)
    return in_ram + SPARE_BYTES - free


def watching_spills(runtime: Runtime, device: torch.device, ranks: Ranks, can_yield: bool) -> Runtime:
    """Adds a check after each transformer block, which raises `Spill` on all ranks if a GPU is full.

    Without `can_yield` this rank has nothing left to move, so its own card is not looked at.
    """

    def blocks(each: Iterable[nn.Module]) -> Iterator[nn.Module]:
        if device.type == "cuda":
            torch.cuda.empty_cache()  # so that only what this forward needs counts
        for block in runtime.blocks(each):
            yield block
            excess = excess_bytes(device) if can_yield else 0
            if any(ranks.gather(excess)):
                raise Spill(excess)

    return replace(runtime, blocks=blocks)
