"""The limit on how much of the text encoder may stay in RAM beside ComfyUI's own models."""

import sys
import weakref
from typing import Any

import comfy.model_management
import psutil

_RAM_FRACTION = 0.8
_SPARE = 4 << 30


class RamLimit:
    """A callable that returns how many bytes of RAM the text encoder may keep now.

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
    """Says whether any loaded model runs on ComfyUI's main device. Unloading skips CPU models beside a GPU."""
    kind = comfy.model_management.get_torch_device().type
    return any(patcher.load_device.type == kind for patcher in loaded)


def _is_idle() -> bool:
    """Says whether ComfyUI's queue is empty. Within a run it also unloads all models briefly, to make room."""
    servers = getattr(sys.modules.get("server"), "PromptServer", None)
    queue = getattr(getattr(servers, "instance", None), "prompt_queue", None)
    return queue is None or not queue.get_tasks_remaining()
