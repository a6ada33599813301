"""The one rule for writing files, which the commands, Python, the nodes, batches and training all follow.

A file appears under its name only when it is whole. It replaces another only if the user named that very path
and it holds the same `Kind` of thing. Any other file of ours that is in the way is first moved to a
`free_name`. The exception is `OWN_STATE`.
"""

import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock

from .reporting import H3Error

RESULT_IS_IN = "The result is in"  # how an error names a finished file that did not get its name
_SCANNER_WAITS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2.0)  # seconds between tries
_NO_LOCK = OSError, NotImplementedError  # another process has it, or the drive has no locks
_SIGNATURE_BYTES = 16


class Kind(NamedTuple):
    """A kind of file that a write may replace, told by its content and not by its name."""

    name: str  # as in "a file that is not a video"
    fits: Callable[[Path], bool]

    @classmethod
    def starting_with(cls, name: str, signature: bytes) -> "Kind":
        """Returns the kind of the files whose first bytes match a regular expression."""

        def fits(path: Path) -> bool:
            with path.open("rb") as file:
                return bool(re.match(signature, file.read(_SIGNATURE_BYTES), re.DOTALL))

        return cls(name, fits)


NOTHING = Kind("", lambda path: False)  # for a name that the pack chose
# A cache, a record, a report or a checkpoint, in a folder that the pack has claimed. Each follows from the one
# that it replaces. They are written often, so their owner calls `remove_abandoned_drafts`, once.
OWN_STATE = Kind("", lambda path: True)


@contextmanager
def whole_file(path: Path, replaces: Kind = NOTHING, is_precious: bool = True) -> Iterator[BinaryIO]:
    """Opens a file for an atomic write: if the block fails, nothing is left behind and an older file stays.

    What `is_precious` is never deleted once it is whole: if it cannot be placed, the error says where it is.
    """
    with _writing(path), _draft_in(path.parent) as draft:
        if replaces is not OWN_STATE:
            remove_abandoned_drafts(path.parent)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not is_precious:
                move(draft, path, replaces)
        except BaseException:
            _remove(draft)
            raise
        if is_precious:
            with _keeping(draft, path.suffix, str(path)):
                move(draft, path, replaces)


@contextmanager
def whole_set(folder: Path, older: Callable[[], Sequence[Path]], aside: Path) -> Iterator[Path]:
    """Gives a hidden folder for files that belong together, and then moves all of them into `folder`, or none.

    The `older` set is first moved into the new folder `aside`, so the two are never mixed, even by a kill.
    """
    with _draft_in(folder) as drafts:
        remove_abandoned_drafts(folder)
        try:
            drafts.mkdir()
            yield drafts
            for draft in drafts.iterdir():
                with suppress(PermissionError), draft.open("r+b") as file:  # a scanner may have it just now
                    os.fsync(file.fileno())
        except BaseException:
            _remove(drafts)
            raise
        with _keeping(drafts, "", f"the files in {folder}"):
            moves = [(path, aside / path.name) for path in older()]
            if moves:
                aside.mkdir()
            try:
                _move_all([*moves, *((draft, folder / draft.name) for draft in sorted(drafts.iterdir()))])
            finally:
                with suppress(OSError):
                    aside.rmdir()  # which only an empty folder allows
        _remove(drafts)


def move(source: Path, target: Path, replaces: Kind = NOTHING) -> None:
    """Renames a file or folder. Refuses if that would replace anything but the given kind of file."""
    _check_replaceable(target, replaces)
    _patiently(lambda: source.replace(target))


def free_name(path: Path) -> Path:
    """Returns the path if nothing is there, or else the first that is free of name.2.ext, name.3.ext, …"""
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(2))
    return next(each for each in numbered if not os.path.lexists(each)) if os.path.lexists(path) else path


def make_folder(folder: Path) -> None:
    """Makes a folder and those above it, unless they exist."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise H3Error(f"Cannot make the folder {folder}: {error.strerror}.") from None


def check_writable(path: Path, replaces: Kind = NOTHING) -> None:
    """Refuses an output path that cannot be written, so that the user learns of it before the render."""
    with _writing(path):
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a device or a pipe"
            raise H3Error(f"Cannot write {path}: it is {kind}. Name a file.")
        _check_replaceable(path, replaces)
        # Under its own name, which the file system may refuse, but out of the way of an older file.
        trial = path.parent / f".h3-{secrets.token_hex(4)}"
        trial.mkdir()
        try:
            (trial / path.name).touch()
        finally:
            shutil.rmtree(trial, ignore_errors=True)


def remove_abandoned_drafts(folder: Path) -> None:
    """Deletes the half-written files of killed processes, which are known by their freed locks."""
    for path in list(folder.glob(".h3-*.lock")):
        lock = FileLock(path, timeout=0)
        with suppress(*_NO_LOCK):
            with lock:
                _remove(path.with_suffix(".part"))
            path.unlink()


def _check_replaceable(path: Path, kind: Kind) -> None:
    if kind is OWN_STATE or not path.exists():
        return
    if kind is NOTHING:
        raise H3Error(f"Writing {path} would overwrite another file. Move that, or choose another name.")
    if path.is_file() and path.stat().st_size and not kind.fits(path):  # an empty file only reserves its name
        raise H3Error(
            f"Writing {path} would overwrite a file that is not {kind.name}. Move that, or choose another name."
        )


@contextmanager
def _keeping(draft: Path, suffix: str, target: str) -> Iterator[None]:
    """Saves a finished temporary file under a spare name if the block cannot move it into place.

    If that fails too, the temporary file stays.
    """
    spare = draft.with_name(f"{draft.stem.lstrip('.')}{suffix}")
    try:
        yield
    except (OSError, H3Error) as error:  # on Windows, a player that shows the older file is enough
        kept = draft
        with suppress(OSError):
            move(draft, spare)
            kept = spare
        cause = f"Cannot replace {target}: {error.strerror}." if isinstance(error, OSError) else error
        raise H3Error(f"{cause} {RESULT_IS_IN} {kept}.") from None
    except KeyboardInterrupt:
        with suppress(OSError):
            draft.replace(spare)
        raise


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Renames several files as one step: if one fails or the user interrupts, all are renamed back."""
    try:
        for source, target in moves:
            move(source, target)
    except BaseException:
        for source, target in reversed(moves):
            with suppress(OSError, H3Error):  # it was not moved, so its old name is still taken
                move(target, source)
        raise


def _remove(path: Path) -> None:
    with suppress(OSError):
        _patiently(lambda: shutil.rmtree(path) if path.is_dir() else path.unlink())


def _patiently(change: Callable[[], object]) -> None:
    """Retries a file operation for up to five seconds while its permission is denied.

    On Windows, virus scanners and indexers hold each new file for a moment.
    """
    for seconds in _SCANNER_WAITS:
        try:
            change()
            return
        except PermissionError:
            time.sleep(seconds)
    change()


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """Gives a hidden name for a temporary file, with a lock that tells other processes that it is in use."""
    draft = folder / f".h3-{secrets.token_hex(6)}.part"
    lock = FileLock(draft.with_suffix(".lock"), timeout=0)
    try:
        with suppress(*_NO_LOCK):
            lock.acquire()
        yield draft
    finally:
        lock.release()
        _remove(Path(lock.lock_file))  # or a finished draft that stays would pass for an abandoned one


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        if not path.parent.is_dir():
            raise H3Error(f"Cannot write {path}: the folder {path.parent} does not exist.")
        yield
    except OSError as error:
        raise H3Error(f"Cannot write {path}: {error.strerror or error}.") from None
