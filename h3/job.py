"""One sampling run, seen through to its end: resumed if it was broken off, and retried if memory runs out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from .errors import H3Error
from .keeping.identity import digest
from .keeping.store import Store
from .latents import Condition, Latents
from .models.dit import Text
from .packing import condition_rows
from .progress import Note
from .recipe import Recipe
from .sampling import Predict, Start, State, Step, denoise, start
from .solvers import SOLVERS

# Runs the denoise loop on the CPU, given the model and a way to show each step.
Loop = Callable[[Predict, Callable[[Step], None]], Latents]


@dataclass(frozen=True, eq=False)
class Job:
    """All that decides the result, except the model."""

    recipe: Recipe
    text: Text
    conditions: Sequence[Condition]
    given: Latents  # sets the shape; its values count for held sound and for a `denoise` below 1
    hold_sound: bool = False

    @property
    def rows(self) -> int:
        """The length of the packed sequence."""
        return len(self.text.tags) + condition_rows(self.conditions) + self.given.clip_shape().rows

    @cached_property
    def start(self) -> Start:
        return start(self.recipe, self.given, self.conditions, self.hold_sound)


class Engine(Protocol):
    """A model, and the means to run it: our own DiT, or any MODEL of a host."""

    def identity(self) -> str | None:
        """Of its weights, LoRAs and precision. Without one, nothing is kept."""

    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        """Ready the model for this job, and call `loop` with it."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def release(self) -> None:
        """Give back what a failed run left behind."""

    def report(self, job: Job, seconds: float) -> None:
        """Tell the user how the run went, which took this long for a step."""


def run_job(
    job: Job,
    engine: Engine,
    store: Store | None,
    note: Note,
    low_memory: bool = False,
    agree: Callable[[State | None], State | None] = lambda state: state,
) -> Latents:
    """Where several processes run the job, `agree` gives the step from which all go on."""
    latents, _, schedule = job.start
    journal = _Journal(job, engine, store)
    journal.state = agree(journal.state)
    if journal.done == job.recipe.steps:
        note("This clip was sampled before, so it goes straight to decoding.")
    elif journal.done:
        note(f"Resuming after step {journal.done} of {job.recipe.steps}.")

    def loop(predict: Predict, show: Callable[[Step], None]) -> Latents:
        def on_step(step: Step) -> None:
            journal.record(step.state)  # first, because showing is where a cancel strikes
            show(step)

        begun, steps = time.perf_counter(), job.recipe.steps - journal.done
        result = denoise(predict, journal.state or latents, schedule, on_step, SOLVERS[job.recipe.solver])
        engine.report(job, (time.perf_counter() - begun) / max(1, steps))
        return result

    while journal.state is None or journal.done < job.recipe.steps:
        try:
            return engine.run(job, loop, low_memory)
        except Exception as error:
            if not engine.is_out_of_memory(error):
                raise
        engine.release()  # outside the handler, whose traceback holds the failed step's tensors
        journal.state = agree(journal.state)
        if low_memory:
            raise H3Error(_advice(job, journal))
        note(f"Step {journal.done + 1} ran out of memory, so sampling went on in low-memory mode.")
        low_memory = True
    return journal.state.latents


class _Journal:
    """The last finished step: in memory for a retry, and in the store for a later run."""

    def __init__(self, job: Job, engine: Engine, store: Store | None) -> None:
        model = None if store is None else engine.identity()
        self.store = None if model is None else store
        self._key = digest("sampling", model, job) if self.store else ""
        kept = self.store.read(self._key) if self.store else None
        self.state = None if kept is None else State.from_tensors(kept)

    @property
    def done(self) -> int:
        return 0 if self.state is None else self.state.done

    def record(self, state: State) -> None:
        self.state = state
        if self.store is not None:
            self.store.write(self._key, state.to_tensors())


def _advice(job: Job, journal: _Journal) -> str:
    kept = f" The {journal.done} finished steps are kept for the same request." * bool(
        journal.store and journal.done
    )
    return (
        f"Step {journal.done + 1} of {job.given.clip_shape()} ran out of memory, even in low-memory mode. "
        f"Use a smaller canvas, fewer frames or fewer references, or close other programs.{kept}"
    )
