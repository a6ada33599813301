"""The DiT with the LoRA that is being trained. The one copy both samples and learns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..geometry import ClipShape
from ..latents import Condition, Latents
from ..lora.adapter import Adapter
from ..lora.branch import with_loras
from ..models.adaln_tables import AdaLNTables
from ..models.dit import DiT, DiTConfig, Text
from ..models.runtime import Runtime
from ..recipe import Recipe
from ..schedule import Sigmas


@dataclass(frozen=True, eq=False)
class Prompt:
    """A row of the dataset as the DiT takes it."""

    text: Text  # refined
    conditions: Sequence[Condition]  # not yet noised
    shape: ClipShape


class Policy:
    def __init__(self, dit: DiT, adapter: Adapter, recipe: Recipe, device: torch.device) -> None:
        self.dit, self.adapter, self.recipe, self.device = dit, adapter, recipe, device
        self.schedule = recipe.schedule()
        self._tables = None if dit.config.is_pruned else AdaLNTables(dit, Runtime(), self.schedule[:-1], device)

    @torch.no_grad()
    def prompt(self, text: Text, conditions: Sequence[Condition], shape: ClipShape) -> Prompt:
        """The LoRA leaves the text refiner alone, so its result serves every forward."""
        states = self.dit.refine_text(text.states.to(self.device, self.dit.dtype), Runtime())
        return Prompt(Text(states, text.tags), conditions, shape)

    def velocity(
        self, latents: Latents, sigmas: Sigmas, text: Text, noised: Sequence[Condition], with_lora: bool = True
    ) -> Latents:
        runtime = Runtime() if self._tables is None else self._tables.runtime(sigmas)
        if with_lora:
            runtime = replace(runtime, hold=with_loras(runtime.hold, self.dit, [self.adapter]))
        if torch.is_grad_enabled():
            runtime = replace(runtime, blocks=_recomputed)
        return self.dit(latents, sigmas, text, noised, runtime)


class _Recomputed(nn.Module):
    """Keeps only a block's input for backward, which runs the block again and so holds its weights again."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Any) -> Tensor:
        return checkpoint(self.block, *inputs, use_reentrant=False, preserve_rng_state=False)


def _recomputed(blocks: Iterable[nn.Module]) -> Iterable[nn.Module]:
    return map(_Recomputed, blocks)


def replay_bytes(config: DiTConfig, rows: int, value_bytes: int) -> int:
    """One forward and backward: the input of every block, and all of one block's work and weights."""
    block = config.block
    inner = block.heads * block.head_dim
    work = 6 * block.width + 8 * inner + 4 * block.mlp_width
    weights = block.width * (7 * inner + 3 * block.mlp_width)  # each group of heads copies its rows of QKV
    return (rows * (config.depth * block.width + work) + weights) * value_bytes
