"""Turning what users type into paths, and explaining why one cannot be read."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path

from .reporting import H3Error

AnyPath = str | os.PathLike[str]
_WINDOWS_LOOP = 1921  # ERROR_CANT_RESOLVE_FILENAME
_LONGEST_NAME = 255  # characters, on every usual file system


def user_path(text: AnyPath) -> Path:
    """Turns a user's text into a path, which need not exist. Refuses one that the system cannot look up."""
    if not isinstance(text, str | os.PathLike):
        raise H3Error(f"{text!r:.80} is not a path. Give a string or a Path.")
    if re.match(r"https?://", str(text)):
        raise H3Error(f"{text} is a web address. Download it, and give its path.")
    try:
        path = _with_home(os.fspath(text))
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
