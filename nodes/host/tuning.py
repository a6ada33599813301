"""Tuning our network's chunks under the host, which decides what stays on the card."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...h3.models.runtime import Runtime, is_intercepted
from ...h3.models.sampling_memory import tuning_room
from ...h3.pipeline import tuning
from ...h3.pipeline.speed import EXACT
from ...h3.weights.parts import DiTPart, network_bytes
from .attention import ATTEND, ATTENTION_NAME, HINTS, OVERRIDE, unhinted
from .layers import format_of
from .storage import open_store
from .watching import log


class HostTuning:
    """Asks the host for the room that wider chunkings need, and times them in any sampler."""

    def __init__(self, part: DiTPart) -> None:
        self._part, self._tuner = part, tuning.Tuner(part.config, open_store(log))
        self.free_bytes = 0  # once the host had loaded the model, with what dynamic VRAM would give up
        self._is_in_use = False

    @property
    def summary(self) -> str | None:
        return self._tuner.summary if self._is_in_use else None

    def wanted_bytes(self, rows: int, dtype: torch.dtype) -> int:
        """The working memory that the widest chunking worth trying takes, or 0."""
        device = comfy.model_management.get_torch_device()
        if not tuning.can_tune(device):
            return 0
        total = comfy.model_management.get_total_memory(device)
        capacity = int(total - comfy.model_management.minimum_inference_memory())
        return tuning_room(self._part.config, rows, dtype.itemsize, capacity, self._weight_bytes)

    def tuned(
        self, network: Any, runtime: Runtime, rows: int, like: Tensor, options: Mapping[str, Any], merge: bool
    ) -> Runtime:
        """The runtime of one forward, with tuned blocks where they can be."""
        # Another pack's code may count its calls, and a check runs a block twice.
        is_overridden = ATTEND not in options and options.get(OVERRIDE, unhinted) is not unhinted
        is_patched = is_overridden or any(map(is_intercepted, network.blocks.modules()))
        self._is_in_use = tuning.can_tune(like.device) and not is_patched
        if not self._is_in_use:
            return runtime

        def form_of(name: str) -> object:
            layer = network.get_submodule(name)
            return format_of(layer), bool(layer.weight_function)

        work = tuning.block_work(self._part.config, form_of, network.adapters(), merge, options[HINTS])
        room = min(self.free_bytes, self.wanted_bytes(rows, like.dtype))
        return self._tuner.tuned(runtime, room, work, options.get(ATTENTION_NAME, EXACT))

    @cached_property
    def _weight_bytes(self) -> int:
        return network_bytes(self._part.build(torch.bfloat16), self._part.weights)
