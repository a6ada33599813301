"""The store: a folder of tensors by key, bounded in size. Whatever goes wrong in it costs only its content."""

import os
import re
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ..base.identity import digest, pack_identity
from ..base.reporting import H3Error, Note
from ..base.writing import OWN_STATE, remove_abandoned_drafts, whole_file
from ..weights.tensor_files import as_safetensors, open_file

FORMAT = "h3pack.kept"
VERSION = 1
LIMIT_BYTES = 2_000_000_000
# The folder may be one of the user's own, so only such names are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{64}\.h3kept")


class Store:
    """A cache of tensors on disk. What another `code` wrote is not used: by default, any other H3 Pack."""

    def __init__(self, folder: Path, note: Note, limit_bytes: int = LIMIT_BYTES, code: str = "") -> None:
        self._folder, self._note, self._limit_bytes, self._code = folder, note, limit_bytes, code
        self._has_warned = False
        self._sizes: OrderedDict[Path, int] = OrderedDict()  # of the entries, with the longest unused first
        self._total = 0
        self._listed_at: int | None = None  # the folder's time when `_sizes` was last right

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
                if path in self._sizes:
                    self._sizes.move_to_end(path)
                return tensors
        self._note(f"The kept work in {path} is damaged, so it is being done again.")
        return None

    def write(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        content, path = as_safetensors(tensors, _metadata(key, tensors)), self._path(key)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._listed_at != self._folder.stat().st_mtime_ns:  # another render has been here
                self._list()
            self._listed_at = None
            self._make_room(path, len(content))
            with whole_file(path, OWN_STATE, is_precious=False) as file:
                file.write(content)
            self._listed_at = self._folder.stat().st_mtime_ns
        except (OSError, H3Error) as error:
            if not self._has_warned:
                cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2].rstrip(".")
                self._note(f"Warning: work cannot be kept in {self._folder} ({cause}), so it may not resume.")
            self._has_warned = True

    def remove(self, key: str) -> None:
        with suppress(OSError):
            self._path(key).unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{digest(key, VERSION, self._code or pack_identity())}.h3kept"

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

    def _make_room(self, path: Path, size: int) -> None:
        self._total += size - self._sizes.pop(path, 0)
        while self._sizes and self._total > self._limit_bytes:
            unused, freed = self._sizes.popitem(last=False)
            self._total -= freed
            with suppress(OSError):
                unused.unlink()
        self._sizes[path] = size


def _metadata(key: str, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {"format": FORMAT, "format_version": str(VERSION), "checksum": digest(key, dict(tensors))}
