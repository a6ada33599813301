"""How long work took on this device. Renders record it by themselves, and forecasts go by it."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from ...base.identity import digest
from ...base.reporting import H3Error
from ...base.writing import OWN_STATE, remove_abandoned_drafts, whole_file

FOLDER = "timings"  # in the store's folder. Unlike its entries, these outlast an update of the pack
_MOST_SIZES = 12
_MOST_REPEATS = 2  # of the same work in one call: the second is warm, and more would only cost writes
_MOST_GROWTH = 2
_SAME_SIZE = 0.1  # a newer timing replaces any whose amount is this close

Timed = list[tuple[float, float]]  # the amounts of work and their seconds, with the newest last


class Work(NamedTuple):
    """One piece of a render, such as a sampling step or a clip's decoding."""

    network: str  # names the network, its file's format and what it does
    flops: float
    amount: float  # to which its time is about proportional
    mode: str = ""  # the options that change its speed
    is_step: bool = False
    share: float = 1  # of its time, that the user waits for: less where several devices take whole clips


def rest_of(stage: str) -> Work:
    """Describes what a stage does beside running networks: freeing memory, and reading and writing files."""
    return Work(f"rest-of-{stage.lower()}", 0, 1)


class Timings:
    """The times of a device's past work, in a file for each network. Without a folder, nothing is kept."""

    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._read: dict[str, dict[str, Timed]] = {}
        self._recorded = Counter[Work]()
        self._timed_seconds = 0.0  # of all the pieces of work so far

    def seconds(self, work: Work) -> float | None:
        """Estimates how long a piece of work takes, or returns None if its network was never timed here.

        Between timed sizes it interpolates, and beyond them it scales the nearest.
        """
        if work.network not in self._read:
            self._read[work.network] = self._load(work.network)
        modes = self._read[work.network]
        if not modes:
            return None
        newest = list(modes.values())[-1]
        amounts, seconds = zip(*sorted(modes.get(work.mode, newest)), strict=True)
        nearest = min(max(work.amount, amounts[0]), amounts[-1])
        return float(np.interp(nearest, amounts, seconds)) * work.amount / nearest

    def record(self, work: Work, seconds: float) -> None:
        """Keeps the time of a piece of work. If it cannot be written, forecasts do without it."""
        self._timed_seconds += seconds
        self._recorded[work] += 1
        if self._folder is None or not work.amount or self._recorded[work] > _MOST_REPEATS:
            return
        modes = self._read[work.network] = self._load(work.network)
        older = modes.pop(work.mode, [])
        others = [each for each in older if not math.isclose(each[0], work.amount, rel_tol=_SAME_SIZE)]
        modes[work.mode] = [*others, (work.amount, seconds)][-_MOST_SIZES:]
        with suppress(OSError, H3Error):
            self._folder.mkdir(parents=True, exist_ok=True)
            remove_abandoned_drafts(self._folder)
            with whole_file(self._path(work.network), OWN_STATE, is_precious=False) as file:
                file.write(json.dumps(modes).encode())

    @contextmanager
    def timing(self, work: Work) -> Iterator[None]:
        """Records how long a block takes to do a piece of work, unless it fails."""
        begun = time.perf_counter()
        yield
        self.record(work, time.perf_counter() - begun)

    @contextmanager
    def timing_stage(self, stage: str) -> Iterator[None]:
        """Records how much longer a stage takes than the pieces of work that are timed inside it."""
        begun, timed = time.perf_counter(), self._timed_seconds
        yield
        rest = time.perf_counter() - begun - (self._timed_seconds - timed)
        # It grows slowly, since one stage that copies a long video says nothing of the next.
        most = _MOST_GROWTH * (self.seconds(rest_of(stage)) or math.inf)
        if rest > 0:
            self.record(rest_of(stage), min(rest, most))

    @contextmanager
    def timing_steps(self, work_of: Callable[[int], Work]) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each step's number as it ends.

        The median of each kind of step is recorded, since the first also warms up. So is a cancelled run's.
        """
        laps: defaultdict[Work, list[float]] = defaultdict(list)
        last = time.perf_counter()

        def lap(step: int) -> None:
            nonlocal last
            begun, last = last, time.perf_counter()
            laps[work_of(step)].append(last - begun)

        try:
            yield lap
        finally:
            for work, seconds in laps.items():
                self.record(work, median(seconds))
                self._timed_seconds += (len(seconds) - 1) * median(seconds)

    def _load(self, network: str) -> dict[str, Timed]:
        """Reads a network's timings by mode, with the newest last. A damaged file has none."""
        if self._folder is None:
            return {}
        try:
            stored = json.loads(self._path(network).read_bytes())
            modes = {mode: [(float(work), float(took)) for work, took in stored[mode]] for mode in stored}
        except (OSError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
            return {}
        values = [value for timed in modes.values() for pair in timed for value in pair]
        is_sound = all(modes.values()) and all(0 < value < math.inf for value in values)
        return modes if is_sound else {}

    def _path(self, network: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{network}-{digest(_name_of(self._device))[:12]}.json"


def _name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads"
