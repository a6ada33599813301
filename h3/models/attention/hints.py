"""Attention hints: the cheaper attention that a model file names for a block, as ComfyUI reads them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kitchen import Obstacle
from ..runtime import Attend, Runtime
from .approximate import int8_attention, int8_obstacle, sparse_kernel, sparse_obstacle

INT8_HINT, SPARSE_HINT = "comfy_kitchen_int8", "comfy_kitchen_sol"


class Hint(NamedTuple):
    """An attention method that a model file allows a block to use, by its name in the file."""

    method: str
    threshold: float = 1.0  # sparse attention's τ

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Runs the hinted attention as the model file's maker did, so with no rows protected."""
        if self.method == INT8_HINT:
            return int8_attention(query, key, value)
        return sparse_kernel(*(part.transpose(1, 2) for part in (query, key, value)), tau=self.threshold)

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int, rows: int) -> Obstacle:
        if self.method == INT8_HINT:
            return int8_obstacle(device, dtype, head_dim)
        if self.method == SPARSE_HINT:
            return sparse_obstacle(device, dtype, head_dim, rows)
        return f"H3 Pack does not know the attention {self.method!r}"


Hints = tuple[tuple[Hint, ...], ...]  # each block's, in its order of preference


def parse_hints(config: Any) -> tuple[Hint, ...]:
    """Reads one block's attention hints from their JSON: an object, or a list of objects."""
    entries = config if isinstance(config, list) else [config]
    return tuple(Hint(str(entry.get("attention")), float(entry.get("tau", 1.0))) for entry in entries)


def usable_hints(
    hints: Hints, device: torch.device, dtype: torch.dtype, head_dim: int, rows: int
) -> tuple[Hint | None, ...]:
    """Returns each block's first attention hint that can run here, or () if no block has such a hint."""
    distinct = {hint for of_block in hints for hint in of_block}
    usable = {hint for hint in distinct if not hint.obstacle(device, dtype, head_dim, rows)}
    if not usable:
        return ()
    return tuple(next((hint for hint in of_block if hint in usable), None) for of_block in hints)


def with_hints(runtime: Runtime, hints: Sequence[Hint | None]) -> Runtime:
    """Returns a runtime in which each block that has an attention hint uses that attention."""
    if not hints:
        return runtime
    current: Attend = runtime.attend

    def blocks(each: Iterable[nn.Module]) -> Iterator[nn.Module]:
        nonlocal current
        for index, block in enumerate(runtime.blocks(each)):
            hint = hints[index]
            current = runtime.attend if hint is None else hint.attend
            yield block

    return replace(runtime, blocks=blocks, attend=lambda query, key, value: current(query, key, value))
