"""All that the core tells its caller: errors, notes, log lines and progress, and how a caller cancels."""

import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

FAILED, USER_ERROR, INTERRUPTED = 1, 2, 130  # exit statuses


class H3Error(ValueError):
    """An error that the user can mend. The message stands alone: the input, its value and the remedy."""


class OutOfMemory(H3Error, MemoryError):
    """An out-of-memory error, for a retry to catch or else for the user to read."""


class RankLost(H3Error):
    """The error that a process which shared the work has ended, as when the system is short of memory."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            "A rank was lost, so the job stopped. Run it again to go on from any work that was kept. "
            f"The cause: {cause}"
        )


class Cancelled(Exception):
    """The exception that is raised when a call's `cancel` or `H3Pipeline.cancel` stops the work."""


def stop_if_set(*cancels: threading.Event | None) -> None:
    """Raises `Cancelled` if any of these events is set."""
    if any(cancel is not None and cancel.is_set() for cancel in cancels):
        raise Cancelled("Cancelled. The same call again goes on from any work that was kept.")


def check_transformers_imports() -> None:
    """Refuses an install in which transformers, or a compiled library that it needs, cannot be imported.

    transformers imports those only on use, where their errors would pass for a fault of the user's files.
    """
    for package in "tokenizers", "torchvision", "transformers":
        try:
            import_module(package)
        except Exception as error:  # a library built for another PyTorch raises whatever it runs into
            raise broken_install(package, error) from None


def broken_install(package: str, error: BaseException) -> H3Error:
    """Builds the error for a package that failed to import, with the root cause and a remedy."""
    while error.__cause__ is not None:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    pip = f"{sys.executable} -m pip"
    remedy = f"Run: {pip} install -U transformers"
    if package == "torchvision":  # pip would also replace PyTorch, on Windows by a build without CUDA
        remedy = "Install the torchvision that belongs to your PyTorch, from the same index."
    elif package == "tokenizers":  # the newest may be one that transformers does not accept
        remedy = f"Run: {pip} uninstall tokenizers, and then: {pip} install transformers"
    return H3Error(f"This Python's {package} is broken: it cannot be imported ({cause}). {remedy}")


# Called with (done, total). Raising from it cancels the work.
Progress = Callable[[int, int], None]
# Called with one line for the user.
Note = Callable[[str], None]


def no_progress(done: int, total: int) -> None:
    """Ignores a progress report. It is the callback for work that nobody watches."""


def no_notes(line: str) -> None:
    """Ignores a note for the user. It is the callback for work that nobody watches."""


class Event(NamedTuple):
    """One report to a callback: progress, a note about the result, or a log line about the work."""

    kind: Literal["progress", "note", "log"]
    text: str  # the line, or the name of the stage that has made progress
    done: int = 0
    total: int = 0
    row: int | None = None  # in a batch, the `line` of the row that this is about
    seed: int | None = None  # and which of its seeds
    preview: Any = None  # with `previews`, a small frame of a step's clip: [height, width, 3] in uint8


Callback = Callable[[Event], object]


class Reporter:
    """The link between one call and its caller: it sends events to the callback, and holds the `cancel`."""

    def __init__(self, callback: Callback = lambda event: None, cancel: threading.Event | None = None) -> None:
        self._callback, self.cancel = callback, cancel
        self.notes: list[str] = []

    @classmethod
    def for_caller(cls, callback: Callback | None, cancel: threading.Event | None = None) -> "Reporter":
        """Returns the reporter for a Python caller's arguments. Without a callback, it prints to stderr."""
        if cancel is not None and not hasattr(cancel, "is_set"):
            raise H3Error(f"cancel is {cancel!r}. Give a threading.Event, and set it to stop the call.")
        if callback is not None and not callable(callback):
            raise H3Error(f"The callback is {callback!r}. Give a function that takes an Event.")
        return cls(Console() if callback is None else callback, cancel)

    def __call__(self, event: Event) -> None:
        if event.kind == "note":
            self.notes.append(event.text)
        self._callback(event)

    def note(self, line: str) -> None:
        self(Event("note", line))

    def log(self, line: str) -> None:
        self(Event("log", line))

    def watch(self, stage: str) -> Progress:
        return lambda done, total: self(Event("progress", stage, done, total))


class Console:
    """The callback that prints notes, and a progress bar for each stage and each row that is under way."""

    def __init__(self) -> None:
        self._bars: dict[tuple[int | None, int | None], tqdm] = {}

    def __call__(self, event: Event) -> None:
        if event.kind != "progress":
            return tqdm.write(event.text, file=sys.stderr)
        clip = event.row, event.seed
        if clip in self._bars and self._bars[clip].desc != event.text:
            self._bars.pop(clip).close()
        if clip not in self._bars:
            self._bars[clip] = tqdm(desc=event.text, total=event.total, file=sys.stderr, dynamic_ncols=True)
        self._bars[clip].update(event.done - self._bars[clip].n)
        if event.done == event.total:
            self._bars.pop(clip).close()

    def close(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()
