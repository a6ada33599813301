"""Remembers which seeds of a request were left half sampled, as ComfyUI changes a seed after each run."""

import torch

from ..base.identity import digest
from ..base.progress import Note
from .store import Store

_MOST_SEEDS = 8


class Unfinished:
    """The store's marker of an unfinished render: written with its first saved step, and removed at its end."""

    def __init__(self, store: Store, seed: int, note: Note) -> None:
        self._store, self._seed, self._note = store, seed, note
        self._key: str | None = None
        self._seeds: list[int] = []

    def begin(self, *request: object) -> None:
        """Looks up a request, given without its seed, and notes if it was left unfinished with another seed.

        A render's first job stands for the whole.
        """
        if self._key is not None:
            return
        self._key = digest("unfinished", request)
        saved = self._store.read(self._key)
        self._seeds = [] if saved is None else saved["seeds"].numpy().view("uint64").tolist()
        if self._seeds and self._seed not in self._seeds:
            self._note(
                f"This request was left unfinished with seed {self._seeds[-1]}, and starts over because the "
                f"seed is {self._seed} now. To go on instead, set it to {self._seeds[-1]}, and its control to "
                "fixed."
            )

    def mark(self) -> None:
        if self._key is not None and self._seed not in self._seeds:
            self._seeds = [*self._seeds, self._seed][-_MOST_SEEDS:]
            seeds = torch.tensor(self._seeds, dtype=torch.uint64).view(torch.int64)
            self._store.write(self._key, {"seeds": seeds})

    def end(self) -> None:
        if self._key is not None:
            self._store.remove(self._key)
