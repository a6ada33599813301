"""Loading our DiT for a job: as much as fits on the device, the rest in RAM, and what is left in its file."""

import torch
from torch import nn

from ..base.memory import SPARE_BYTES, ram_budget
from ..base.progress import no_progress
from ..models.linears import StreamedLinear
from ..weights.lora.applying import merge_in_place
from ..weights.lora.stack import LoraStack
from ..weights.parts import DiTPart, layer_bytes, network_bytes
from ..weights.residency import forward_bytes, streamed_blocks, streamed_layers, weight_budget
from .context import Context
from .denoiser import Job

_SLACK = SPARE_BYTES // 2  # free memory wavers, and a block more or less is not worth loading again


class LoadedDiT(nn.Module):
    """The network with its LoRAs, within `budget` bytes of the device."""

    def __init__(self, context: Context, part: DiTPart, loras: LoraStack, merge: bool, budget: int) -> None:
        super().__init__()
        device, dtype = context.device, context.dtype
        ram = ram_budget(device) if context.ram_budget is None else context.ram_budget
        self.budget, self.room = budget, budget + ram // context.ranks.info.local_world_size
        streamed, on_disk = (streamed_layers(part, dtype, room) for room in (budget, self.room))
        if context.networks is not None and not streamed_blocks(on_disk):
            # The layers that run once for a clip are worth their RAM only if another clip may follow.
            sizes = layer_bytes(part.build(dtype), part.weights)
            unused = budget - sum(size for name, size in sizes.items() if name not in streamed)
            if sum(sizes[name] for name in streamed) <= (unused if device.type == "cpu" else ram):
                on_disk = set()
        self.blocks_absent, self.blocks_on_disk = streamed_blocks(streamed), streamed_blocks(on_disk)

        self.dit = part.load(device, dtype, context.watch("Loading the model"), streamed)
        in_ram = sorted(streamed - on_disk)
        progress = context.watch("Loading the rest into RAM") if in_ram else no_progress
        for done, layer in enumerate(map(self.dit.get_submodule, in_ram), start=1):
            assert isinstance(layer, StreamedLinear)
            layer.kept = layer.read()
            progress(done, len(in_ram))
        self.adapters = loras.load()
        if merge:
            self.adapters = merge_in_place(self.dit, self.adapters, torch.empty(0, device=device, dtype=dtype))

    @property
    def residency(self) -> str:
        depth, absent, on_disk = self.dit.config.depth, self.blocks_absent, self.blocks_on_disk
        elsewhere = (absent - on_disk, "in RAM"), (on_disk, "read from the file")
        return ", ".join(
            [f"{depth - absent} of {depth} blocks resident", *(f"{n} {where}" for n, where in elsewhere if n)]
        )


def load_dit(
    context: Context, part: DiTPart, loras: LoraStack, merge: bool, job: Job, low_memory: bool
) -> LoadedDiT:
    """Takes the one from the last job if that suits this job's size too."""
    networks, whole = context.networks, network_bytes(part.build(context.dtype), part.weights)
    rows = -(-job.rows // context.ranks.count)
    forward = part, rows, context.device, context.dtype, len(job.text.tags)

    def budget(reclaimable: int = 0) -> int:
        if context.weight_budget is not None:
            return context.weight_budget
        return 0 if low_memory else max(0, context.per_rank(weight_budget(*forward)) + reclaimable)

    def load() -> LoadedDiT:
        return LoadedDiT(context, part, loras, merge, budget())

    if networks is None:
        return load()
    key, working = (part, loras, merge, low_memory), forward_bytes(*forward)
    kept = min(whole, found.budget) if (found := networks.find(LoadedDiT, key)) is not None else None
    del found
    networks.make_room(whole + working, LoadedDiT)
    fitting = min(whole, budget(networks.resident_bytes(LoadedDiT)))
    if kept is None or abs(kept - fitting) > _SLACK:
        # If it does not all fit, what waits in RAM would push some of it out to its file.
        networks.clear(*([LoadedDiT] if fitting == whole else []))
    return networks.fetch(LoadedDiT, key, fitting + working, load)
