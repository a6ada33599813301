"""Notes and progress bars. They go to stderr, which leaves stdout to --json."""

import sys

from tqdm import tqdm

from ..progress import Progress, unwatched

USER_ERROR = 2
INTERRUPTED = 130


class Console:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._bar: tqdm | None = None

    def __enter__(self) -> "Console":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def say(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def note(self, line: str) -> None:
        """Something about the result, which --json also lists."""
        self.notes.append(line)
        self.say(line)

    def watch(self, stage: str) -> Progress:
        self._close_bar()

        def advance(done: int, total: int) -> None:
            if self._bar is None:
                self._bar = tqdm(desc=stage, total=total, file=sys.stderr, dynamic_ncols=True)
            self._bar.update(done - self._bar.n)
            if done == total:
                self._close_bar()

        return advance

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


class Relayed(Console):
    """Passes everything on, and collects the notes whether or not the other does."""

    def __init__(self, other: Console) -> None:
        super().__init__()
        self._other = other

    def say(self, line: str) -> None:
        self._other.say(line)

    def note(self, line: str) -> None:
        self.notes.append(line)
        self._other.note(line)

    def watch(self, stage: str) -> Progress:
        return self._other.watch(stage)


class Unheard(Console):
    """Shows nothing, and only collects the notes."""

    def say(self, line: str) -> None:
        pass

    def watch(self, stage: str) -> Progress:
        return unwatched
