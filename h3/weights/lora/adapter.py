"""Our in-memory form of a LoRA: a change for each layer that it touches, under the layer's native name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .patch import LowRank, Part, Patch, RowRun


@dataclass(frozen=True, eq=False)
class Update:
    """A plain LoRA's change to a layer: adds `scale` · `up` · `down` · x + `bias`. A bias alone has rank 0."""

    down: Tensor  # A: [rank, inputs]
    up: Tensor  # B: [outputs, rank], its rows in the layer's own order
    scale: float = 1.0
    bias: Tensor | None = None
    by_time: bool = False  # `down` has a column for each row of a pruned DiT's time table: see `pruned`

    @property
    def rank(self) -> int:
        return len(self.down)

    def times(self, strength: float) -> "Update":
        bias = None if self.bias is None else self.bias.float() * strength
        return replace(self, scale=self.scale * strength, bias=bias)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Update":
        bias = None if self.bias is None else change(self.bias)
        return replace(self, down=change(self.down), up=change(self.up), bias=bias)

    def to(self, like: Tensor) -> "Update":
        return self.mapped(lambda tensor: tensor.to(like))

    def as_patch(self) -> Patch:
        rows = slice(0, len(self.up))
        return Patch((Part((RowRun(rows, rows),), LowRank(self.up, self.down), self.scale, bias=self.bias),))


@dataclass(frozen=True, eq=False)
class StoredUpdate:
    """A plain LoRA's change to a layer, with no bias, that stays in its file and is read for each use."""

    source: str  # a digest of the file and of how it is read
    rank: int
    read: Callable[[], Update] = field(compare=False)
    strength: float = 1.0

    def times(self, strength: float) -> "StoredUpdate":
        return replace(self, strength=self.strength * strength)

    def load(self) -> Update:
        return self.read().times(self.strength)

    def merge_into(self, weight: Tensor) -> Tensor:
        return self.load().as_patch().merge_into(weight)


Loaded = Update | Patch
Change = Loaded | StoredUpdate
Adapter = Mapping[str, Change]


def loaded(change: Change) -> Loaded:
    return change.load() if isinstance(change, StoredUpdate) else change


def widest_rank(adapters: Iterable[Adapter]) -> int:
    """Adds up each LoRA's largest rank. Only plain LoRAs have one."""
    total = 0
    for adapter in adapters:
        ranks = [change.rank for change in adapter.values() if not isinstance(change, Patch)]
        total += max(ranks, default=0)
    return total


def comfy_tensors(adapter: Adapter) -> dict[str, Tensor]:
    """Returns a LoRA's tensors under ComfyUI's key names, which every H3 tool reads."""
    tensors = {}
    for layer, update in adapter.items():
        if not isinstance(update, Update) or update.by_time:
            raise ValueError(f"The change to {layer} is no plain LoRA")
        name = f"diffusion_model.{layer}"
        if update.rank:
            tensors[f"{name}.lora_A.weight"] = update.down
            tensors[f"{name}.lora_B.weight"] = update.up
            tensors[f"{name}.alpha"] = torch.tensor(update.scale * update.rank, dtype=torch.float32)
        if update.bias is not None:
            tensors[f"{name}.diff_b"] = update.bias
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
