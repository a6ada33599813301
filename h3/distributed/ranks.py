"""The messages and tensors that the ranks of a distributed run exchange.

A barrier on the CPU comes before every exchange. A rank that has failed answers the next one with its
error, wherever the others are by then, so all leave their work together and none is left waiting.
Messages are JSON or safetensors, never pickles.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from ..base.memory import is_out_of_memory
from ..base.reporting import H3Error, OutOfMemory
from ..weights.tensor_files import as_safetensors
from .rank_info import ALONE, RankInfo

_CPU = torch.device("cpu")


class Disconnected(Exception):
    """The error that another rank's process has gone, so nothing can be agreed any more."""


@dataclass(eq=False)
class Ranks:
    """The collective operations, which all ranks call in the same order.

    Only those that say so also work on a single rank.
    """

    info: RankInfo = ALONE
    control: Any = None  # the gloo group, for barriers and messages
    data: Any = None  # the group for tensors
    wire: torch.device = _CPU  # where `data` takes them
    _is_leaving: bool = False  # every rank already knows of the error that is passing

    @property
    def rank(self) -> int:
        return self.info.rank

    @property
    def count(self) -> int:
        return self.info.world_size

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def together(self) -> Iterator[None]:
        """Gives a context in which any rank's user error or lack of memory is raised on all ranks.

        It works on a single rank too.
        """
        try:
            yield
            self.barrier()
        except Exception as error:
            is_shareable = isinstance(error, H3Error) or is_out_of_memory(error)
            if self.count > 1 and is_shareable and not self._is_leaving:
                self.barrier(error)
            raise
        finally:
            self._is_leaving = False

    def barrier(self, error: Exception | None = None) -> None:
        """Waits for the other ranks, and raises if any has failed. Works on a single rank."""
        if self.count == 1:
            return
        failures = torch.tensor([int(error is not None)], device=_CPU)
        with _connected():
            dist.all_reduce(failures, group=self.control)
        if failures.item():
            own = None if error is None else [is_out_of_memory(error), isinstance(error, H3Error), str(error)]
            reports = [json.loads(message) for message in self._post([json.dumps(own).encode()] * self.count)]
            self._is_leaving = True
            raise _agreed_error(reports)

    def gather(self, value: Any) -> list[Any]:
        """Collects a JSON value from every rank, in their order. Works on a single rank."""
        return [json.loads(message) for message in self.post([json.dumps(value).encode()] * self.count)]

    def from_first(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the first rank's tensors on every rank, on the CPU. What the others pass is ignored."""
        message = as_safetensors(tensors) if self.is_first else b""
        return safetensors.torch.load(self.post([message] * self.count)[0])

    def post(self, messages: Sequence[bytes]) -> list[bytes]:
        """Sends a message to each rank, and returns the message from each. Works on a single rank."""
        self.barrier()
        return list(messages) if self.count == 1 else self._post(messages)

    def exchange(self, rows: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
        """Sends successive runs of `rows` to successive ranks, and returns the rows received, concatenated."""
        sent = rows.to(self.wire).contiguous()
        received = sent.new_empty(sum(from_each), *sent.shape[1:])  # before the barrier, since it can fail
        self.barrier()
        with _connected():
            dist.all_to_all_single(received, sent, list(from_each), list(to_each), group=self.data)
        return received.to(rows.device)

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each tensor with its sum over the ranks. Works on a single rank."""
        self._in_place(tensors, lambda tensor: dist.all_reduce(tensor, group=self.data))

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites each tensor with the first rank's. Works on a single rank."""
        self._in_place(tensors, lambda tensor: dist.broadcast(tensor, 0, group=self.data))

    def _in_place(self, tensors: Iterable[Tensor], collective: Any) -> None:
        if self.count == 1:
            return
        for tensor in tensors:
            staged = tensor.to(self.wire)
            self.barrier()
            with _connected():
                collective(staged)
            tensor.copy_(staged)

    def _post(self, messages: Sequence[bytes]) -> list[bytes]:
        to_each = torch.tensor([len(message) for message in messages], device=_CPU)
        from_each = torch.empty_like(to_each)
        # The spare byte is because `frombuffer` refuses an empty buffer.
        sent = torch.frombuffer(bytearray().join([*messages, b"\0"]), dtype=torch.uint8)[:-1]
        with _connected():
            dist.all_to_all_single(from_each, to_each, group=self.control)
            received = sent.new_empty(int(from_each.sum()))
            dist.all_to_all_single(received, sent, from_each.tolist(), to_each.tolist(), group=self.control)
        return [part.numpy().tobytes() for part in received.split(from_each.tolist())]


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Disconnected(str(error)) from error


def _agreed_error(reports: Sequence[Any]) -> H3Error:
    """Picks the error that all ranks raise: the lowest rank's, but a refusal before a lack of memory.

    A lack of memory would be retried.
    """
    _, rank = min((report[0], rank) for rank, report in enumerate(reports) if report)
    is_memory, is_worded, message = reports[rank]
    if not is_worded:
        return OutOfMemory(f"Rank {rank} ran out of memory. Use a smaller clip, or close other programs.")
    return (OutOfMemory if is_memory else H3Error)(f"On rank {rank}: {message}" if rank else message)
