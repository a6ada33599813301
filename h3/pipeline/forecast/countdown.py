"""Tells which step a render is at and how long is left, over all its passes."""

import time
from collections.abc import Sequence

from .estimate import describe_time
from .timings import Timings, Work


class Countdown:
    """The steps of a render, which are timed as they run. Those to come go by them, or by earlier renders."""

    def __init__(self, steps: Sequence[Work], timings: Timings) -> None:
        self._steps, self._timings = steps, timings
        self._took: dict[Work, float] = {}  # of the latest step of each kind, with the newest last
        self._begun = 0.0

    def begin(self, number: int) -> str:
        """Notes that the step of this number, counted from 0, begins. Returns the line that tells the user."""
        self._begun = time.perf_counter()
        step, total = number + 1, len(self._steps)
        left = [self._seconds(work) for work in self._steps[number:]]
        if None in left:
            return f"Step {step} of {total}."
        return f"Step {step} of {total}, about {describe_time(sum(filter(None, left)))} left."

    def end(self, number: int) -> None:
        self._took.pop(self._steps[number], None)
        self._took[self._steps[number]] = time.perf_counter() - self._begun

    def _seconds(self, work: Work) -> float | None:
        seconds = self._took.get(work) or self._timings.seconds(work)
        if seconds is None and self._took:
            latest = list(self._took)[-1]
            return self._took[latest] * work.amount / latest.amount
        return seconds
