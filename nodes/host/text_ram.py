"""How much of the text encoder may stay in RAM beside the host's own models."""

import sys
import weakref
from typing import Any

import comfy.model_management
import psutil

_RAM_FRACTION = 0.8
_SPARE = 4 << 30


class RamLimit:
    """Called, this gives the bytes that the text encoder may keep now.

    The host maps its models' files, and the system counts those pages as free. So the free RAM alone would
    let the text encoder push the DiT out to its file.
    """

    def __init__(self) -> None:
        # A model that has left the device still waits in RAM, for as long as it exists.
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __call__(self) -> float:
        loaded = [patcher for patcher in comfy.model_management.loaded_models() if patcher is not None]
        for patcher in loaded:
            self._sizes[patcher.model] = patcher.model_size()
        if _is_idle() and not _any_on_the_device(loaded):  # the user unloaded the models
            return 0
        return psutil.virtual_memory().total * _RAM_FRACTION - _SPARE - sum(self._sizes.values())


def _any_on_the_device(loaded: list[Any]) -> bool:
    """Unloading passes over a model that runs on the CPU of a machine with a card."""
    kind = comfy.model_management.get_torch_device().type
    return any(patcher.load_device.type == kind for patcher in loaded)


def _is_idle() -> bool:
    """Within a run, the host also unloads every model for a moment, to make room for the next."""
    servers = getattr(sys.modules.get("server"), "PromptServer", None)
    queue = getattr(getattr(servers, "instance", None), "prompt_queue", None)
    return queue is None or not queue.get_tasks_remaining()
