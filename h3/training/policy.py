"""The DiT with the LoRA that is being trained. The one copy both samples and learns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..geometry import ClipShape
from ..latents import Condition, Latents
from ..lora.adapter import Adapter
from ..lora.applying import with_loras
from ..models.adaln_tables import step_runtimes
from ..models.dit import DiT, Text
from ..models.dit_block import Stream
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
        self._runtime_at = step_runtimes(dit, Runtime(fuse=False), self.schedule, device)

    @torch.no_grad()
    def prompt(self, text: Text, conditions: Sequence[Condition], shape: ClipShape) -> Prompt:
        """The LoRA leaves the text refiner alone, so its result serves every forward."""
        states = self.dit.refine_text(text.states.to(self.device, self.dit.dtype), Runtime())
        return Prompt(Text(states, text.tags), conditions, shape)

    def velocity(
        self, latents: Latents, sigmas: Sigmas, text: Text, noised: Sequence[Condition], with_lora: bool = True
    ) -> Latents:
        runtime = self._runtime_at(sigmas)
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

    def forward(self, *inputs: Any) -> Stream:
        return checkpoint(self.block, *inputs, use_reentrant=False, preserve_rng_state=False)


def _recomputed(blocks: Iterable[nn.Module]) -> Iterable[nn.Module]:
    return map(_Recomputed, blocks)
