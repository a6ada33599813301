"""Users' paths, and writing files so that each appears under its name only when it is whole."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import H3Error

_UNCLAIMED_SECONDS = 1  # a draft is unclaimed for a moment after it is made, and before it is renamed


def user_path(text: str) -> Path:
    # cmd.exe leaves a ~ as it is. `Path.expanduser` would raise on a file named ~clip.mp4.
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def whole_file(path: Path, is_precious: bool = True) -> Iterator[BinaryIO]:
    """If the block fails, nothing is left behind and an older file of that name stays.

    What `is_precious` is kept under another name if the older file cannot be replaced.
    """
    token = secrets.token_hex(6)
    draft = path.parent / f".h3-{token}.part"
    with _writing(path):
        _remove_abandoned_drafts(path.parent)
        try:
            with draft.open("xb") as file, _claimed(draft):
                yield file
                file.flush()
                os.fsync(file.fileno())
                os.utime(draft)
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
def _claimed(draft: Path) -> Iterator[None]:
    """Raises if a living process has claimed it. Windows needs no lock: it never deletes an open file."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with draft.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # some network drives have no locks
        yield


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed cannot remove its own."""
    for draft in folder.glob(".h3-*.part"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _UNCLAIMED_SECONDS:
                with _claimed(draft):
                    draft.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        if not path.parent.is_dir():
            raise H3Error(f"Cannot write {path}: the folder {path.parent} does not exist.")
        yield
    except OSError as error:
        raise H3Error(f"Cannot write {path}: {error.strerror or error}.") from None
