"""Peak working memory and FLOPs of code on the meta device, where production sizes cost nothing.

Attention and RMSNorm count by their outputs only, since accelerators have fused kernels for both.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


class Cost(NamedTuple):
    peak_bytes: int  # of the storages that the work made; its weights and inputs are not among them
    flops: int  # in matrix products, convolutions and attention


def measure(work: Callable[[], object], *, grad: bool = False) -> Cost:
    with (
        torch.set_grad_enabled(grad),
        FusedKernels(),
        FlopCounterMode(display=False) as counter,
        LiveStorages() as live,
    ):
        work()
    return Cost(live.peak_bytes, counter.get_total_flops())


class LiveStorages(TorchDispatchMode):
    """Sums the meta storages that were made inside it and are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:  # else a view, or work in place
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _storages(values: object) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta)
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    assert attn_mask is None, "flash attention takes no mask"
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal)[0]


def _rms_norm(input, normalized_shape, weight=None, eps=None):
    return input * (1 if weight is None else weight)


class FusedKernels(TorchFunctionMode):
    """The meta device would spell these out step by step, the whole rows × rows matrix included."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        fused = {F.scaled_dot_product_attention: _attention, F.rms_norm: _rms_norm, torch.rms_norm: _rms_norm}
        return fused.get(func, func)(*args, **(kwargs or {}))
