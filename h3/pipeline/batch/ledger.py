"""Puts a batch's files in their places, so that it makes nothing twice and loses nothing.

It never deletes or overwrites a clip. A file only ever moves by one rename, to a free name that is already on
record. One of its own that is in the way moves to the folder `replaced`, and any other is left alone.
"""

import errno
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...base.identity import content_identity, path_identity
from ...base.reporting import H3Error
from ...base.writing import (
    NOTHING,
    OWN_STATE,
    RESULT_IS_IN,
    free_name,
    make_folder,
    move,
    remove_abandoned_drafts,
    whole_file,
)
from ...diffusion.geometry import Canvas
from ...media.film import Film
from ..deliver.latent_file import load_film, save_film, saved_canvas
from .kept_rows import Row
from .record import KeptClip, Record, Written

FOLDER = ".h3batch"
_REPLACED = Path(FOLDER, "replaced")  # beside each file, and so on its drive


class Ledger:
    """The book-keeping of the files and latents that one batch, the `owner`, has made in a folder.

    Other batches may share the folder. Nothing changes outside `writing`.
    """

    def __init__(self, folder: Path, owner: str) -> None:
        self._folder, self._owner = folder, owner
        self._record = Record(folder / FOLDER)
        self.scratch = folder / FOLDER / "scratch"  # for drafts. One that cannot be moved on stays there
        self.encoded = self.scratch / "encoded"
        self.replaced: set[Path] = set()  # where this run has put the files that were in the way

    @contextmanager
    def writing(self, other_folder: Path | None) -> Iterator[None]:
        """Locks the folder against other batches while this batch writes, and then tidies up."""
        for folder in filter(None, (self._folder / FOLDER, other_folder)):
            make_folder(folder)
        lock = FileLock(self._folder / FOLDER / "lock", timeout=0)
        with suppress(OSError, NotImplementedError):  # the drive has no locks
            try:
                lock.acquire()
            except Timeout:
                raise H3Error(
                    f"Another batch is writing in {self._folder}. Wait, or use another folder."
                ) from None
        with ExitStack() as leaving:
            leaving.callback(lock.release)
            remove_abandoned_drafts(self._folder / FOLDER)
            self._record = Record(self._folder / FOLDER)
            self._record.save()
            leaving.callback(self._tidy)
            make_folder(self.scratch)
            self._take_up_drafts()
            yield

    def is_current(self, path: Path, key: str) -> bool:
        entry = self._entry(path)
        return entry is not None and entry.key == key

    def warnings(self, path: Path, key: str) -> tuple[str, ...]:
        entry = self._entry(path)
        return entry.warnings if entry is not None and entry.key == key else ()

    def drafts_in(self, path: Path) -> list[tuple[Row, Film]]:
        """Returns the list row and the saved latents of each clip in a batch's output file, to refine it.

        It returns none unless all of them are still kept.
        """
        entry = self._entry(path)
        keys = [str(row.get("take")) for row in entry.rows] if entry else []
        if entry is None or not all(map(self.kept, keys)):
            return []
        return [(row, self.latents_of(key)) for row, key in zip(entry.rows, keys, strict=True)]

    def check_is_free(self, path: Path) -> None:
        """Refuses an output name that is taken by a file which is not this batch's, or has changed since."""
        entry = self._entry(path)
        if not os.path.lexists(path) or (entry is not None and entry.owner == self._owner):
            return
        whose = (
            f"another batch ({entry.owner}) wrote it" if entry else "this batch did not write it as it is now"
        )
        raise H3Error(f"{path} would be replaced, and {whose}. Move it, or name another output.")

    def write(
        self,
        path: Path,
        key: str,
        write: Callable[[Path], Sequence[str] | None],
        rows: Sequence[Row] = (),
        beside: Callable[[Path], Sequence[Path]] = lambda path: (),
    ) -> None:
        """Writes an output file and records it. The `write` callback makes a draft, and may return warnings.

        `beside` finds the files that go with one, as a timeline's shots do. They are all replaced together.
        """
        self.check_is_free(path)
        draft = self._draft(path.name)
        for left in beside(draft):
            self._retire(left)
        warnings = tuple(write(draft) or ())
        try:
            for older in beside(path):
                self._set_aside(older)
            for new in beside(draft):
                self._put(new, Written("", self._owner, key, _content(new), ()), path.with_name(new.name))
        except H3Error as error:
            raise H3Error(f"{error} {RESULT_IS_IN} {self.scratch}.") from None
        entry = Written("", self._owner, key, _content(draft), warnings, tuple(rows))
        try:
            self._put(draft, entry, path)
        except H3Error as error:  # on Windows, a player that shows the older file is enough
            kept = free_name(self._folder / _REPLACED / path.name)  # where the next run finds it
            try:
                make_folder(kept.parent)
                self._put(draft, entry, kept)
            except H3Error:
                kept = draft
            raise H3Error(f"{error} {RESULT_IS_IN} {kept}.") from None

    def rename(self, wanted: Mapping[Path, str], inputs: Collection[Path]) -> None:
        """Renames a batch's finished files when their rows have moved, as after a row was put in above them.

        The `inputs`, which rows read, stay where they are.
        """
        try:
            self._rename(wanted, inputs)
        except KeyboardInterrupt:  # finishing takes a moment, and leaves no wanted file among the replaced
            self._rename(wanted, inputs)
            raise

    def others(self, wanted: Collection[Path]) -> list[str]:
        """Returns the names of this list's output files that no row wants any more."""
        paths = {self._folder / name for name in self._record.files} - set(wanted)
        entries = (self._entry(path) for path in paths if FOLDER not in Path(self._name(path)).parts)
        return sorted(entry.name for entry in entries if entry is not None and entry.owner == self._owner)

    def keys(self) -> tuple[Collection[str], Collection[str]]:
        """Returns the hashes of all the sampled clips and of all the output files in a batch's record."""
        return self._record.clips.keys(), {entry.key for entry in self._record.all_files()}

    def present_keys(self) -> set[str]:
        """Returns the hashes of this list's output files that are still there, under whatever name."""
        entries = (self._entry(self._folder / name) for name in self._record.files)
        return {entry.key for entry in entries if entry is not None and entry.owner == self._owner}

    def kept(self, key: str) -> KeptClip | None:
        """Returns the record of a sampled clip, if its latents are still there and unchanged."""
        clip = self._record.clips.get(key)
        return clip if clip and clip.content == _content(self._latents(key)) else None

    def canvases(self) -> set[Canvas]:
        """Returns the picture sizes at which a batch's stored clips were sampled."""
        found = set()
        for key in self._record.lists.get(self._owner, ()):
            with suppress(H3Error):  # it is sampled again
                found.add(saved_canvas(self._latents(key)))
        return found

    def ending_in(self, end: str) -> list[KeptClip]:
        return [clip for key, clip in self._record.clips.items() if clip.end == end and self.kept(key)]

    def latents_of(self, key: str) -> Film:
        if self.kept(key) is None:
            raise H3Error("its latents were removed while the batch ran.")
        return load_film(self._latents(key))

    def keep(self, clip: KeptClip, film: Film) -> None:
        """Stores a sampled clip's latents in the batch's folder, so that no later run samples it again."""
        path = self._latents(clip.key)
        draft = self._draft(path.name)
        save_film(film, draft)
        try:
            self._record.add_clip(clip._replace(content=_content(draft)), self._owner)
            self._retire(path)
            _move(draft, path)
        except H3Error as error:
            raise H3Error(f"{error} {RESULT_IS_IN} {draft}.") from None

    def keep_only(self, keys: Collection[str]) -> None:
        """Tidies after a batch without failures: latents that no list needs move to the folder `replaced`."""
        record = self._record
        record.lists[self._owner] = set(keys)
        for key in record.clips.keys() - set().union(*record.lists.values()):
            with suppress(H3Error):  # the next run tries again
                self._retire(self._latents(key))
                del record.clips[key]
        for entry in list(record.all_files()):  # of the names that files no longer have
            if entry.owner == self._owner and self._entry(self._folder / entry.name) != entry:
                del record.files[entry.name][entry.content]

    def _take_up_drafts(self) -> None:
        """Recovers the latents that an interrupted batch sampled and recorded, but left in temporary files."""
        for draft in list(self.scratch.glob("*.h3latent")):
            clip = self._record.clips.get(draft.stem)
            if clip is not None and clip.content == _content(draft):
                self._retire(self._latents(clip.key))
                _move(draft, self._latents(clip.key))

    def _tidy(self) -> None:
        shutil.rmtree(self.encoded, ignore_errors=True)
        with suppress(OSError):
            self.scratch.rmdir()
        with suppress(H3Error):  # the journal has it all
            self._record.save()

    def _rename(self, wanted: Mapping[Path, str], inputs: Collection[Path]) -> None:
        spare: defaultdict[str, list[Path]] = defaultdict(list)  # by key
        for entry in self._record.all_files():
            path = self._folder / entry.name
            if wanted.get(path) != entry.key and path.resolve() not in inputs:
                spare[entry.key].append(path)
        for path, key in wanted.items():
            for source in spare[key]:
                found = self._entry(source)
                if found is None or (found.owner, found.key) != (self._owner, key):
                    continue
                if source.parent not in (path.parent, path.parent / _REPLACED) or self.is_current(path, key):
                    continue
                with suppress(H3Error):  # it is decoded again instead
                    if older := self._set_aside(path):
                        spare[older.key].append(self._folder / older.name)
                    self._put(source, found, path)
                    self.replaced.discard(source)

    def _put(self, source: Path, entry: Written, path: Path) -> None:
        """Moves a batch's file into place after recording it there, so that a kill leaves no unknown file."""
        self.check_is_free(path)
        self._record.add_file(entry._replace(name=self._name(path)))
        if not _is_report(path):
            self._set_aside(path)
        _move(source, path)

    def _set_aside(self, path: Path) -> Written | None:
        """Moves a batch's earlier output of this name, if any, to `replaced`, and returns its record there."""
        self.check_is_free(path)
        entry = self._entry(path)
        if entry is None:
            return None
        aside = free_name(path.parent / _REPLACED / path.name)
        make_folder(aside.parent)
        self._put(path, entry, aside)
        self.replaced.add(aside)
        return entry._replace(name=self._name(aside))

    def _retire(self, path: Path) -> None:
        """Moves a file from a batch's hidden folder, if it exists, to `replaced` instead of deleting it."""
        if path.exists():
            make_folder(self._folder / _REPLACED)
            _move(path, free_name(self._folder / _REPLACED / path.name))

    def _draft(self, name: str) -> Path:
        self._retire(self.scratch / name)  # an earlier run's
        return self.scratch / name

    def _entry(self, path: Path) -> Written | None:
        """Returns the record's entry that matches a file's name and present content, or None."""
        entries = self._record.files.get(self._name(path))
        return entries.get(_content(path)) if entries else None

    def _name(self, path: Path) -> str:
        return (path.relative_to(self._folder) if path.is_relative_to(self._folder) else path).as_posix()

    def _latents(self, key: str) -> Path:
        return self._folder / FOLDER / f"{key}.h3latent"


def _move(source: Path, target: Path) -> None:
    try:
        move(source, target, OWN_STATE if _is_report(target) else NOTHING)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise H3Error(f"Cannot move {source.name} to {target}: {error.strerror}.") from None
        with source.open("rb") as draft, whole_file(target) as file:  # a folder for latents, on another drive
            shutil.copyfileobj(draft, file)
        with suppress(OSError):
            source.unlink()


def _is_report(path: Path) -> bool:
    """Says whether a file is the table of results, of which only the last run's is kept."""
    return path.suffix == ".csv"


def _content(path: Path) -> str:
    return path_identity(path, content_identity)
