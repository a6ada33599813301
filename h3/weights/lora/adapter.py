"""Our in-memory form of a LoRA: a change for each layer that it touches, under the layer's native name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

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


Change = Update | Patch
Adapter = Mapping[str, Change]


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
