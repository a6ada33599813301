"""LoRAs as a side branch of each held layer.

The branch reads the layer's own input, before any rotation or quantisation, and never sees its weight.
So it is the same on every base, and an update finer than an int8 step is not rounded away.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.nn.functional as F
from torch import Tensor, nn

from ..models.runtime import Held, Hold, take_rows
from .adapter import Adapter, Update
from .pruned import table_shares


def with_loras(hold: Hold, dit: nn.Module, adapters: Sequence[Adapter]) -> Hold:
    """`hold` for `dit` with the adapters added. Gradients reach any of their tensors that ask for them."""
    updates: dict[nn.Module, list[Update]] = {}
    for adapter in adapters:
        for name, update in adapter.items():
            updates.setdefault(dit.get_submodule(name), []).append(update)

    @contextmanager
    def hold_with_loras(layer: nn.Module, like: Tensor) -> Iterator[Held]:
        with hold(layer, like) as held:
            if layer in updates:
                held = _Branched(held, [update.to(like) for update in updates[layer]], dit)
            yield held

    return hold_with_loras if updates else hold


class _Branched:
    def __init__(self, base: Held, updates: Sequence[Update], dit: nn.Module) -> None:
        self._base, self._updates, self._dit = base, updates, dit
        self._last: tuple[Tensor, list[Tensor]] | None = None

    def __call__(self, x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
        if rows is None:
            narrowed = self._narrow(x)
        else:
            # Each group of heads asks for other rows of the same input.
            if self._last is None or self._last[0] is not x:
                self._last = x, self._narrow(x)
            narrowed = self._last[1]

        # Accumulated in place, so nothing of the output's size is allocated. Backward does not need it.
        result = self._base(x, rows).contiguous()
        flat = result.view(-1, result.shape[-1])
        for update, narrow in zip(self._updates, narrowed, strict=True):
            flat.addmm_(narrow.to(flat), take_rows(update.up, rows).to(flat).T, alpha=update.scale)
            if update.bias is not None:
                flat += take_rows(update.bias, rows)
        return result

    def _narrow(self, x: Tensor) -> list[Tensor]:
        x = x.flatten(0, -2)
        return [F.linear(self._shares(x) if u.by_time else x, u.down) for u in self._updates]

    def _shares(self, x: Tensor) -> Tensor:
        return table_shares(self._dit.get_buffer("adaln_t_table"), x)
