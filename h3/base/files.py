"""Checking users' paths, and writing files so that each appears under its name only when it is whole."""

import errno
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from .reporting import H3Error

AnyPath = str | os.PathLike[str]
_WINDOWS_LOOP = 1921  # ERROR_CANT_RESOLVE_FILENAME
_LONGEST_NAME = 255  # characters, on every usual file system
_SCANNER_WAITS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2.0)  # seconds between tries
_NO_LOCK = OSError, NotImplementedError  # another process has it, or the drive has no locks


def user_path(text: AnyPath) -> Path:
    """Turns a user's text into a path, which need not exist. Refuses one that the system cannot look up."""
    if not isinstance(text, str | os.PathLike):
        raise H3Error(f"{text!r:.80} is not a path. Give a string or a Path.")
    if re.match(r"https?://", str(text)):
        raise H3Error(f"{text} is a web address. Download it, and give its path.")
    path = _with_home(os.fspath(text))
    try:
        path.stat()
    except ValueError:
        raise H3Error(f"{str(text)!r:.200} is not a path: it holds a character that no path can.") from None
    except OSError as error:
        if _is_loop(error) or _has_long_name(path) or error.errno in (errno.ENAMETOOLONG, errno.EACCES):
            raise H3Error(f"Cannot use {path}: {why_unreadable(path, error)}.") from None
    return path


def _with_home(text: str) -> Path:
    """Expands a path's leading ~ to the home folder, since cmd.exe and Python strings leave it as it is."""
    # Windows does not look a user up, and would take ~again.mp4 for the home of one.
    home = r"~($|[/\\])" if os.name == "nt" else r"~$|~[^/]*/"
    if re.match(home, text):
        text = os.path.expanduser(text)  # noqa: PTH111 (`Path.expanduser` raises on an unknown user)
    return Path(text)


def why_unreadable(path: Path, error: OSError) -> str:
    """Explains why a file could not be opened, in plainer words where the system's would hide the cause."""
    if _is_loop(error):
        return "a symbolic link in it leads back to itself"
    if _has_long_name(path):  # for which Windows says that it is missing, or that its syntax is wrong
        return f"it has a name too long for a drive, of more than {_LONGEST_NAME} characters"
    with suppress(OSError):
        if path.is_dir():  # for which Windows says "Permission denied"
            return "it is a folder"
        if path.is_symlink() and not path.exists():
            return f"it is a link to {path.readlink()}, which does not exist"
    if any(character < " " for character in str(path)):
        return "its name holds a control character, as a backslash in a Python or JSON string can make"
    if re.fullmatch(r"[\"'].*[\"']", str(path)):
        return "its quotes were taken as part of its name"
    return error.strerror or str(error)


def _has_long_name(path: Path) -> bool:
    return any(len(name) > _LONGEST_NAME for name in path.parts)


def _is_loop(error: OSError) -> bool:
    return error.errno == errno.ELOOP or getattr(error, "winerror", None) == _WINDOWS_LOOP


@contextmanager
def whole_file(path: Path, is_precious: bool = True) -> Iterator[BinaryIO]:
    """Opens a file for an atomic write: if the block fails, nothing is left behind and an older file stays.

    What `is_precious` is never deleted once it is whole: if it cannot be renamed, the error says where it is.
    """
    token = secrets.token_hex(6)
    draft = path.parent / f".h3-{token}.part"
    with _writing(path), _locked(draft, is_own=True):
        _remove_abandoned_drafts(path.parent)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not is_precious:
                move(draft, path)
        except BaseException:
            _remove(draft)
            raise
        if is_precious:
            _place(draft, path, spare=path.parent / f"h3-{token}{path.suffix}")


def make_folder(folder: Path) -> None:
    """Creates a folder to write in, with its parents, unless it exists."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise H3Error(f"Cannot write to the folder {folder}: {error.strerror}.") from None


def move(source: Path, target: Path) -> None:
    """Renames a file or folder that was just written, over any older file."""
    _patiently(lambda: source.replace(target))


def _place(draft: Path, path: Path, spare: Path) -> None:
    """Renames a finished temporary file to `path`, or else to `spare`. If neither works, the file stays."""
    try:
        move(draft, path)
    except OSError as error:  # on Windows, a player that shows the older file is enough
        kept = draft
        with suppress(OSError):
            move(draft, spare)
            kept = spare
        raise H3Error(f"Cannot replace {path}: {error.strerror}. The result is in {kept}.") from None
    except KeyboardInterrupt:
        with suppress(OSError):
            draft.replace(spare)
        raise


def _remove(path: Path) -> None:
    with suppress(OSError):
        _patiently(path.unlink)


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


def check_writable(path: Path) -> None:
    """Refuses an output path that cannot be written, so that the user learns of it before the render."""
    with _writing(path):
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a device or a pipe"
            raise H3Error(f"Cannot write {path}: it is {kind}. Name a file.")
        # Under its own name, which the file system may refuse, but out of the way of an older file.
        trial = path.parent / f".h3-{secrets.token_hex(4)}"
        trial.mkdir()
        try:
            (trial / path.name).touch()
        finally:
            shutil.rmtree(trial, ignore_errors=True)


@contextmanager
def _locked(draft: Path, is_own: bool = False) -> Iterator[bool]:
    """Locks a temporary file, to tell other processes that it is in use. Yields whether it got the lock."""
    lock = FileLock(draft.with_suffix(".lock"), timeout=0)
    with suppress(*_NO_LOCK):
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        was_had = lock.is_locked
        lock.release()
        if is_own:
            _remove(Path(lock.lock_file))  # or a finished draft that stays would pass for an abandoned one
        elif was_had:
            with suppress(OSError):
                Path(lock.lock_file).unlink()


def _remove_abandoned_drafts(folder: Path) -> None:
    """Deletes the half-written files of killed processes, which are known by their freed locks."""
    for draft in [lock.with_suffix(".part") for lock in folder.glob(".h3-*.lock")]:
        with suppress(OSError), _locked(draft) as is_abandoned:
            if is_abandoned:
                draft.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        if not path.parent.is_dir():
            raise H3Error(f"Cannot write {path}: the folder {path.parent} does not exist.")
        yield
    except OSError as error:
        raise H3Error(f"Cannot write {path}: {error.strerror or error}.") from None
