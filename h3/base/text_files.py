"""Reading a user's text file: UTF-8, or any Unicode encoding that starts with a byte order mark."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from .files import why_unreadable
from .reporting import H3Error

_DOCUMENTS = {
    b"PK\x03\x04": "a workbook or a document, such as .xlsx or .docx",
    b"\xd0\xcf\x11\xe0": "a workbook or a document, such as .xls or .doc",
    b"%PDF-": "a PDF",
}
_MARKUP = re.compile(r"\s*(?:(?P<RTF>\{\\rtf)|(?P<HTML><!doctype html|<html[ >]))", re.IGNORECASE)


def read_text(path: Path, title: str, most_bytes: int, limit: str) -> str:
    """Reads a user's text file, with \\n for each line end. Messages call it `title`, and its limit `limit`."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise H3Error(f"Cannot read the {title} {path}: {why_unreadable(path, error)}.") from None
    for start, kind in _DOCUMENTS.items():
        if data.startswith(start):
            raise H3Error(f"The {title} {path} is {kind}. Save it as plain text, or a sheet as CSV UTF-8.")
    if len(data) > most_bytes:
        raise H3Error(f"The {title} {path} has over {limit}. Shorten it.")
    try:
        text = data.decode(json.detect_encoding(data))
        # Without a mark the byte order of UTF-16 is a guess, and 一 is N the other way round.
        if json.detect_encoding(data).endswith(("-le", "-be")):
            raise UnicodeError
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise H3Error(
            f"The {title} {path}, line {line}: its encoding cannot be told. Save it as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise H3Error(
            f"The {title} {path}, line {line}: its encoding cannot be told, as it holds a NUL character. "
            "Save it as UTF-8, or remove that character."
        )
    return with_newlines(text)


def read_plain_text(path: Path, title: str, most_bytes: int) -> str:
    """Reads a user's list or caption, with \\n for each line end. Refuses a word processor's markup."""
    text = read_text(path, title, most_bytes, f"{most_bytes // 10**6} MB")
    # Files that were joined have a byte order mark at each start, and cmd.exe's `copy` adds a Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\x1a", "")
    if markup := markup_of(text):
        raise H3Error(f"The {title} {path} is {markup}, not plain text. Save it as plain text.")
    return text


def with_newlines(text: str) -> str:
    """Returns a text with \\n for each line end, whichever system it came from."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def lines_of(text: str) -> Iterator[str]:
    """Yields a text's lines with their ends, one at a time, so that a reader can stop at its limit."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def markup_of(text: str) -> str | None:
    """Says whether a text is "RTF", which TextEdit and WordPad save by default, "HTML", or neither (None)."""
    match = _MARKUP.match(text)
    return match.lastgroup if match else None
