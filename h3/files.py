"""Writing files so that each appears under its name only when it is whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import H3Error


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """If the block fails, nothing is left behind and an older file of that name stays."""
    with _draft(path) as draft:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def check_writable(path: Path) -> None:
    """Find out before a render, not after it, that its result could not be saved."""
    with _draft(path) as draft:
        if path.is_dir():
            raise H3Error(f"Cannot write {path}: it is a folder. Name a file.")
        draft.touch()


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    draft = path.parent / f".h3-{secrets.token_hex(6)}.part"
    try:
        if not path.parent.is_dir():
            raise H3Error(f"Cannot write {path}: the folder {path.parent} does not exist.")
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise H3Error(f"Cannot write {path}: {error.strerror or error}.") from None
