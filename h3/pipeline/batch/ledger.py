"""Records what batches have made in a folder, so that none makes it again or replaces another's files.

`docs/formats.md` describes the record.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ...base.identity import content_identity, path_identity
from ...base.reporting import H3Error
from ...base.writing import OWN_STATE, whole_file
from ...media.film import Film
from ..deliver.latent_file import load_film, save_film

FORMAT = "h3pack.batch"
VERSION = 1
FOLDER = ".h3batch"
_KEY = re.compile(r"[0-9a-f]{32}")  # it names a file, and the record may come from anywhere


class KeptClip(NamedTuple):
    """The record of a batch's sampled clip. A continuation fits after any whose `end` is its `after`."""

    key: str  # all that its row asked for
    after: str = ""
    end: str = ""
    content: str = ""  # of its latents file


class _Written(NamedTuple):
    name: str
    owner: str  # the list
    key: str  # all that decides the file
    content: str
    warnings: tuple[str, ...]  # on its health, which a run that leaves the file does not measure


class Ledger:
    """The record of the files and latents that one list or film, the `owner`, has made in a folder.

    Other batches may share the folder. Reading the record changes nothing.
    """

    def __init__(self, folder: Path, owner: str) -> None:
        self._folder, self._owner = folder, owner
        self.scratch = folder / FOLDER / "scratch"
        self.older = folder / FOLDER / "replaced"  # the last version of each file that was made again
        self.has_replaced = False
        self._path = folder / FOLDER / "record.json"
        self._files: list[_Written] = []
        self._clips: dict[str, KeptClip] = {}
        self._lists: dict[str, list[str]] = {}
        self._read()

    @contextmanager
    def writing(self, other_folder: Path | None) -> Iterator[None]:
        """Locks the folder against other batches while this batch writes, and then removes its scratch."""
        lock = FileLock(self._path.with_name("lock"), timeout=0)
        try:
            for folder in filter(None, (self._path.parent, other_folder)):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise H3Error(f"Cannot make the folder {error.filename}: {error.strerror}.") from None
        with suppress(OSError, NotImplementedError):  # the drive has no locks
            try:
                lock.acquire()
            except Timeout:
                raise H3Error(
                    f"Another batch is writing in {self._folder}. Wait, or use another folder."
                ) from None
        try:
            self._read()
            self._save()
            self.scratch.mkdir(exist_ok=True)
            yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            lock.release()

    def is_current(self, path: Path, key: str) -> bool:
        return (entry := self._entry(path)) is not None and entry.key == key

    def warnings(self, path: Path, key: str) -> tuple[str, ...]:
        return entry.warnings if (entry := self._entry(path)) and entry.key == key else ()

    def check_is_free(self, path: Path) -> None:
        if not os.path.lexists(path) or ((entry := self._entry(path)) and entry.owner == self._owner):
            return
        whose = (
            f"another batch ({entry.owner}) wrote it" if entry else "this batch did not write it as it is now"
        )
        raise H3Error(f"{path} would be replaced, and {whose}. Move it, or name another output.")

    def write(self, path: Path, key: str, write: Callable[[Path], Sequence[str] | None]) -> None:
        """Writes an output file and records it. The `write` callback makes a draft, and may return warnings.

        The draft is on record before it has its name, so a kill leaves no unknown file.
        """
        warnings = write(draft := self.scratch / path.name)
        self._place(draft, path, key, tuple(warnings or ()))

    def rename(self, wanted: Mapping[Path, str]) -> None:
        """Renames output files that are still wanted under a new name, as after a row was put in above them."""
        missing = {key: path for path, key in wanted.items() if not self.is_current(path, key)}
        moving: dict[str, tuple[Path, tuple[str, ...]]] = {}
        for entry in self._files:
            path = self._folder / entry.name
            is_spare = entry.owner == self._owner and wanted.get(path) != entry.key
            if is_spare and entry.key in missing.keys() - moving and self._entry(path) == entry:
                with suppress(OSError):  # it is decoded again instead
                    moving[entry.key] = path.replace(self.scratch / entry.key), entry.warnings
        for key, (draft, warnings) in moving.items():
            with suppress(H3Error):
                self._place(draft, missing[key], key, warnings)

    def others(self, wanted: Collection[Path]) -> list[str]:
        """Returns the names of this list's output files that no row wants any more."""
        own = (entry for entry in self._files if entry.owner == self._owner)
        names = (entry.name for entry in own if self._entry(self._folder / entry.name) == entry)
        return sorted(set(names) - set(map(self._name, wanted)))

    def keys(self) -> tuple[Collection[str], Collection[str]]:
        """Returns the keys of all the kept clips, and those of all the files, that are on record."""
        return self._clips.keys(), {entry.key for entry in self._files}

    def kept(self, key: str) -> KeptClip | None:
        """Returns the record of a sampled clip, if its latents are still there and unchanged."""
        clip = self._clips.get(key)
        return clip if clip and clip.content == _content(self._latents(key)) else None

    def ending_in(self, end: str) -> list[KeptClip]:
        return [clip for key, clip in self._clips.items() if clip.end == end and self.kept(key)]

    def latents_of(self, key: str) -> Film:
        if self.kept(key) is None:
            raise H3Error("its latents were removed while the batch ran.")
        return load_film(self._latents(key))

    def keep(self, clip: KeptClip, film: Film) -> None:
        path = self._latents(clip.key)
        save_film(film, path)
        self._clips[clip.key] = clip._replace(content=_content(path))
        self._lists[self._owner] = sorted({*self._lists.get(self._owner, ()), clip.key})
        self._save()

    def keep_only(self, keys: Collection[str]) -> None:
        """Deletes the list's kept latents other than those of `keys`, unless another list uses them."""
        self._lists[self._owner] = sorted(keys)
        for key in self._clips.keys() - {key for keys in self._lists.values() for key in keys}:
            with suppress(OSError):
                self._latents(key).unlink(missing_ok=True)
                del self._clips[key]
        self._save()

    def _place(self, draft: Path, path: Path, key: str, warnings: tuple[str, ...]) -> None:
        self.check_is_free(path)
        new = _Written(self._name(path), self._owner, key, _content(draft), warnings)
        others = [entry for entry in self._files if entry.name != new.name]
        self._files = [*others, *filter(None, [self._entry(path)]), new]
        self._save()
        if path.exists() and path.suffix != ".csv":
            with suppress(OSError):
                self.older.mkdir(exist_ok=True)
                path.replace(self.older / path.name)
                self.has_replaced = True
        try:
            draft.replace(path)
        except OSError:  # another drive, or a player has the file open: `whole_file` copes, or says so
            with draft.open("rb") as source, whole_file(path, is_precious=False) as target:
                shutil.copyfileobj(source, target)

    def _entry(self, path: Path) -> _Written | None:
        """Returns the ledger's entry that matches a file's name and present content, or None."""
        name = self._name(path)
        entries = [entry for entry in self._files if entry.name == name]
        content = _content(path) if entries else None
        return next((entry for entry in reversed(entries) if entry.content == content), None)

    def _name(self, path: Path) -> str:
        return (path.relative_to(self._folder) if path.is_relative_to(self._folder) else path).as_posix()

    def _latents(self, key: str) -> Path:
        return self._path.with_name(f"{key}.h3latent")

    def _read(self) -> None:
        try:
            record = json.loads(self._path.read_bytes())
            if (version := record["format_version"]) > VERSION:
                raise H3Error(
                    f"{self._path} is in format version {version}, from a later H3 Pack. Update the pack."
                )
            self._files = [_written(entry) for entry in record["files"]]
            clips = (KeptClip(*(str(entry[name]) for name in KeptClip._fields)) for entry in record["takes"])
            self._clips = {clip.key: clip for clip in clips if _KEY.fullmatch(clip.key)}
            self._lists = {owner: list(map(str, keys)) for owner, keys in record["lists"].items()}
        except (FileNotFoundError, NotADirectoryError):
            pass
        except H3Error:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise H3Error(
                f"{self._path}, the record of what was made here, is damaged or cannot be read. Use another "
                "folder, or delete it and move the clips away."
            ) from None

    def _save(self) -> None:
        record = {
            "format": FORMAT,
            "format_version": VERSION,
            "files": [entry._asdict() for entry in self._files],
            "takes": [clip._asdict() for clip in self._clips.values()],
            "lists": self._lists,
        }
        with whole_file(self._path, OWN_STATE, is_precious=False) as file:
            file.write(json.dumps(record, indent=1).encode())


def _written(entry: Mapping[str, Any]) -> _Written:
    name, owner, key, content = (str(entry[field]) for field in _Written._fields[:-1])
    return _Written(name, owner, key, content, tuple(map(str, entry.get("warnings", ()))))


def _content(path: Path) -> str:
    return path_identity(path, content_identity)
