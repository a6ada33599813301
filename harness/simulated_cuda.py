"""A CUDA card that has shapes and no numbers, so that full-size work runs in seconds on any machine.

Its tensors are PyTorch's fake ones, which check devices and shapes. The CPU's stay real, and whatever comes
back from the card is zeros. comfy-kitchen's own Python runs, down to `kernel_contracts`.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.quant import encodings, gguf_blocks, quantised
from comfyui_h3.h3.weights.stored import Weights
from comfyui_h3.h3.weights.tensor_files import StoredTensor

from .kernel_contracts import ATTENTION, OTHER, PRODUCTS, ContractError, Kernels, scaled_mm_mxfp8
from .meter import FusedKernels

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_KINDS = dict.fromkeys([aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.convolution], PRODUCTS)
_KINDS[aten._scaled_dot_product_flash_attention] = ATTENTION
_MAKING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
_COPYING = {aten._to_copy, aten.copy_}
_BYTES_PER_MILLISECOND = 1e9  # only so that work which moves more takes longer
_UNREAD_BYTES = 1 << 20  # larger tensors are never read from their file, whose pages then cost no RAM


@dataclass
class Tally:
    moved: Counter[str] = field(default_factory=Counter)  # bytes read and written on the card, by kind
    calls: Counter[str] = field(default_factory=Counter)  # of comfy-kitchen's kernels, and PyTorch's attention
    hidden_bytes: int = 0  # came to the card from pinned memory, on a second stream
    exposed_bytes: int = 0  # came in any other way, while compute waited
    peak_bytes: int = 0  # above what the card held at the start


class Event(NamedTuple):
    stream: "Stream"
    clock: int

    def synchronize(self) -> None:
        """No time passes here."""


class Stream:
    """Knows which of the other streams' work it has waited for."""

    cuda_stream, device = 0, CUDA

    def __init__(self, device: object = None) -> None:
        self.clock, self.waited = 0, Counter()

    def record_event(self) -> Event:
        return Event(self, self.clock)

    def wait_event(self, event: Event) -> None:
        self.waited[event.stream] = max(self.waited[event.stream], event.clock)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def is_after(self, event: Event) -> bool:
        return event.stream is self or self.waited[event.stream] >= event.clock


class TimedEvent:
    """Stands for `torch.cuda.Event`. Its times are calculated from the bytes that the card has moved."""

    def __init__(self, card: "Card", enable_timing: bool = False, blocking: bool = False) -> None:
        self._card, self._is_timed, self._moved_bytes = card, enable_timing, None

    def record(self, stream: Stream | None = None) -> None:
        self.stream, self.clock = (stream or self._card.stream).record_event()
        self._moved_bytes = self._card.moved_bytes

    def synchronize(self) -> None:
        """Returns at once, since all work here is done as it is launched."""

    def elapsed_time(self, end: "TimedEvent") -> float:
        if not all(event._is_timed and event._moved_bytes is not None for event in (self, end)):
            raise ContractError("both events must be recorded, and made with enable_timing=True")
        return (end._moved_bytes - self._moved_bytes) / _BYTES_PER_MILLISECOND


class Card(TorchDispatchMode):
    def __init__(self, memory_bytes: int) -> None:
        super().__init__()
        self.memory_bytes, self.live_bytes, self.start_bytes = memory_bytes, 0, 0
        self.tally, self.stream = Tally(), Stream()
        self.moved_bytes = 0  # by the computing stream, over all tallies
        self.fraction = 1.0  # of its memory, that may be used
        self.compute, self.races = self.stream, []
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._last_use: dict[int, Event] = {}  # by storage
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def count(self) -> Tally:
        """Starts a new tally."""
        self.tally, self.start_bytes = Tally(), self.live_bytes
        return self.tally

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        target = kwargs.get("device")
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if (
            not any(isinstance(tensor, FakeTensor) for tensor in given)
            and getattr(target, "type", "") != "cuda"
        ):
            return func(*args, **kwargs)
        if func.overloadpacket is aten._to_copy and target is not None and target.type == "cpu":
            return _zeros(args[0].shape, kwargs.get("dtype") or args[0].dtype)
        if func.overloadpacket is aten.copy_ and not isinstance(args[0], FakeTensor):
            return args[0].zero_()
        if func.overloadpacket is aten._local_scalar_dense:
            return 0
        with self._fake:
            fake_args, fake_kwargs = tree_map_only(Tensor, _as_fake, (args, kwargs))
            result = func(*fake_args, **fake_kwargs)
        # Its weak references would stop `Module.cpu` from swapping a weight.
        self._fake.fake_tensor_converter.tensor_memo.clear()
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for tensor in made:
            self._track(tensor)
        if not func.is_view and func.overloadpacket not in _MAKING:
            self._count(func, given, made, kwargs)
        return result

    def launch(self, name: str | None, kind: str, tensors: list[Tensor]) -> None:
        self.stream.clock += 1
        self.tally.calls.update([name] if name else [])
        for tensor in tensors:
            size = _distinct_bytes(tensor)
            self.tally.moved[kind] += size
            if self.stream is self.compute:
                self.moved_bytes += size
            storage = id(tensor.untyped_storage())
            if not self.stream.is_after(self._last_use[storage]):
                raise ContractError("a tensor was used while another stream may still be using its memory")
            self._last_use[storage] = self.stream.record_event()

    def pin(self, tensor: Tensor) -> Tensor:
        self._pinned.add((pinned := torch.empty_like(tensor)).untyped_storage())
        return pinned

    @contextmanager
    def on_stream(self, stream: Stream) -> Iterator[None]:
        with patch.object(self, "stream", stream):
            yield

    def _count(self, func, given: list[Tensor], made: list[Tensor], kwargs: dict) -> None:
        on_card = [tensor for tensor in given if tensor.is_cuda and tensor is not kwargs.get("out")]
        if func.overloadpacket in _COPYING and not given[-1].is_cuda:
            is_hidden = self.stream is not self.compute and given[-1].untyped_storage() in self._pinned
            self.tally.hidden_bytes += given[-1].nbytes if is_hidden else 0
            self.tally.exposed_bytes += 0 if is_hidden else given[-1].nbytes
            return self.launch(None, "transfers", made)
        kind = _KINDS.get(func.overloadpacket, OTHER)
        read = on_card[1:] if func.overloadpacket is aten.copy_ else on_card
        self.launch(
            "sdpa" if kind == ATTENTION else None, kind, read + made[: 1 if kind == ATTENTION else None]
        )

    def _track(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) in self._last_use:
            return
        self.stream.clock += 1  # until now, its memory may have been another tensor's
        self._last_use[id(storage)] = self.stream.record_event()
        self.live_bytes += storage.nbytes()
        self.tally.peak_bytes = max(self.tally.peak_bytes, self.live_bytes - self.start_bytes)
        weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        if self.live_bytes > self.fraction * self.memory_bytes:
            raise torch.OutOfMemoryError("The simulated card is out of memory.")

    def _free(self, storage: int, size: int) -> None:
        self.live_bytes -= size
        if not self.compute.is_after(self._last_use.pop(storage)):
            self.races.append(f"{size:,} bytes were freed while another stream may still be writing them")


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Makes zeros on the CPU. NumPy's large ones take no RAM until they are written to."""
    if shape.numel() < _UNREAD_BYTES:
        return torch.zeros(shape, dtype=dtype)
    return torch.from_numpy(np.zeros(shape.numel() * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def _as_fake(tensor: Tensor) -> Tensor:
    if isinstance(tensor, FakeTensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast reads the same few again and again."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return min(tensor.numel(), span) * tensor.itemsize


@contextmanager
def simulated_card(gigabytes: float = 1e3, capability: tuple[int, int] = (8, 9)) -> Iterator[Card]:
    card = Card(int(gigabytes * 1e9))
    with FakeTensorMode():  # which, where there is no card, installs a device guard that needs no driver
        pass
    with ExitStack() as stack:
        # `torch.tensor` then builds on the CPU, and moves the result as any other.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        for patcher in *_torch_patches(card, capability), *_kitchen_patches(card, capability):
            stack.enter_context(patcher)
        with torch.no_grad(), FusedKernels(), card:
            yield card
    if card.races:
        raise ContractError(card.races[0])


def _torch_patches(card: Card, capability: tuple[int, int]) -> list:
    major, minor = capability
    memory = {"shared_memory_per_block": 48 << 10, "total_memory": card.memory_bytes}
    memory["shared_memory_per_block_optin"] = (99 if major >= 8 else 64) << 10
    names = {"name": "simulated", "uuid": "00000000-0000-0000-0000-000000000000"}
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=70, **names, **memory)
    answers = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "device": lambda device: nullcontext(),
        "get_device_capability": lambda device=None: capability,
        "get_device_properties": lambda device=None: properties,
        "get_device_name": lambda device=None: properties.name,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
        "mem_get_info": lambda device=None: (card.memory_bytes - card.live_bytes, card.memory_bytes),
        "memory_reserved": lambda device=None: card.live_bytes,
        "memory_allocated": lambda device=None: card.live_bytes,
        "max_memory_allocated": lambda device=None: card.start_bytes + card.tally.peak_bytes,
        "reset_peak_memory_stats": lambda device=None: card.count(),
        "set_per_process_memory_fraction": lambda fraction: setattr(card, "fraction", fraction),
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: None,
        "Event": partial(TimedEvent, card),
        "Stream": Stream,
        "current_stream": lambda device=None: card.stream,
        "stream": card.on_stream,
    }
    if not torch.cuda.is_available():
        answers["_lazy_init"] = lambda: None
    read, generator = StoredTensor.read, torch.Generator

    readers = Weights.read, Weights.plain, Weights.quantised_tensors  # which have it as a default
    tables = (quantised, "_hadamard"), (encodings, "_byte_values"), (gguf_blocks, "_iq4_table")

    def read_small(stored: StoredTensor) -> Tensor:
        return read(stored) if stored.size < _UNREAD_BYTES else torch.empty_like(stored.meta(), device="cpu")

    return [
        patch.multiple(torch.cuda, **answers),
        patch("torch._subclasses.fake_tensor.init_gpu_context", lambda device: None, create=True),
        patch.object(torch.version, "cuda", "13.0"),
        patch.object(torch, "Generator", lambda device="cpu": generator("cpu")),
        patch.object(Tensor, "pin_memory", lambda tensor: card.pin(tensor)),
        patch.object(FakeTensor, "data_ptr", lambda tensor: tensor.storage_offset() * tensor.itemsize),
        patch.object(torch.UntypedStorage, "data_ptr", lambda storage: id(storage)),
        patch.object(StoredTensor, "read", read_small),
        *(patch.object(method, "__defaults__", (read_small,)) for method in readers),
        # What these remember of one card must not reach another.
        patch.object(kitchen, "_verdicts", {}),
        *(patch.object(owner, name, cache(getattr(owner, name).__wrapped__)) for owner, name in tables),
    ]


def _mxfp8_product(card: Card) -> Callable[..., Tensor]:
    def product(*arguments) -> Tensor:
        result, operands = scaled_mm_mxfp8(*arguments)
        card.launch("scaled_mm_mxfp8", PRODUCTS, operands)
        return result

    return product


def _kitchen_patches(card: Card, capability: tuple[int, int]) -> list:
    if kitchen.version() is None:
        return []
    from comfy_kitchen import registry
    from comfy_kitchen.backends import cuda
    from torch._library.custom_ops import OPDEFS

    rules = cuda._build_constraints()
    # Called directly: as operators, they would answer a fake tensor without running their wrappers.
    prefix = "comfy_kitchen::"
    operators = {
        name.removeprefix(prefix): op._init_fn for name, op in OPDEFS.items() if name.startswith(prefix)
    }
    caches = {name: {} for name, value in vars(cuda).items() if name.endswith("_cache") and type(value) is dict}
    return [
        patch.multiple(torch.ops.comfy_kitchen, **operators),
        patch.multiple(cuda, _C=Kernels(cuda._C, card.launch), _wrap_for_dlpack=lambda tensor: tensor),
        patch.multiple(cuda, _empty_cuda_tensors={}, **caches),
        # That product is PyTorch's own on every device.
        patch.object(torch.ops.comfy_kitchen, "scaled_mm_mxfp8", _mxfp8_product(card)),
        # The only backend, so that what the compiled kernels would refuse is an error here, and not just slow.
        patch.multiple(registry, _priority=["cuda"], _disabled=set(), _backends={"cuda": cuda}),
        patch.dict(registry._capabilities, cuda=set(rules)),
        patch.dict(registry._constraints, {("cuda", name): rule for name, rule in rules.items()}),
        patch.dict(vars(registry), _compute_capability=capability),
    ]
