"""How the core reports progress, notes and log lines: the events, and the callback that prints them."""

import sys
from collections.abc import Callable
from typing import Literal, NamedTuple

from tqdm import tqdm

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


Callback = Callable[[Event], object]


class Reporter:
    """Turns the core's notes and progress into events for one callback, and collects the notes."""

    def __init__(self, callback: Callback = lambda event: None) -> None:
        self._callback = callback
        self.notes: list[str] = []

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
    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def __call__(self, event: Event) -> None:
        if event.kind != "progress":
            return tqdm.write(event.text, file=sys.stderr)
        if self._bar is None or self._bar.desc != event.text:
            self.close()
            self._bar = tqdm(desc=event.text, total=event.total, file=sys.stderr, dynamic_ncols=True)
        self._bar.update(event.done - self._bar.n)
        if event.done == event.total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
