"""The one denoiser of the pipeline, the nodes and training: it resumes a run, and retries it in low memory."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ...base.identity import digest
from ...base.memory import is_out_of_memory
from ...base.reporting import Note, OutOfMemory, no_notes
from ...diffusion.latents import NO_MASKS, Condition, Latents, Masks
from ...diffusion.packing import Tiles, condition_rows, pack
from ...diffusion.sampling import Predict, Start, State, Step, denoise, masked, start, step_noises
from ...diffusion.schedule import SamplerSettings
from ...diffusion.solvers import RENOISE, SOLVERS, Solver, ending_in_estimate
from ...models.dit.network import Text
from ..store import Store

_MOST_SEEDS = 8


class Unfinished:
    """A marker in the disk cache that a render was left unfinished.

    It is written with the first saved step, and removed at the render's end.
    """

    def __init__(self, store: Store, seed: int, note: Note) -> None:
        self._store, self._seed, self._note = store, seed, note
        self._key: str | None = None
        self._seeds: list[int] = []

    def begin(self, *request: object) -> None:
        """Tells the user if the same request was left unfinished with another seed, which could be resumed.

        A render's first job stands for the whole.
        """
        if self._key is not None:
            return
        self._key = digest("unfinished", request)
        saved = self._store.read(self._key)
        self._seeds = [] if saved is None else saved["seeds"].numpy().view("uint64").tolist()
        if self._seeds and self._seed not in self._seeds:
            self._note(
                f"This request was left unfinished with seed {self._seeds[-1]}, and starts over because the "
                f"seed is {self._seed} now. To go on instead, set it to {self._seeds[-1]}, and its control to "
                "fixed."
            )

    def mark(self) -> None:
        if self._key is not None and self._seed not in self._seeds:
            self._seeds = [*self._seeds, self._seed][-_MOST_SEEDS:]
            seeds = torch.tensor(self._seeds, dtype=torch.uint64).view(torch.int64)
            self._store.write(self._key, {"seeds": seeds})

    def end(self) -> None:
        if self._key is not None:
            self._store.remove(self._key)


# Runs the denoise loop, given the model and a way to show each step.
Loop = Callable[[Predict, Callable[[Step], None]], Latents]


@dataclass(frozen=True, eq=False)
class Job:
    """One denoising run's inputs: all that decides the result, except the model."""

    sampler: SamplerSettings
    text: Text
    conditions: Sequence[Condition]
    given: Latents  # sets the shape; its values count under a mask and for a `denoise` below 1
    masks: Masks = NO_MASKS  # widened
    # A part of the schedule: the step to start from, or the one to stop before. `low_res.py` uses them.
    first: int = 0
    stop: int | None = None
    later_rows: int = 0  # of the job that goes on from this one, for which the loaded model should leave room

    @property
    def last(self) -> int:
        """The number of the sampling step after which this job stops, which may be before the schedule ends."""
        return self.stop or self.sampler.steps

    @property
    def rows(self) -> int:
        """The number of rows in the job's packed sequence: text, conditions and the clip."""
        return len(self.text.tags) + condition_rows(self.conditions) + self.given.clip_shape().rows

    @property
    def has_references(self) -> bool:
        return any(condition.frame is None for condition in self.conditions)

    @property
    def is_picture(self) -> bool:
        return self.given.clip_shape().is_picture

    @cached_property
    def start(self) -> Start:
        return start(self.sampler, self.given, self.conditions, self.masks, self.first)

    def noises(self) -> Iterator[Latents] | None:
        """Returns the fresh noise of each step from the first on, or None if the solver takes none."""
        if self.sampler.solver != RENOISE:
            return None
        return step_noises(self.sampler.seed, self.given.clip_shape(), self.conditions)

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles.of(pack(self.text.tags, self.conditions, self.given), self.given.video.shape)


class Sampled(NamedTuple):
    """The result of one sampling run: its latents, and the record of what made them."""

    latents: Latents
    settings: dict[str, Any]


class Engine(ABC):
    """A model, and the means to run it: our own DiT, any MODEL of a host, or the policy in training."""

    def identity(self) -> str | None:
        """Returns a digest of the model's weights, LoRAs and precision, or None if the run cannot resume."""
        return None

    @abstractmethod
    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        """Readies the model for this job, and calls the sampling `loop` with it."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Says whether an error means that memory ran out, so that a retry in low-memory mode is due."""
        return is_out_of_memory(error)

    @abstractmethod
    def release(self) -> None:
        """Frees the memory that a failed sampling run left behind."""

    def report(self, job: Job, seconds: float) -> None:  # noqa: B027 (an engine may have nothing to tell)
        """Tells the user how the sampling run went, given the `seconds` that a step took."""


@dataclass(frozen=True)
class Denoiser:
    engine: Engine
    store: Store | None = None  # gets every step, and gives back the last one of the same job
    note: Note = no_notes
    # Where several processes run the job, this gives the step from which all go on.
    agree: Callable[[State], State] = lambda state: state
    unfinished: Unfinished | None = None

    def run(self, job: Job, state: State | None = None, solver: Solver | None = None) -> Latents:
        """Denoises a job into clean latents. Training brings a `state` to start from, and a noisy `solver`."""
        engine, low_memory, steps = self.engine, job.sampler.low_memory, job.last
        solver = solver or SOLVERS[job.sampler.solver]
        if job.stop is not None:
            solver = ending_in_estimate(solver)
        first = state or State(job.first, job.start.latents)
        journal = _Journal(job, engine, self.store, first, self.unfinished)
        journal.state = self.agree(journal.state)
        if journal.done == job.sampler.steps:
            self.note("This clip was sampled before, so its saved result is used.")
        elif journal.done == steps:
            self.note(f"The first {steps} steps were sampled before, so their saved result is used.")
        elif journal.done > job.first and state is None:
            self.note(f"Resuming after step {journal.done} of {job.sampler.steps}.")

        def loop(predict: Predict, show: Callable[[Step], None]) -> Latents:
            def on_step(step: Step) -> None:
                journal.record(step.state)  # first, because showing is where a cancel strikes
                show(step)

            begun, left = time.perf_counter(), steps - journal.done
            predict = masked(predict, job.masks, job.start.trace)
            result = denoise(
                predict,
                journal.state,
                job.start.schedule[: steps + 1],
                on_step,
                solver,
                job.noises(),
                job.masks,
            )
            engine.report(job, (time.perf_counter() - begun) / max(1, left))
            return result

        while journal.done < steps:
            try:
                return engine.run(job, loop, low_memory)
            except Exception as error:
                if not engine.is_out_of_memory(error):
                    raise
            engine.release()  # outside the handler, whose traceback holds the failed step's tensors
            journal.state = self.agree(journal.state)
            if low_memory:
                raise OutOfMemory(_advice(job, journal))
            self.note(f"Step {journal.done + 1} ran out of memory, so sampling went on in low-memory mode.")
            low_memory = True
        return journal.state.latents


class _Journal:
    """A record of the last finished sampling step: in memory for a retry, and in the store for a later run."""

    def __init__(
        self, job: Job, engine: Engine, store: Store | None, first: State, unfinished: Unfinished | None
    ) -> None:
        model = None if store is None else engine.identity()
        self.store = None if model is None else store
        self._key = digest("sampling", model, job) if self.store else ""
        saved = self.store.read(self._key) if self.store else None
        self.state = first if saved is None else State.from_tensors(saved)
        self._unfinished = unfinished
        if self.store and unfinished:
            unfinished.begin(model, replace(job, sampler=replace(job.sampler, seed=0)))

    @property
    def done(self) -> int:
        return self.state.done

    def record(self, state: State) -> None:
        self.state = state
        if self.store is not None:
            self.store.write(self._key, state.to_tensors())
        if self._unfinished is not None:
            self._unfinished.mark()


def _advice(job: Job, journal: _Journal) -> str:
    is_kept = journal.store is not None and journal.done
    kept = f" The {journal.done} finished steps are kept for the same request." if is_kept else ""
    return (
        f"Step {journal.done + 1} of {job.given.clip_shape()} ran out of memory, even in low-memory mode. "
        f"Use a smaller canvas, fewer frames or fewer references, or close other programs.{kept}"
    )
