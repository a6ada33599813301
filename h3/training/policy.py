"""The DiT with the LoRA that is being trained. The one copy both samples and learns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..diffusion.geometry import ClipShape
from ..diffusion.latents import Condition, Latents
from ..diffusion.schedule import SamplerSettings, Sigmas
from ..models.dit.block import MATRICES, Stream
from ..models.dit.network import DiT, Text, step_runtimes
from ..models.prefetch import matrix_layers, prefetch_streamed, with_prefetcher
from ..models.runtime import SHORT_CHUNK, Runtime
from ..weights.lora.adapter import Adapter
from ..weights.lora.applying import with_loras


@dataclass(frozen=True, eq=False)
class Prompt:
    """A dataset row encoded for the DiT: its text, its conditions and the shape of its clip."""

    text: Text  # refined
    conditions: Sequence[Condition]  # not yet noised
    shape: ClipShape


class Policy:
    def __init__(
        self,
        dit: DiT,
        adapter: Adapter,
        sampler: SamplerSettings,
        device: torch.device,
        is_alone: bool = True,
        offload: bool = False,
        levels: Sequence[Sigmas] = (),
        stop_if_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """Readies the DiT and its LoRA for sampling and training.

        `levels` are any noise levels that it will run at besides the sampler's, in their order.
        """
        self.dit, self.adapter, self.sampler, self.device = dit, adapter, sampler, device
        self.is_alone = is_alone  # else other ranks may be waiting in the same forward
        self.schedule, self.offload = sampler.schedule(), offload
        weights = prefetch_streamed(matrix_layers(dit), device, len(MATRICES))
        blocks = partial(_cancellable, stop_if_cancelled)
        runtime = with_prefetcher(Runtime(chunk_rows=SHORT_CHUNK, fuse=False, blocks=blocks), weights)
        self._runtime_at = step_runtimes(dit, runtime, [*levels, *self.schedule], device)

    @torch.no_grad()
    def prompt(self, text: Text, conditions: Sequence[Condition], shape: ClipShape) -> Prompt:
        """Runs a prompt through the text refiner once for all forwards, since the LoRA leaves that alone."""
        states = self.dit.refine_text(text.states.to(self.device, self.dit.dtype), Runtime())
        return Prompt(Text(states, text.tags), conditions, shape)

    def velocity(
        self,
        latents: Latents,
        sigmas: Sigmas,
        text: Text,
        noised: Sequence[Condition],
        with_lora: bool = True,
        low_memory: bool = False,
    ) -> Latents:
        runtime = replace(self._runtime_at(sigmas), low_memory=low_memory)
        if with_lora:
            runtime = replace(runtime, prepare=with_loras(runtime.prepare, self.dit, [self.adapter]))
        if torch.is_grad_enabled():
            blocks = runtime.blocks
            runtime = replace(runtime, blocks=lambda each: _recomputed(blocks(each), self.offload))
        return self.dit(latents, sigmas, text, noised, runtime)


def _cancellable(stop_if_cancelled: Callable[[], None], blocks: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for block in blocks:
        stop_if_cancelled()  # a sample can take minutes
        yield block


def _recomputed(blocks: Iterable[nn.Module], offload: bool) -> Iterable[Any]:
    """Puts blocks under gradient checkpointing, which keeps only their inputs for backward.

    Backward runs each block again, and so prepares its weights again.
    """

    def run(block: nn.Module, stream: Stream, *others: Any) -> Stream:
        def forward(*chunks: Tensor) -> Stream:
            return block(list(chunks), *others)

        # The hooks see only the tensors that are themselves arguments of the checkpoint.
        device = stream[0].device
        with saved_tensors_hooks(_to_ram, lambda kept: kept.to(device)) if offload else nullcontext():
            return checkpoint(forward, *stream, use_reentrant=False, preserve_rng_state=False)

    return (partial(run, block) for block in blocks)


def _to_ram(tensor: Tensor) -> Tensor:
    """Moves an activation to RAM, unpinned, since Windows lets a program pin half of the RAM at most."""
    return tensor.detach().cpu()
