"""Text files, as any editor saves them."""

import json
import re
from pathlib import Path

from ..errors import H3Error

_NEWLINE = re.compile(r"\r\n|\r|\n")  # `splitlines` would also cut at characters that a prompt may hold


def read_lines(path: Path, title: str, most_bytes: int, limit: str) -> list[str]:
    """From UTF-8, UTF-16 or UTF-32. Messages call the file by `title`, and `most_bytes` by `limit`."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise H3Error(f"Cannot read the {title} {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise H3Error(f"The {title} {path} has over {limit}. Shorten it.")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(error.encoding, "replace") + "\0"
    readable, damage, _ = text.partition("\0")
    lines = _NEWLINE.split(readable)
    if damage:
        raise H3Error(f"{path.name}, line {len(lines)}: its encoding cannot be told. Save it as UTF-8.")
    return lines


def _encoding(data: bytes) -> str:
    """Without a byte order mark, only ASCII tells which end comes first: 一 is N the other way round."""
    guess = json.detect_encoding(data)
    is_unmarked = guess.endswith(("-le", "-be"))
    return "utf-8" if is_unmarked and not data[:8].decode(guess, "replace").isascii() else guess
