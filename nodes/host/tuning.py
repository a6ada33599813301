"""Tuning our network's chunk sizes under ComfyUI, which decides what stays on the GPU."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ...h3.diffusion.schedule import EXACT
from ...h3.models.runtime import Runtime, is_intercepted
from ...h3.models.working_memory import lora_bytes, tuning_room
from ...h3.pipeline.sample import tuning
from ...h3.weights.lora.adapter import widest_rank
from ...h3.weights.parts import DiTPart, network_bytes
from .attention import ATTEND, ATTENTION_NAME, HINTS, OVERRIDE, unhinted
from .layers import format_of
from .storage import open_store
from .watching import log

# Where the host keeps what changes a layer's tensors at each use.
_PATCHES = "weight_function", "bias_function", "weight_lowvram_function", "bias_lowvram_function"


class HostTuning:
    """A tuner that asks ComfyUI for the room that wider chunkings need, and times them in any sampler.

    A check runs a block twice, so a patched model is left alone. Another pack's code may count its calls,
    and dynamic VRAM patches a fetched weight in place, which would then get its LoRA twice.
    """

    def __init__(self, part: DiTPart) -> None:
        self._part, self._tuner = part, tuning.Tuner(part.config, open_store(log))
        self._capacity = 0  # of the card, for this model and its work. It is 0 if there will be no tuning
        self._free_bytes = 0
        self._has_run = False
        self._works: dict[object, str | None] = {}  # the results of `block_work` in this sampling run

    @property
    def summary(self) -> str | None:
        return self._tuner.summary if self._has_run else None

    def before_loading(self, patcher: Any) -> None:
        """Measures the GPU memory open to tuning as a sampler starts, less what other programs hold."""
        self._capacity, self._has_run, self._works = 0, False, {}
        device = patcher.load_device
        is_overridden = OVERRIDE in patcher.model_options["transformer_options"]
        if tuning.can_tune(device) and not (patcher.patches or is_overridden):
            host = comfy.model_management
            loaded = filter(None, host.loaded_models())  # one that was just let go is still listed
            held = sum(model.loaded_size() for model in loaded if model.load_device == device)
            self._capacity = int(host.get_free_memory(device) + held - host.minimum_inference_memory())

    def after_loading(self, patcher: Any) -> None:
        if self._capacity:  # the patcher's figure includes what dynamic VRAM would give up
            self._free_bytes = int(patcher.get_free_memory(patcher.load_device))

    def wanted_bytes(self, rows: int, dtype: torch.dtype) -> int:
        """Returns the GPU memory to ask for to try the largest useful chunks, or 0 without tuning."""
        if not self._capacity:
            return 0
        return tuning_room(self._part.config, rows, dtype.itemsize, self._capacity, self._weight_bytes)

    def tuned(
        self, network: Any, runtime: Runtime, rows: int, like: Tensor, options: Mapping[str, Any], merge: bool
    ) -> Runtime:
        """Returns the runtime of one forward, with the blocks' chunking tuned where it can be."""
        is_overridden = ATTEND not in options and options.get(OVERRIDE, unhinted) is not unhinted
        if not self._capacity or is_overridden or any(map(_is_patched, network.blocks.modules())):
            return runtime

        def layer_format(name: str) -> object:
            return format_of(network.get_submodule(name))

        self._has_run = True
        adapters, hints = network.adapters(), options[HINTS]
        key = tuple(map(id, adapters)), merge, hints  # the LoRAs themselves would be kept in memory
        if key not in self._works:
            self._works[key] = tuning.block_work(self._part.config, layer_format, adapters, merge, hints)
        for_loras = lora_bytes(self._part.config, rows, like.itemsize, widest_rank(adapters))
        room = min(self._free_bytes - for_loras, self.wanted_bytes(rows, like.dtype))
        attention, steps = options.get(ATTENTION_NAME, EXACT), len(options.get("sample_sigmas", ())) - 1
        return self._tuner.tuned(runtime, room, self._works[key], attention, steps)

    @cached_property
    def _weight_bytes(self) -> int:
        return network_bytes(self._part.build(torch.bfloat16), self._part.weights)


def _is_patched(layer: nn.Module) -> bool:
    return is_intercepted(layer) or any(getattr(layer, name, None) for name in _PATCHES)
