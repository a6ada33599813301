"""A cache of the text encoder's weights as they are stored, in RAM that nothing else wants.

They only spare the next prompt a read of the file, so they give way to anything else. A thread watches the
free RAM while any are kept, since neither another program nor ComfyUI says when it needs more.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from ...base.memory import free_bytes, trim_heap
from ..linears import Matrix
from .qwen_network import WeightSource

_LEAST_SPARE = 4 << 30
_SPARE_SHARE = 1 / 8  # of all RAM; ComfyUI starts to drop its cached results at a tenth
_WATCH_SECONDS = 0.5

Weight = TypeVar("Weight", Tensor, Matrix)

# Pipelines or loaders on one file, such as H3's and H3-Image's, hold the same tensors and not a copy each.
_CACHES: "weakref.WeakSet[KeptWeights]" = weakref.WeakSet()
_CACHES_LOCK = threading.Lock()


def spare_ram() -> int:
    """Returns the bytes of RAM that can be taken without crowding anything; negative when RAM is short."""
    reserve = max(_LEAST_SPARE, int(psutil.virtual_memory().total * _SPARE_SHARE))
    return free_bytes(torch.device("cpu")) - reserve


def stored_bytes(weight: Tensor | Matrix) -> int:
    if isinstance(weight, Tensor):
        return weight.nbytes
    tensors = [weight.weight] if isinstance(weight.weight, Tensor) else weight.weight.tensors.values()
    return sum(tensor.nbytes for tensor in tensors) + (0 if weight.bias is None else weight.bias.nbytes)


class KeptWeights:
    """A RAM cache of as many of one file's weights as fit, up to `limit()` bytes. The rest are read again."""

    def __init__(self, limit: Callable[[], float] = lambda: math.inf) -> None:
        self._limit = limit
        self._source: WeightSource | None = None
        self._weights: dict[str, Any] = {}
        self._lock = threading.RLock()  # a collection within it may finalise the owner, which releases
        self._is_watched = False
        self.nbytes = 0
        with _CACHES_LOCK:
            _CACHES.add(self)

    def over(self, source: WeightSource) -> WeightSource:
        """Wraps a weight source so that it reads through the cache. Another file's weights are dropped."""
        if source is not self._source:
            self.release()
            self._source = source
        return SimpleNamespace(
            plain=lambda name: self.fetch(name, source.plain),
            matrix=lambda layer: self.fetch(layer, source.matrix),
            read_row=source.read_row,
        )

    def fetch(self, name: str, read: Callable[[str], Weight]) -> Weight:
        weight = self._weights.get(name)
        if weight is not None:
            return weight
        weight = self._held_elsewhere(name)
        if weight is None:
            weight = read(name)
        size = stored_bytes(weight)
        with self._lock:
            if name not in self._weights and self.nbytes + size <= self._limit() and size <= spare_ram():
                self._weights[name] = weight
                self.nbytes += size
                self._watch()
        return weight

    def give_way(self, needed: float = 0) -> None:
        """Drops cached weights until the rest are within their limit, and `needed` more bytes fit in RAM."""
        with self._lock:
            before = self.nbytes
            while self._weights and (self.nbytes > self._limit() or spare_ram() < needed):
                self.nbytes -= stored_bytes(self._weights.popitem()[1])
            if self.nbytes < before:
                trim_heap()

    def release(self) -> None:
        self.give_way(math.inf)

    def _held_elsewhere(self, name: str) -> Any:
        """Returns a weight of this file that another cache holds, or None."""
        identity = getattr(self._source, "identity", None)
        with _CACHES_LOCK:
            caches = list(_CACHES) if identity else []
        for cache in caches:
            weight = cache._weights.get(name)
            if weight is not None and getattr(cache._source, "identity", None) == identity:
                return weight
        return None

    def _watch(self) -> None:
        if not self._is_watched:
            self._is_watched = True
            arguments = (weakref.WeakMethod(self._look),)  # so that the weights go when their owner does
            threading.Thread(target=_keep_looking, args=arguments, name="h3-kept-weights", daemon=True).start()

    def _look(self) -> bool:
        """Drops cached weights if RAM is short, and says whether any are left to watch."""
        self.give_way()
        with self._lock:
            self._is_watched = bool(self._weights)
            return self._is_watched


def _keep_looking(method: "weakref.WeakMethod[Callable[[], bool]]") -> None:
    while True:
        time.sleep(_WATCH_SECONDS)
        look = method()
        if look is None or not look():
            return
        del look
