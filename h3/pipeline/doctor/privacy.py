"""Keeping paths and the user's name out of what the doctor quotes, so that its report can be published."""

import getpass
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...weights.downloads import PUBLISHED

_MOST_CHARACTERS = 400
_START = r"(?<![\w:/\\.])(?:[A-Za-z]:[\\/]|\\\\|(?:~\w*|\.\.?)[\\/]|/(?=\S))|\bfile://"
# A name can hold spaces, quotes and brackets. So a path reaches to the line's last slash, and on from there to
# a mark that can close a quotation. That may take some words with it, and leaves no part of the path.
_PATH = re.compile(rf"""(?:{_START})(?:.*[\\/])?.*?(?=['"](?:[),:\]]|\.?$)|[:;] |[)\]]*$)""")


def impersonal(text: str, files: Iterable[Path] = ()) -> str:
    """Returns another's message as one line without paths or the user's name. `files` keep their own names."""
    text = text.replace(sys.executable, "python")
    for path in files:
        text = text.replace(str(path), file_name(path))
    lines = []
    for line in text.splitlines():
        # The home folder first, since nothing tells where a last name with a space ends.
        line = _PATH.sub("<path>", line.replace(_home(), "~"))
        lines.append(_without_user(line, joined_by=r"[\w-]").strip())
    return " ".join(filter(None, lines))[:_MOST_CHARACTERS]


def quoted(error: BaseException, files: Iterable[Path] = ()) -> str:
    """Returns an exception's kind and message, fit for the report."""
    return impersonal(f"{type(error).__name__}: {error}", files).rstrip(".")


def file_name(path: Path) -> str:
    """Returns what the report calls a model file: its own name, less the user's."""
    return path.name if path.name in PUBLISHED else _without_user(path.name, joined_by="[A-Za-z]")


def _without_user(text: str, joined_by: str) -> str:
    """Hides the user's name, unless it is a part of a word: a character of `joined_by` stands next to it."""
    names = {Path(_home()).name}
    with suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    for name in sorted(names - {"", "~"}, key=len, reverse=True):
        text = re.sub(f"(?<!{joined_by}){re.escape(name)}(?!{joined_by})", "<user>", text, flags=re.IGNORECASE)
    return text


def _home() -> str:
    """Returns the home folder, or ~ if the user has none of their own."""
    home = os.path.expanduser("~")  # noqa: PTH111 (`Path.home` raises where there is none)
    return home if Path(home).name else "~"
