"""The callback that shows notes and progress bars. They go to stderr, which leaves stdout to --json."""

import sys

from tqdm import tqdm

from .progress import Event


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
