"""Meeting the other ranks, keeping them alike, and noticing when one of them has gone."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from ..base.identity import content_identity, digest, pack_identity
from ..base.reporting import H3Error
from ..weights.tensor_files import unreadable
from .rank_info import RankInfo
from .ranks import Disconnected, Ranks

_BEAT_SECONDS = 1
# A process that ends closes its connections at once. This is for a machine that never comes, or falls silent.
_SILENCE = timedelta(minutes=5)
_LONGEST_WAIT = timedelta(days=7)  # for a living rank, which may be reading 66 GB from a slow disk


@contextmanager
def joined(info: RankInfo, on_loss: Callable[[str], NoReturn], done: threading.Event) -> Iterator[Ranks]:
    """Joins torchrun's ranks. `on_loss` must end the process from any thread, as this one may be stuck.

    The block has to end on all ranks alike, as `Ranks.together` makes it. That sets `done`.
    """
    try:
        ranks = meet(info)
    except H3Error:
        raise
    except (RuntimeError, ValueError) as error:
        on_loss(str(error))
    pulse = threading.Thread(target=_beat, args=(done, on_loss), daemon=True)
    pulse.start()

    def part() -> None:
        done.set()
        pulse.join()
        dist.destroy_process_group()

    try:
        yield ranks
    except Disconnected as error:
        on_loss(str(error))
    except H3Error:
        part()
        raise
    part()


def local_device(first: torch.device, info: RankInfo) -> torch.device:
    """Returns this rank's device: the ranks of a machine take its GPUs in order, from `first` on."""
    if info.world_size == info.local_world_size == 1 or first.type == "cpu":
        return first
    if first.type != "cuda":
        raise H3Error(f"Several ranks cannot run on {first.type}. Use one device, or --device cpu.")
    start, visible = first.index or 0, torch.cuda.device_count()
    if start + info.local_world_size > visible:
        raise H3Error(
            f"{info.local_world_size} devices from cuda:{start} on were asked for, but this machine shows "
            f"{visible} in all. Use at most {visible - start}, or check CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", start + info.local_rank)


def use_device(ranks: Ranks, device: torch.device) -> None:
    """Sets up tensor exchange: by NCCL if all ranks have it, else through the CPU, as on Windows."""
    if ranks.count == 1:
        return
    if all(ranks.gather(device.type == "cuda" and dist.is_nccl_available())):
        torch.cuda.set_device(device)
        ranks.data, ranks.wire = dist.new_group(backend="nccl"), device
        # NCCL allocates at its first use, which must come before the weights fill the card.
        sent, received = torch.zeros(2, ranks.count, device=device)
        dist.all_to_all_single(received, sent, group=ranks.data)


@cache
def meet(info: RankInfo) -> Ranks:
    """Forms the process group with the other ranks, at the first call."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise H3Error("This build of PyTorch lacks torch.distributed, which several devices need. Use one.")
    store = None
    if info.rendezvous is not None:
        store = dist.FileStore(str(info.rendezvous), info.world_size)  # type: ignore[attr-defined]
        _stay_on_loopback()
    dist.init_process_group("gloo", store=store, rank=info.rank, world_size=info.world_size, timeout=_SILENCE)
    control = dist.new_group(timeout=_LONGEST_WAIT)
    return Ranks(info, control, control)


def _stay_on_loopback() -> None:
    """Binds gloo and NCCL to the loopback interface, or they would listen on the machine's public address."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                os.environ.setdefault(variable, name)


def _beat(done: threading.Event, on_loss: Callable[[str], NoReturn]) -> None:
    """Sends heartbeats on the otherwise unused default group until all ranks are done, to notice a lost one."""
    while True:
        is_done = done.wait(_BEAT_SECONDS)
        working = torch.tensor([int(not is_done)], device="cpu")
        try:
            dist.all_reduce(working)
        except RuntimeError as error:
            if is_done:  # the outcome is agreed, and a quicker rank may have left already
                return
            on_loss(str(error))
        if not working.item():
            return


def check_alike(ranks: Ranks, values: Mapping[str, object], files: Mapping[str, Iterable[Path]]) -> None:
    """Refuses ranks whose values or file contents differ. The keys are the names that the user knows."""
    if ranks.count == 1:
        return
    contents = {name: [_content(path) for path in paths] for name, paths in files.items()}
    own = {"H3 Pack": pack_identity(), **values, **contents}
    first, *others = ranks.gather({name: digest(value) for name, value in own.items()})
    for rank, theirs in enumerate(others, start=1):
        if different := [name for name in first if theirs.get(name) != first[name]]:
            raise H3Error(
                f"Ranks 0 and {rank} differ in their {' and '.join(different)}. Give every machine the same "
                "command, the same files and the same version of H3 Pack."
            )


def _content(path: Path) -> str:
    """Returns a digest of a file's size and evenly spread samples, or of those of a folder's safetensors."""
    if path.is_dir():
        return digest([_content(inner) for inner in sorted(path.glob("*.safetensors"))])
    try:
        return content_identity(path)
    except OSError as error:
        raise unreadable(path, error) from None
