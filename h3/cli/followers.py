"""The processes that `--devices N` starts beside its own: the same command, as ranks 1 and up."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from ..errors import H3Error
from .child import run_in_child

_EXIT_SECONDS = 3  # from a process's connections closing to its status being known


class Followers:
    def __init__(self, arguments: Sequence[str], ranks: int, on_failure: Callable[[], object]) -> None:
        """`on_failure` is called in a thread of its own when one of them ends without a result."""
        # On Windows, PyTorch may not open the file under a user name that is not ASCII.
        folder = None if tempfile.gettempdir().isascii() else os.environ.get("PUBLIC")
        self.meeting = Path(tempfile.mkdtemp(prefix="h3-ranks-", dir=folder)) / "meeting"
        self._arguments, self._on_failure = arguments, on_failure
        self._failures: list[str] = []
        self._has_failed, self._is_stopping = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=self._keep, args=(rank,)) for rank in range(1, ranks)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Returns when all have ended."""
        self._is_stopping.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        shutil.rmtree(self.meeting.parent, ignore_errors=True)

    def first_failure(self) -> str | None:
        return self._failures[0] if self._has_failed.wait(_EXIT_SECONDS) else None

    def _keep(self, rank: int) -> None:
        command, *flags = self._arguments
        try:
            with closing(run_in_child([command, "--follow", str(rank), str(self.meeting), *flags])) as events:
                for _ in events:
                    if self._is_stopping.is_set():
                        return
        except (H3Error, OSError) as error:
            self._failures.append(f"on rank {rank}, {error}")
            self._has_failed.set()
            threading.Thread(target=self._on_failure, daemon=True).start()
