"""How far a run has come, and saving that: as it goes, and when it is stopped."""

import threading
from collections.abc import Callable
from contextlib import suppress

from ..base.reporting import H3Error
from ..base.stopping import uninterrupted
from ..pipeline.context import Context
from .checkpoint import History, Identity, Learner, restore_checkpoint, save_checkpoint, was_finished
from .run_folder import RunFolder
from .settings import LoraSettings

Metrics = dict[str, float]


class RunState:
    """A run's learner and history, which change together so that any thread can save them at any time.

    Every rank holds all of both. So the first, which alone writes, needs no other rank to save.
    """

    def __init__(
        self,
        context: Context,
        folder: RunFolder,
        format: str,
        identity: Identity,
        settings: LoraSettings,
        learner: Learner,
    ) -> None:
        self._context, self._folder, self._format, self._identity = context, folder, format, identity
        self._settings, self._learner = settings, learner
        self.history: History = []
        self.saved = 0  # iterations
        self._is_whole = True  # the learner is as the history's last iteration left it
        self._is_stopped = False
        self._lock = threading.RLock()

    def restore(self, allow_changes: bool) -> None:
        """Goes on from the folder's checkpoint, if it has one, and writes the files that follow from it."""
        ranks, checkpoint = self._context.ranks, self._folder.checkpoint
        if ranks.is_first and checkpoint.exists():
            self.history = restore_checkpoint(
                checkpoint, self._format, self._learner, self._identity, allow_changes, self._context.note
            )
            # Training further would replace a finished LoRA, which may have been the better one.
            self._publish(keeps_copy=was_finished(checkpoint) and len(self.history) < self._settings.iterations)
        self.history = ranks.gather(self.history)[0]
        if self.history:
            ranks.copy_from_first(self._learner.state().values())
        self.saved = len(self.history)

    def add_iteration(self, metrics: Metrics, update: Callable[[], Metrics]) -> None:
        """Applies a training iteration's last update to the LoRA, and records it with its metrics."""
        with uninterrupted(), self._lock:
            self._is_whole = False
            try:
                self.history.append({"iteration": len(self.history) + 1, **metrics, **update()})
            except H3Error:  # the update was refused, as for a NaN, before it changed anything
                self._is_whole = True
                raise
            self._is_whole = True

    def save(self, measured: Metrics) -> None:
        """Saves a training run: its last metrics, its checkpoint, and then its LoRA and plot."""
        with uninterrupted(), self._lock:
            for name, value in measured.items():
                self.history[-1].setdefault(name, value)  # a GPU would measure it a little differently again
            if not self._context.ranks.is_first:
                self.saved = len(self.history)
                return
            if self.saved < len(self.history):
                self._folder.make_room(len(self.history))
            is_finished = len(self.history) >= self._settings.iterations
            save_checkpoint(
                self._folder.checkpoint, self._format, self._learner, self._identity, self.history, is_finished
            )
            self.saved = len(self.history)
            self._publish()

    def save_at_stop(self) -> None:
        """Saves the finished iterations of a run that is being stopped, and says so. It hides no error."""
        with uninterrupted(), self._lock:
            if self._is_stopped or not self.history:
                return
            self._is_stopped = True
            done, cause = len(self.history), ""
            if self.saved < done and self._is_whole:
                _tell(self._context.log, f"Stopping. Saving iteration {done}…")
                try:
                    self.save({})
                except Exception as error:
                    cause = f" {error}"
            stopped = f"Stopped after iteration {done} of {self._settings.iterations}"
            if self.saved == done:
                _tell(self._context.note, f"{stopped}, which is saved. Run it again to go on.{cause}")
            else:
                _tell(
                    self._context.note,
                    f"Warning: {stopped}, but those after {self.saved} are not saved.{cause}",
                )

    def _publish(self, keeps_copy: bool = False) -> None:
        every = self._settings.keep_every
        if keeps_copy and every:
            every = 1
        for problem in self._folder.publish(self._learner.adapter, self.history, every):
            if len(self.history) >= self._settings.iterations or self._is_stopped:
                raise H3Error(f"{problem} The checkpoint is safe: run the same command again to write it.")
            self._context.note(f"Warning: {problem} Training goes on.")


def _tell(tell: Callable[[str], None], line: str) -> None:
    """Reports a line while training stops, and ignores errors: the callback or terminal may be the cause."""
    with suppress(BaseException):
        tell(line)
