"""LoRAs as a side branch of each prepared layer.

The branch reads the layer's own input, before any rotation or quantisation, and never sees its weight.
So it is the same on every base, and an update finer than an int8 step is not rounded away.
"""

from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ...models.fusing import Fusing, Pieces, Project, joined
from ...models.runtime import Prepared, take_rows
from .adapter import Update
from .pruned import table_weights


class Branched(Fusing):
    def __init__(self, base: Prepared, updates: Sequence[Update], dit: nn.Module) -> None:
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
        return self._add_to(self._base(x, rows), narrowed, rows)

    def projection(self, pieces: Pieces) -> Project:
        if not isinstance(self._base, Fusing):
            return super().projection(pieces)
        narrow_parts = []

        def narrowing() -> Iterator[tuple[Tensor, None]]:
            for x, before in pieces:
                x = x if before is None else before(x)
                narrow_parts.append(self._narrow(x))
                yield x, None

        project = self._base.projection(narrowing())
        narrowed = [joined(parts) for parts in zip(*narrow_parts, strict=True)]
        return lambda rows: self._add_to(project(rows), narrowed, rows)

    def _add_to(self, product: Tensor, narrowed: Sequence[Tensor], rows: Sequence[slice] | None) -> Tensor:
        """In place, so nothing of the output's size is allocated. Backward does not need it."""
        result = product.contiguous()
        whole = result.view(-1, result.shape[-1])
        for update, narrow in zip(self._updates, narrowed, strict=True):
            up = take_rows(update.up, rows)
            # Of per-step heads, it changes the first, from which the rest are offsets.
            flat = whole if len(up) == whole.shape[1] else whole[:, : len(up)]
            flat.addmm_(narrow.to(flat), up.to(flat).T, alpha=update.scale)
            if update.bias is not None:
                flat += take_rows(update.bias, rows)
        return result

    def _narrow(self, x: Tensor) -> list[Tensor]:
        x = x.flatten(0, -2)
        return [F.linear(self._table_weights(x) if u.by_time else x, u.down) for u in self._updates]

    def _table_weights(self, x: Tensor) -> Tensor:
        return table_weights(self._dit.get_buffer("adaln_t_table"), x)
