"""Finds the chunk sizes that run fastest on a GPU, by timing the equal blocks of the user's first step.

A wider chunking is used only after one block has given the same bits with it as with the usual one. So the
result never depends on the choice, and a render can resume under another.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...base.identity import digest
from ...base.memory import is_out_of_memory
from ...models import kitchen
from ...models.attention.approximate import Hint
from ...models.dit.block import Chunk, Stream
from ...models.dit.chunking import Chunking, run_chunked
from ...models.dit.network import DiTConfig
from ...models.runtime import Runtime
from ...models.working_memory import tuning_bytes
from ...weights.lora.adapter import Adapter
from ...weights.lora.applying import branch_ranks
from ...weights.lora.keys import SPARSE_GATE
from ..store import Store

_TIMED_BLOCKS = 3  # for each chunking. The quickest counts, since a block may have waited for its weights
# Trying a chunking runs one block twice. At one try in two steps of 50 blocks, that stays within 1% of a run.
STEPS_PER_TRY = 2
_SIZE_STEP = 2048  # clips share their timings if their rows round to the same multiple of this
_NO_ROOM = "no room for more"

Seconds = Callable[[], float]  # waits for the work that it timed
RunBlock = Callable[[Stream, Chunking], Stream]


def can_tune(device: torch.device) -> bool:
    return device.type == "cuda"


def timed(run: RunBlock, stream: Stream, chunking: Chunking) -> tuple[Stream, Seconds]:
    """Runs and times a block between two CUDA events, so that the card never stands idle for the clock."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    stream = run(stream, chunking)
    stop.record()

    def seconds() -> float:
        stop.synchronize()
        return start.elapsed_time(stop) / 1000

    return stream, seconds


def block_work(
    config: DiTConfig,
    format_of: Callable[[str], object],
    adapters: Sequence[Adapter],
    merge: bool,
    hints: Sequence[Hint | None],
) -> str | None:
    """Hashes what decides a transformer block's speed, to key its timings, or None if the blocks differ.

    That is its weight formats, LoRAs and attention hint.
    """
    has_gates = any(f"blocks.0.{SPARSE_GATE}" in adapter for adapter in adapters)
    if has_gates and not config.block.has_sparse_gate:  # a LoRA's, whose memory the config does not count
        return None
    digests = set()
    for block in range(config.depth):
        layers = [f"blocks.{block}.{matrix}" for matrix in config.block.matrices]
        ranks = [branch_ranks(adapters, layer, merge) for layer in layers]
        if None in ranks:
            return None
        digests.add(digest([format_of(layer) for layer in layers], ranks, hints[block] if hints else None))
    return digests.pop() if len(digests) == 1 else None


class _Turn(NamedTuple):
    """One trial of a chunk size on the next transformer block: a timing, or else a check of its result.

    The check compares bits, and also warms that size up.
    """

    chunking: Chunking
    is_timed: bool


@dataclass
class _Race:
    """The chunk sizes being timed against each other for one clip size and attention.

    The first is the default.
    """

    chunkings: Sequence[Chunking]
    key: str  # of the winner in the store
    best: Chunking
    verdict: str = ""
    last: Chunking | None = None  # that the last block ran under, or was checked under
    lacked_memory: bool = False  # which may pass, so the winner is not remembered
    turns: deque[_Turn] = field(default_factory=deque)
    times: dict[Chunking, list[Seconds]] = field(default_factory=dict)


class Tuner:
    """A tuner that finds the fastest chunk sizes for the transformer's blocks, for one model on one device."""

    def __init__(self, config: DiTConfig, store: Store | None) -> None:
        self._config, self._store = config, store
        self._races: dict[str, _Race] = {}
        self._race: _Race | None = None
        self._in_use: Chunking | None = None

    @property
    def summary(self) -> str | None:
        """A line for the user on which chunk sizes the last model call used, and why."""
        return None if self._race is None else f"{self._race.best} ({self._race.verdict})"

    def tuned(self, runtime: Runtime, room: int, work: str | None, attention: str, steps: int) -> Runtime:
        """Returns the runtime with blocks that try several chunk sizes, and then keep to the fastest.

        `room` is the working memory that they may take, `work` their `block_work`, and `attention` its name.
        A run of few `steps` tries only the widest that fit.
        """

        def blocks(each: Iterable[nn.Module]) -> Iterator[Any]:
            race = None

            def run(
                block: nn.Module, stream: Stream, chunks: Sequence[Chunk], own: Runtime, *rest: Any
            ) -> Stream:
                nonlocal race
                race = race or self._find_race(stream[0], chunks, own, room, work, attention, steps)
                return self._take_turn(race, partial(self._run_block, block, chunks, own, rest), stream)

            for block in runtime.blocks(each):
                yield partial(run, block)

        return replace(runtime, blocks=blocks)

    def narrow(self) -> bool:
        """Gives up the last block's chunk size, and any larger, after GPU memory overflowed into RAM.

        Returns False if it was the default size.
        """
        race = self._race
        if race is None or race.last is None or race.last == race.chunkings[0]:
            return False
        race.times.pop(race.last, None)
        race.turns.clear()
        race.best, race.verdict, race.last = race.chunkings[0], _NO_ROOM, None
        self._finish(race)  # those timed before it were narrower
        return True

    def _find_race(
        self,
        like: Tensor,
        chunks: Sequence[Chunk],
        runtime: Runtime,
        room: int,
        work: str | None,
        attention: str,
        steps: int,
    ) -> _Race:
        rows = chunks[-1].rows.stop
        usual = Chunking(runtime.block_rows(rows), runtime.group_heads)
        wider = usual.wider(rows, self._config.block)
        fitting = [each for each in wider if tuning_bytes(self._config, rows, like.itemsize, each) <= room]
        setting = _card(like.device), like.dtype, self._config.block, work, attention, len(fitting)
        key, tries = digest("chunking", setting, round(rows / _SIZE_STEP)), max(1, steps // STEPS_PER_TRY)
        # Kernels are picked by their shapes, so bits that were checked for one clip say nothing of another.
        case = digest(setting, [chunk.rows for chunk in chunks], min(tries, len(fitting)))
        if case not in self._races:
            if tries < len(fitting) and self._winner(key) is None:
                fitting, key = fitting[-tries:], digest(key, tries)
            race = _Race([usual, *fitting], key, usual)
            if work is None:
                race.verdict = "its blocks differ, so no more were timed"
            elif not fitting:
                race.verdict = _NO_ROOM if wider else "all at once"
            else:
                self._plan(race)
            self._races[case] = race
        self._race = self._races[case]
        return self._race

    def _winner(self, key: str) -> int | None:
        """Returns the index of the chunk size that was fastest in an earlier run, if the disk cache has it."""
        remembered = self._store.read(key) if self._store else None
        return None if remembered is None else int(remembered["winner"])

    def _plan(self, race: _Race) -> None:
        winner = self._winner(race.key)
        if winner is None:
            race.verdict = "too few blocks ran to time more"
            for chunking in race.chunkings:
                race.turns.append(_Turn(chunking, is_timed=False))
                race.turns.extend([_Turn(chunking, is_timed=True)] * _TIMED_BLOCKS)
        else:
            race.best, race.verdict = race.chunkings[winner], "the best, as found before"
            race.turns.append(_Turn(race.best, is_timed=False))

    def _take_turn(self, race: _Race, run: RunBlock, stream: Stream) -> Stream:
        if not race.turns:
            race.last = race.best
            return run(stream, race.best)
        (chunking, is_timed), usual = race.turns[0], race.chunkings[0]
        race.last, has_failed = chunking, False
        if is_timed:
            stream, seconds = timed(run, stream, chunking)
            race.times.setdefault(chunking, []).append(seconds)
        elif chunking == usual:
            stream = run(stream, usual)
        else:
            tried = _try(run, list(stream), chunking)
            stream = run(stream, usual)
            race.lacked_memory |= tried is None
            has_failed = tried is None or not torch.equal(tried, _row_sums(stream))
        race.turns.popleft()
        if has_failed:
            race.turns = deque(turn for turn in race.turns if turn.chunking != chunking)
            race.best, race.verdict = usual, _NO_ROOM if tried is None else "more did not give the same bits"
        if not race.turns:
            self._finish(race)
        return stream

    def _finish(self, race: _Race) -> None:
        """Picks the fastest of the chunk sizes that were timed, if any were, and remembers it."""
        quickest = {chunking: min(seconds() for seconds in times) for chunking, times in race.times.items()}
        race.times.clear()
        if not quickest:
            return
        race.best = min(quickest, key=quickest.__getitem__)
        if len(quickest) > 1:
            race.verdict = f"the fastest of {len(quickest)} that were timed"
        if self._store is not None and not race.lacked_memory:
            winner = torch.tensor(race.chunkings.index(race.best), device="cpu")
            self._store.write(race.key, {"winner": winner})

    def _run_block(
        self,
        block: nn.Module,
        chunks: Sequence[Chunk],
        runtime: Runtime,
        rest: Sequence[Any],
        stream: Stream,
        chunking: Chunking,
    ) -> Stream:
        if self._in_use not in (None, chunking) and stream[0].is_cuda:
            torch.cuda.empty_cache()  # the last one's tensors had other sizes, and would be held beside these
        self._in_use = chunking
        return run_chunked(block, chunking, stream, chunks, runtime, *rest)


def _try(run: RunBlock, stream: Stream, chunking: Chunking) -> Tensor | None:
    """Runs a block with a trial chunk size, and returns the result's checksums, or None if memory runs out."""
    try:
        return _row_sums(run(stream, chunking))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None


def _row_sums(stream: Stream) -> Tensor:
    """Returns a checksum of each row's bits, which spares keeping a second result to compare with."""
    return torch.cat([part.view(torch.int32).sum(dim=1, dtype=torch.int32) for part in stream]).cpu()


def _card(device: torch.device) -> tuple[str | None, ...]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return name, str(torch.__version__), kitchen.version()
