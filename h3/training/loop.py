"""The loop of every kind of training: begun or resumed, saved as it goes, on one rank or several."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, TypeVar

from ..base.memory import is_out_of_memory
from ..base.reporting import H3Error, Progress
from ..base.stopping import saving_if_stopped
from ..pipeline.context import Context
from .checkpoint import History, Identity, Learner
from .inputs import InputWatch
from .networks import Networks
from .run_folder import RunFolder
from .run_state import Metrics, RunState
from .settings import LoraSettings

Folder = TypeVar("Folder", bound=RunFolder)
# Called with the last rows of a run's history, whenever they are new or have changed.
Follow = Callable[[History], None]

STAGE = "Training"  # in the progress of its iterations


class Work(NamedTuple):
    """The functions that the training loop calls for each iteration, in their order."""

    # A stop may come anywhere in this. So it may move the LoRA only if every iteration is saved.
    iterate: Callable[[int, Progress], Metrics]
    update: Callable[[], Metrics] = dict  # moves the LoRA, quickly and with no other rank: a stop waits for it
    measure: Callable[[], Metrics] = dict  # before a save
    preview: Callable[[int], None] = lambda iteration: None  # after any save, so that it cannot cost one


class Method(ABC, Generic[Folder]):
    """The base class for a kind of training. An instance holds a run's inputs: all that decides the result."""

    FORMAT: ClassVar[str]  # of its checkpoint
    networks: Networks
    settings: LoraSettings

    @abstractmethod
    def identity(self) -> Identity:
        """Returns the settings and file digests that a checkpoint must match for the run to resume from it."""

    @abstractmethod
    def check_alike(self, context: Context) -> None:
        """Refuses to train if the ranks were given different settings, data or models."""

    @abstractmethod
    def media(self, iteration: int) -> list[Path]:
        """Returns the dataset's files that an iteration learns from."""

    def is_unfinished(self, folder: Folder, history: History) -> bool:
        """Says whether training was stopped before its last iteration was evaluated and previewed."""
        return False

    @abstractmethod
    def begin(self, context: Context, folder: Folder, learner: Learner, remaining: range) -> Work:
        """Loads what the remaining iterations need, and returns the functions that run each of them."""

    @abstractmethod
    def summary(self, unsaved: History) -> str:
        """Sums up the iterations since the last save in a few words, for the log."""

    @abstractmethod
    def results(self, folder: Folder, history: History) -> dict[str, object]:
        """Returns what `--json` says of a finished run of this kind, beside its files."""


def train(
    context: Context,
    run: Method[Folder],
    folder: Folder,
    inputs: InputWatch,
    allow_changes: bool,
    follow: Follow,
) -> History:
    """Trains up to `run.settings.iterations`, going on from the folder's checkpoint if it has one.

    Of several ranks, the first alone reads that checkpoint and writes the results.
    """
    settings, identity, ranks = run.settings, run.identity(), context.ranks
    run.check_alike(context)
    history: History = []
    with folder.claimed() if ranks.is_first else nullcontext():
        try:
            learner = Learner(run.networks.dit.build(context.dtype), settings, context.device)
            state = RunState(context, folder, run.FORMAT, identity, settings, learner)
            state.restore(allow_changes)
            history, done = state.history, len(state.history)
            follow(history)
            is_unfinished = ranks.gather(
                0 < done <= settings.iterations and run.is_unfinished(folder, history)
            )[0]
            remaining = range(done + 1, settings.iterations + 1)
            if not remaining and not is_unfinished:
                context.note(f"This run has done {done} iterations already. Ask for more to go on.")
                return history
            if history:
                context.note(f"Resuming after iteration {done} of {settings.iterations}.")

            work = run.begin(context, folder, learner, remaining)
            with saving_if_stopped(state.save_at_stop):
                if is_unfinished:
                    _save(work, state, inputs)
                    follow(history[-1:])
                    work.preview(done)
                _iterate(context, run, work, state, inputs, remaining, follow)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            kept = "those before it are"
            if history and state.saved < len(history):
                kept = f"the first {state.saved} are"
            raise H3Error(
                f"Iteration {len(history) + 1} ran out of memory; {kept} saved. Keep fewer weights on the "
                "device (weight_memory, --weight-memory), or use a smaller canvas, fewer frames or a lower "
                "rank."
            ) from None
    return history


def _iterate(
    context: Context,
    run: Method[Folder],
    work: Work,
    state: RunState,
    inputs: InputWatch,
    remaining: range,
    follow: Follow,
) -> None:
    settings, progress = run.settings, context.watch(STAGE)
    finished, parts = 0, 1

    def advance(done: int, total: int) -> None:
        nonlocal parts
        parts = total
        if done < total:  # a cancel strikes here, and must not cost an iteration that shows as done
            progress(finished * total + done, len(remaining) * total)

    for iteration in remaining:
        media = run.media(iteration)
        inputs.check(media)
        metrics = work.iterate(iteration, advance)
        inputs.check(media)
        context.ranks.barrier()  # each machine has checked its own files
        state.add_iteration(metrics, work.update)
        if settings.saves_after(iteration):
            unsaved = state.history[state.saved :]
            _save(work, state, inputs)
            context.log(f"Iteration {iteration} of {settings.iterations}: {run.summary(unsaved)}.")
        follow(state.history[-1:])
        finished += 1
        progress(finished * parts, len(remaining) * parts)
        work.preview(iteration)


def _save(work: Work, state: RunState, inputs: InputWatch) -> None:
    measured = work.measure()
    inputs.check_all()
    state.save(measured)
