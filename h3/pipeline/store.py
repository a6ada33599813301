"""A disk cache of tensors by key, bounded in size. Whatever goes wrong in it costs only its content."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ..base.identity import digest, pack_identity
from ..base.reporting import H3Error, Note
from ..base.writing import OWN_STATE, remove_abandoned_drafts, whole_file
from ..weights.tensor_files import as_safetensors, open_file
from .forecast.timings import FOLDER, Timings

FORMAT = "h3pack.kept"
VERSION = 1
LIMIT_BYTES = 2_000_000_000
# The folder may be one of the user's own, so only such names are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{64}\.h3kept")


class Store:
    """A cache of tensors on disk, whose entries count only for the version of the `code` that wrote them."""

    def __init__(self, folder: Path, note: Note, limit_bytes: int = LIMIT_BYTES, code: str = "") -> None:
        self._folder, self._note, self._limit_bytes, self._code = folder, note, limit_bytes, code
        self._has_warned = False
        self._listing = _listing_of(folder)
        self._timings: dict[torch.device, Timings] = {}

    def timings(self, device: torch.device) -> Timings:
        """Returns a device's timings, which are kept beside the entries."""
        return self._timings.setdefault(device, Timings(self._folder / FOLDER, device))

    def read(self, key: str) -> dict[str, Tensor] | None:
        path = self._path(key)
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a folder that is not ours to read)
            return None
        with suppress(H3Error):
            stored = open_file(path)
            tensors = stored.read_all()
            if stored.metadata == _metadata(key, tensors):
                with suppress(OSError):
                    os.utime(path)
                self._listing.use(path)
                return tensors
        self._note(f"The kept work in {path} is damaged, so it is being done again.")
        return None

    def write(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        content, path = as_safetensors(tensors, _metadata(key, tensors)), self._path(key)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._listing.changing():
                self._listing.make_room(path, len(content), self._limit_bytes)
                with whole_file(path, OWN_STATE, is_precious=False) as file:
                    file.write(content)
        except (OSError, H3Error) as error:
            if not self._has_warned:
                cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2].rstrip(".")
                self._note(f"Warning: work cannot be kept in {self._folder} ({cause}), so it may not resume.")
            self._has_warned = True

    def remove(self, key: str) -> None:
        with suppress(OSError), self._listing.changing():
            self._listing.delete(self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / f"{digest(key, VERSION, self._code or pack_identity())}.h3kept"


class _Listing:
    """The sizes of a store's entries, which spare each write a look at all the others."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._sizes: OrderedDict[Path, int] = OrderedDict()  # with the longest unused first
        self._total = 0
        self._listed_at: int | None = None  # the folder's time when the sizes were last right

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Updates a disk cache's list of entry sizes if another process has written, before our own change.

        That change keeps the list up to date.
        """
        with self._lock:
            if self._listed_at != self._folder.stat().st_mtime_ns:
                self._list()
            self._listed_at = None
            yield
            self._listed_at = self._folder.stat().st_mtime_ns

    def use(self, path: Path) -> None:
        with self._lock, suppress(KeyError):
            self._sizes.move_to_end(path)

    def make_room(self, path: Path, size: int, limit_bytes: int) -> None:
        self._total += size - self._sizes.pop(path, 0)
        while self._sizes and self._total > limit_bytes:
            self.delete(next(iter(self._sizes)))
        self._sizes[path] = size

    def delete(self, path: Path) -> None:
        self._total -= self._sizes.pop(path, 0)
        with suppress(OSError):
            path.unlink()

    def _list(self) -> None:
        remove_abandoned_drafts(self._folder)
        entries = []
        for path in self._folder.iterdir():
            if _ENTRY.fullmatch(path.name):
                with suppress(OSError):  # another render may be tidying too
                    entries.append((path.stat(), path))
        entries.sort(key=lambda entry: entry[0].st_mtime_ns)
        self._sizes = OrderedDict((path, status.st_size) for status, path in entries)
        self._total = sum(self._sizes.values())


_listing_of = lru_cache(maxsize=8)(_Listing)  # each piece of work has a `Store` of its own


def _metadata(key: str, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {"format": FORMAT, "format_version": str(VERSION), "checksum": digest(key, dict(tensors))}
