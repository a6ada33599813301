"""What a training node shows while it runs: its progress bar, its iteration and time left, and its plot."""

import math
import time
from contextlib import suppress
from typing import Any

import comfy.utils
from tqdm import tqdm

from ...h3.training.checkpoint import History
from ...h3.training.loop import STAGE
from ...h3.training.plots import loss_curves, reward_curves
from ...h3.training.run_folder import FinetuneFolder, RunFolder
from .storage import as_output
from .watching import send_to_page, show_status

PLOT_EVENT = "h3pack.plot"  # which js/plot.js listens for


class TrainingView:
    """A training run as its node shows it, built from what the child process reports."""

    def __init__(self, folder: RunFolder, iterations: int) -> None:
        self._folder, self._iterations = folder, iterations
        self._history: History = []
        self._stage, self._bar = "", comfy.utils.ProgressBar(1)
        self._first: tuple[float, int] | None = None  # the time and the count of training's first progress

    def advance(self, stage: str, done: int, total: int) -> None:
        """Moves the progress bar, and says which iteration is under way and how long the rest will take."""
        if stage != self._stage:  # a bar that has been full reports nothing less
            self._stage, self._bar = stage, comfy.utils.ProgressBar(total)
        self._bar.update_absolute(done, total)
        if stage != STAGE:
            return
        iteration = min(len(self._history) + 1, self._iterations)
        # Timed from here, so that loading and the first iteration's warm-up do not count.
        self._first = self._first or (time.monotonic(), done)
        began, done_then = self._first
        if done == done_then:
            show_status(f"Iteration {iteration} of {self._iterations}.")
        else:
            left = tqdm.format_interval((time.monotonic() - began) / (done - done_then) * (total - done))
            show_status(f"Iteration {iteration} of {self._iterations}, with {left} left.")

    def follow(self, rows: History) -> None:
        """Takes the last rows of the run's history, and sends the plot to the page that queued the run."""
        if not rows:
            return
        self._history[int(rows[0]["iteration"]) - 1 :] = rows
        send_to_page(PLOT_EVENT, {"plot": self.plot()})

    def plot(self) -> dict[str, Any]:
        """Describes the run's plot for js/plot.js to draw: its curves, and any frames of its latest samples."""
        plot: dict[str, Any] = {"run_name": self._folder.path.name, "iterations": len(self._history)}
        if isinstance(self._folder, FinetuneFolder):
            curves = loss_curves(self._history)
            with suppress(FileNotFoundError):  # its time makes the browser fetch it anew
                plot["frames"] = as_output(self._folder.strip) | {"time": self._folder.strip.stat().st_mtime}
        else:
            curves = reward_curves(self._history)
        plot["curves"] = {
            name: [(iteration, value) for iteration, value in curve.items() if math.isfinite(value)]
            for name, curve in curves.items()
        }
        return plot
