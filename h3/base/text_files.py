"""Reading a user's text file: UTF-8, or any Unicode encoding that starts with a byte order mark."""

import json
import re
from pathlib import Path

from .errors import H3Error

_NEWLINE = re.compile(r"\r\n|\r|\n")  # `splitlines` would also cut at characters that a prompt may hold


def read_lines(path: Path, title: str, most_bytes: int, limit: str) -> list[str]:
    """The file's lines. Messages call the file by `title`, and `most_bytes` by `limit`."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise H3Error(f"The {title} {path} has over {limit}. Shorten it.")
        text = data.decode(encoding := json.detect_encoding(data))
        # Without a mark the byte order is a guess, and 一 is N the other way round.
        if "\0" in text or encoding.endswith(("-le", "-be")):
            raise UnicodeError
    except OSError as error:
        raise H3Error(f"Cannot read the {title} {path}: {error.strerror}.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise H3Error(
            f"The {title} {path}, line {line}: its encoding cannot be told. Save it as UTF-8."
        ) from None
    return _NEWLINE.split(text)
