"""Users' paths, and writing files so that each appears under its name only when it is whole."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from .errors import H3Error

AnyPath = str | os.PathLike[str]
_WINDOWS_LOOP = 1921  # ERROR_CANT_RESOLVE_FILENAME
_NO_LOCK = OSError, NotImplementedError  # another process has it, or the drive has no locks


def user_path(text: AnyPath) -> Path:
    """The path, which need not exist. One that the system cannot even look up is refused."""
    if not isinstance(text, str | os.PathLike):
        raise H3Error(f"{text!r:.80} is not a path. Give a string or a Path.")
    if re.match(r"https?://", str(text)):
        raise H3Error(f"{text} is a web address. Download it, and give its path.")
    # cmd.exe leaves a ~ as it is. `Path.expanduser` would raise on a file named ~clip.mp4.
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    try:
        path.stat()
    except ValueError:
        raise H3Error(f"{str(text)!r:.200} is not a path: it holds a character that no path can.") from None
    except OSError as error:
        if _is_loop(error) or error.errno in (errno.ENAMETOOLONG, errno.EACCES):
            raise H3Error(f"Cannot use {path}: {why_unreadable(path, error)}.") from None
    return path


def why_unreadable(path: Path, error: OSError) -> str:
    """The cause, where the system's own words would hide it."""
    if _is_loop(error):
        return "a symbolic link in it leads back to itself"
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


def _is_loop(error: OSError) -> bool:
    return error.errno == errno.ELOOP or getattr(error, "winerror", None) == _WINDOWS_LOOP


@contextmanager
def whole_file(path: Path, is_precious: bool = True) -> Iterator[BinaryIO]:
    """Opens `path` for writing. If the block fails, nothing is left behind and an older file stays.

    What `is_precious` is kept under another name if the older file cannot be replaced.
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
            try:
                draft.replace(path)
            except OSError as error:  # on Windows, a player that shows the older file is enough
                if not is_precious:
                    raise
                kept = draft.rename(path.parent / f"h3-{token}{path.suffix}")
                raise H3Error(f"Cannot replace {path}: {error.strerror}. The result is in {kept}.") from None
        finally:
            draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Find out before a render, not after it, that its result could not be saved."""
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
    """Tells other processes that the draft is in use. Gives whether the lock was had."""
    lock = FileLock(draft.with_suffix(".lock"), timeout=0)
    with suppress(*_NO_LOCK):
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        is_ours_to_remove = is_own or lock.is_locked
        lock.release()
        if is_ours_to_remove:
            with suppress(OSError):
                Path(lock.lock_file).unlink()


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed cannot remove its own, but the system frees its lock."""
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
