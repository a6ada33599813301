"""The processes that `--devices N` starts beside its own: the same call, as ranks 1 and up."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ..base.errors import H3Error
from .child import Call, run_in_child
from .rank_info import WORKER_VARIABLE

_EXIT_SECONDS = 3  # from a process's connections closing to its status being known


class Workers:
    def __init__(self, call: Call, ranks: int, on_failure: Callable[[], object]) -> None:
        """Prepares the worker processes. `on_failure` runs in its own thread if one ends with no result."""
        # On Windows, PyTorch may not open the file under a user name that is not ASCII.
        folder = None if tempfile.gettempdir().isascii() else os.environ.get("PUBLIC")
        self.rendezvous = Path(tempfile.mkdtemp(prefix="h3-ranks-", dir=folder)) / "meeting"
        self._call, self._ranks, self._on_failure = call, ranks, on_failure
        self._failures: list[str] = []
        self._has_failed, self._is_stopping = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=self._supervise, args=(rank,)) for rank in range(1, ranks)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Ends the workers, and waits until all have gone."""
        self._is_stopping.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        shutil.rmtree(self.rendezvous.parent, ignore_errors=True)

    def first_failure(self) -> str | None:
        return self._failures[0] if self._has_failed.wait(_EXIT_SECONDS) else None

    def _supervise(self, rank: int) -> None:
        variables = {WORKER_VARIABLE: json.dumps([rank, self._ranks, str(self.rendezvous)])}
        try:
            with closing(run_in_child(self._call, variables)) as events:
                for _ in events:
                    if self._is_stopping.is_set():
                        return
        except (H3Error, OSError) as error:
            self._failures.append(f"on rank {rank}, {error}")
            self._has_failed.set()
            threading.Thread(target=self._on_failure, daemon=True).start()
