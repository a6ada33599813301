"""A batch's record on disk, which `docs/formats.md` describes.

New entries are added to a journal, so that each costs the same however many there are.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...base.reporting import H3Error
from ...base.writing import OWN_STATE, whole_file

FORMAT = "h3pack.batch"
VERSION = 1
_KEY = re.compile(r"[0-9a-f]{32}")  # it names a file, and the record may come from anywhere
_DAMAGE = ValueError, KeyError, TypeError, AttributeError, RecursionError


class KeptClip(NamedTuple):
    """A batch's record of a clip whose latents it has stored.

    A continuation fits after any whose `end` is its `after`.
    """

    key: str  # all that its row asked for
    after: str = ""
    end: str = ""
    content: str = ""  # of its latents file


class Written(NamedTuple):
    """A batch's record of an output file that it wrote, under a name that it has, had or is about to get."""

    name: str
    owner: str  # the list
    key: str  # all that decides the file
    content: str
    warnings: tuple[str, ...]  # on its health, which a run that leaves the file does not measure
    rows: tuple[dict[str, Any], ...] = ()  # that made it, as `kept_rows.py` writes them


class Record:
    """What the batches in one folder have written and sampled, as read from its hidden folder."""

    def __init__(self, folder: Path) -> None:
        self._path, self._journal = folder / "record.json", folder / "journal.jsonl"
        self.files: dict[str, dict[str, Written]] = {}  # by name, and then by content
        self.clips: dict[str, KeptClip] = {}
        self.lists: dict[str, set[str]] = {}  # the keys of each owner's clips
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                self._read(json.loads(self._path.read_bytes()))
            with suppress(FileNotFoundError, NotADirectoryError):
                for line in self._journal.read_bytes().splitlines():
                    with suppress(*_DAMAGE):  # a kill or a full disk cut it short, so its move never came
                        self._take_in(json.loads(line))
        except H3Error:
            raise
        except (OSError, *_DAMAGE):
            raise H3Error(
                f"{self._path}, the record of what was made here, is damaged or cannot be read. Use another "
                "folder, or delete it and move the clips away."
            ) from None

    def all_files(self) -> Iterator[Written]:
        for entries in self.files.values():
            yield from entries.values()

    def add_file(self, entry: Written) -> None:
        self._add({"files": [entry._asdict()]})

    def add_clip(self, clip: KeptClip, owner: str) -> None:
        self._add({"takes": [clip._asdict()], "lists": {owner: [clip.key]}})

    def save(self) -> None:
        """Writes a batch's whole record to disk, in place of the journal of single changes."""
        record = {
            "format": FORMAT,
            "format_version": VERSION,
            "files": [entry._asdict() for entry in self.all_files()],
            "takes": [clip._asdict() for clip in self.clips.values()],
            "lists": {owner: sorted(keys) for owner, keys in self.lists.items()},
        }
        with whole_file(self._path, OWN_STATE, is_precious=False) as file:
            file.write(json.dumps(record, indent=1).encode())
        with suppress(OSError):  # reading it again does no harm
            self._journal.unlink()

    def _add(self, entries: Mapping[str, Any]) -> None:
        try:
            with self._journal.open("ab") as file:
                file.write(f"\n{json.dumps(entries)}".encode())  # after a line that was cut short, too
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise H3Error(f"Cannot write {self._journal}: {error.strerror}.") from None
        self._take_in(entries)

    def _read(self, record: Mapping[str, Any]) -> None:
        if (version := record["format_version"]) > VERSION:
            raise H3Error(
                f"{self._path} is in format version {version}, from a later H3 Pack. Update the pack."
            )
        self._take_in({part: record[part] for part in ("files", "takes", "lists")})

    def _take_in(self, entries: Mapping[str, Any]) -> None:
        for entry in entries.get("files", ()):
            name, owner, key, content = (str(entry[field]) for field in Written._fields[:4])
            if b"\0" in os.fsencode(name):
                raise ValueError("No file has such a name.")
            warnings = tuple(map(str, entry.get("warnings", ())))
            rows = tuple(map(dict, entry.get("rows", ())))
            self.files.setdefault(name, {})[content] = Written(name, owner, key, content, warnings, rows)
        for entry in entries.get("takes", ()):
            clip = KeptClip(*(str(entry[field]) for field in KeptClip._fields))
            if _KEY.fullmatch(clip.key):
                self.clips[clip.key] = clip
        for owner, keys in entries.get("lists", {}).items():
            self.lists.setdefault(owner, set()).update(map(str, keys))
