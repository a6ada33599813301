"""Noticing that a run's data or model files change while it trains."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.identity import media_identity, path_identity
from ..base.reporting import H3Error

_REMEDY = "Undo the change to go on, or set allow_changes (--allow-changes on the command line) to accept it."


class Entry(NamedTuple):
    """One row of a dataset, reduced to what a run depends on."""

    location: str  # for messages
    content: object
    files: Sequence[Path]


class InputWatch:
    """A snapshot of a training run's input files, to notice if one changes while it trains."""

    def __init__(
        self, models: Sequence[Path], entries: Sequence[Entry], read_again: Callable[[], Sequence[Entry]]
    ) -> None:
        self._models, self._entries, self._read_again = models, entries, read_again
        media = [path for entry in entries for path in entry.files]
        self._digests = {path: path_identity(path, media_identity) for path in [*models, *media]}

    def check(self, media: Iterable[Path]) -> None:
        """Stops the run if any of these media, or a model's file, has other content now."""
        for path in [*media, *self._models]:
            if path_identity(path, media_identity) != self._digests[path]:
                raise H3Error(f"{path} was changed or removed during the run, so training stopped. {_REMEDY}")

    def check_all(self) -> None:
        """Stops training if any input, captions included, has changed so that it would be a different run."""
        self.check(self._digests)
        stopped = "The dataset was changed during the run, so training stopped"
        try:
            entries = self._read_again()
        except H3Error as error:
            raise H3Error(f"{stopped}. {error}") from None
        if len(entries) != len(self._entries):
            raise H3Error(f"{stopped}: it had {len(self._entries)} rows, and has {len(entries)}. {_REMEDY}")
        for was, now in zip(self._entries, entries, strict=True):
            if was.content != now.content:
                raise H3Error(f"{stopped}: the prompt or the files of {was.location} differ. {_REMEDY}")
