"""The loop of every kind of training: begun or resumed, saved as it goes, on one rank or several."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import ClassVar, Generic, NamedTuple, TypeVar

from ..base.memory import is_out_of_memory
from ..base.reporting import H3Error, Progress
from ..pipeline.context import Context
from .checkpoint import History, Identity, Learner, restore_checkpoint, save_checkpoint
from .networks import Networks
from .run_folder import RunFolder
from .settings import LoraSettings

Metrics = dict[str, float]
Folder = TypeVar("Folder", bound=RunFolder)


class Work(NamedTuple):
    """The two functions that the training loop calls for each iteration: the update, and then a preview."""

    iterate: Callable[[int, Progress], Metrics]  # moves the LoRA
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
    def begin(self, context: Context, folder: Folder, learner: Learner, remaining: range) -> Work:
        """Loads what the remaining iterations need, and returns the functions that run each of them."""

    @abstractmethod
    def summary(self, unsaved: History) -> str:
        """Sums up the iterations since the last save in a few words, for the log."""

    @abstractmethod
    def results(self, folder: Folder, history: History) -> dict[str, object]:
        """Returns what `--json` says of a finished run of this kind, beside its files."""


def train(context: Context, run: Method[Folder], folder: Folder, allow_changes: bool = False) -> History:
    """Trains up to `run.settings.iterations`, going on from the folder's checkpoint if it has one.

    Of several ranks, the first alone reads that checkpoint and writes the results.
    """
    settings, identity, ranks = run.settings, run.identity(), context.ranks
    run.check_alike(context)
    history: History = []
    saved = 0

    def publish() -> None:
        for problem in folder.publish(learner.adapter, history, settings.keep_every):
            if len(history) >= settings.iterations:
                raise H3Error(f"{problem} The checkpoint is safe: run the same command again to write it.")
            context.note(f"Warning: {problem} Training goes on.")

    with folder.claimed() if ranks.is_first else nullcontext():
        try:
            learner = Learner(run.networks.dit.build(context.dtype), settings, context.device)
            if ranks.is_first and folder.checkpoint.exists():
                history = restore_checkpoint(
                    folder.checkpoint, run.FORMAT, learner, identity, allow_changes, context.note
                )
                publish()
            history = ranks.gather(history)[0]
            if history:
                ranks.copy_from_first(learner.state().values())
            saved = len(history)
            remaining = range(saved + 1, settings.iterations + 1)
            if not remaining:
                context.note(f"This run has done {saved} iterations already. Ask for more to go on.")
                return history
            if history:
                context.note(f"Resuming after iteration {saved} of {settings.iterations}.")

            work = run.begin(context, folder, learner, remaining)
            progress = context.watch("Training")
            for iteration in remaining:
                metrics = work.iterate(iteration, partial(_advance, progress, remaining, iteration))
                history.append({"iteration": iteration, **metrics})
                if settings.saves_after(iteration):
                    summary = run.summary(history[saved:])
                    if ranks.is_first:
                        save_checkpoint(folder.checkpoint, run.FORMAT, learner, identity, history)
                        publish()
                    saved = iteration
                    context.log(f"Iteration {iteration} of {settings.iterations}: {summary}.")
                work.preview(iteration)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            kept = "those before it are" if saved == len(history) else f"the first {saved} are"
            raise H3Error(
                f"Iteration {len(history) + 1} ran out of memory; {kept} saved. Keep fewer weights on the "
                "device (weight_memory, --weight-memory), or use a smaller canvas, fewer frames or a lower "
                "rank."
            ) from None
    return history


def _advance(progress: Progress, iterations: range, iteration: int, done: int, total: int) -> None:
    progress(iterations.index(iteration) * total + done, len(iterations) * total)
