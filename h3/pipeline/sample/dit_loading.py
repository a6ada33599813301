"""Loads our DiT for a job: as much as fits on the device, the rest in RAM, and what is left in its file."""

from collections.abc import Collection
from functools import partial

import torch
from torch import nn

from ...base.memory import SPARE_BYTES, ram_budget
from ...base.reporting import no_progress
from ...models.linears import StreamedLinear
from ...models.working_memory import sampling_bytes, tuning_room
from ...weights.lora.applying import merge_in_place
from ...weights.lora.stack import LoraStack
from ...weights.parts import DiTPart, layer_bytes
from ...weights.residency import forward_bytes, streamed_blocks, streamed_layers, weight_budget
from ..context import Context
from ..forecast.work import loading_work
from . import tuning
from .denoiser import Job

_SLACK = SPARE_BYTES // 2  # free memory wavers, and a block more or less is not worth loading again


class LoadedDiT(nn.Module):
    """The loaded DiT with its LoRAs, which keeps at most `budget` bytes of weights on the device."""

    def __init__(self, context: Context, part: DiTPart, loras: LoraStack, merge: bool, budget: int) -> None:
        super().__init__()
        device, dtype = context.device, context.dtype
        self._part, self._loras, self._merge = part, loras, merge
        self._sizes = layer_bytes(part.build(dtype), part.weights)
        ram = _ram_budget(context)
        self.budget, self.room = budget, budget + ram
        self._streamed, self._on_disk = (streamed_layers(part, dtype, room) for room in (budget, self.room))
        if context.networks is not None and not self.blocks_on_disk:
            # The layers that run once for a clip are worth their RAM only if another clip may follow.
            unused = budget - self._resident_bytes
            if self._bytes_of(self._streamed) <= (unused if device.type == "cpu" else ram):
                self._on_disk = set()

        self.dit = part.load(device, dtype, context.watch("Loading the model"), self._streamed)
        self._keep_in_ram(context, self._streamed - self._on_disk)
        self.adapters = loras.load()
        if merge:
            self.adapters = merge_in_place(self.dit, self.adapters, torch.empty(0, device=device, dtype=dtype))

    @property
    def blocks_on_disk(self) -> int:
        return streamed_blocks(self._on_disk)

    @property
    def residency(self) -> str:
        depth, absent, on_disk = self.dit.config.depth, streamed_blocks(self._streamed), self.blocks_on_disk
        elsewhere = (absent - on_disk, "in RAM"), (on_disk, "read from the file")
        return ", ".join(
            [f"{depth - absent} of {depth} blocks resident", *(f"{n} {where}" for n, where in elsewhere if n)]
        )

    def move_off(self, context: Context, size: int) -> int:
        """Moves at least `size` bytes of weights off the device, if it has so many. Returns the bytes freed."""
        self.budget = max(0, self._resident_bytes - size)
        leaving = streamed_layers(self._part, context.dtype, self.budget) - self._streamed
        if context.networks is not None:
            context.networks.leave_ram(self._bytes_of(leaving))
        ram = _ram_budget(context)
        if context.ram_budget is not None:
            ram -= self._bytes_of(self._streamed - self._on_disk)
        weights = self._part.weights
        for name in sorted(leaving):
            shape = weights.shape(f"{name}.weight")
            self.dit.set_submodule(name, StreamedLinear(shape, partial(weights.matrix, name)))
            ram -= self._sizes[name]
            if ram < 0:
                self._on_disk.add(name)
        self._streamed |= leaving
        self._keep_in_ram(context, leaving - self._on_disk)
        if self._merge:
            self._merge_again(context, leaving)
        return self._bytes_of(leaving)

    @property
    def _resident_bytes(self) -> int:
        return self._bytes_of(self._sizes.keys() - self._streamed)

    def _bytes_of(self, layers: Collection[str]) -> int:
        return sum(self._sizes[name] for name in layers)

    def _keep_in_ram(self, context: Context, layers: Collection[str]) -> None:
        progress = context.watch("Loading the rest into RAM") if layers else no_progress
        for done, layer in enumerate(map(self.dit.get_submodule, sorted(layers)), start=1):
            assert isinstance(layer, StreamedLinear)
            layer.kept = layer.read()
            progress(done, len(layers))

    def _merge_again(self, context: Context, layers: Collection[str]) -> None:
        """Merges the LoRAs again into layers that were read from the file anew."""
        lost = [{name: whole[name] for name in whole if name in layers} for whole in self._loras.load()]
        left = merge_in_place(self.dit, lost, torch.empty(0, device=context.device, dtype=context.dtype))
        self.adapters = [
            {name: others[name] for name in others if name not in layers} | dict(own)
            for others, own in zip(self.adapters, left, strict=True)
        ]


def load_dit(
    context: Context, part: DiTPart, loras: LoraStack, merge: bool, job: Job, low_memory: bool
) -> LoadedDiT:
    """Loads the DiT for a job, or reuses the last job's if that suits this job's size too."""
    networks, sizes = context.networks, layer_bytes(part.build(context.dtype), part.weights)
    whole, rows = sum(sizes.values()), -(-max(job.rows, job.later_rows) // context.ranks.count)
    forward = part, rows, context.device, context.dtype, len(job.text.tags)
    in_every_step = whole - sum(sizes[name] for name in streamed_layers(part, context.dtype, whole))

    def budget(reclaimable: int = 0) -> int:
        if context.weight_budget is not None:
            return context.weight_budget
        return 0 if low_memory else max(0, context.per_rank(weight_budget(*forward)) + reclaimable)

    def for_tuning(available: int) -> int:
        """Returns how many bytes of the weights' GPU budget to leave free for trying larger, faster chunks."""
        if context.weight_budget is not None or not is_tuned(context, low_memory):
            return 0
        usual = sampling_bytes(part.config, rows, context.dtype.itemsize, len(job.text.tags))
        wanted = tuning_room(part.config, rows, context.dtype.itemsize, available + usual, in_every_step)
        return max(0, wanted - usual)

    def load() -> LoadedDiT:
        available = budget()
        narrowed = available - for_tuning(available)
        # No chunking is worth reading more of the model from its file at each step.
        fits_ram = in_every_step - narrowed <= _ram_budget(context)
        with context.timings.timing(loading_work(part, merge)):
            return LoadedDiT(context, part, loras, merge, narrowed if fits_ram else available)

    if networks is None:
        return load()
    key, working = (part, loras, merge, low_memory), forward_bytes(*forward)
    found = networks.find(LoadedDiT, key)
    kept = None if found is None else min(whole, found.budget)
    del found  # so that it can be dropped to make room
    networks.make_room(whole + working, LoadedDiT)
    available = budget(networks.resident_bytes(LoadedDiT))
    fitting, least = min(whole, available), min(whole, available - for_tuning(available))
    if kept is None or not least - _SLACK <= kept <= fitting + _SLACK:
        # If it does not all fit, what waits in RAM would push some of it out to its file.
        networks.clear(*([LoadedDiT] if fitting == whole else []))
    return networks.fetch(LoadedDiT, key, fitting + working, load)


def is_tuned(context: Context, low_memory: bool) -> bool:
    """Says whether a job times several chunk sizes to find the fastest.

    Jobs on several devices do not: they would have to agree, and gain little.
    """
    return tuning.can_tune(context.device) and not low_memory and context.ranks.count == 1


def _ram_budget(context: Context) -> int:
    """Returns the bytes of RAM that this rank may fill with weights, of those that its machine has."""
    whole = ram_budget(context.device) if context.ram_budget is None else context.ram_budget
    return whole // context.ranks.info.local_world_size
