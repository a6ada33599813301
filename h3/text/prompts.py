"""Prompts: reading them from files, and their limits."""

import codecs
from pathlib import Path

from ..errors import H3Error

MAX_PROMPT_CHARACTERS = 100_000
_MOST_BYTES_PER_CHARACTER = 8  # a CRLF in UTF-32
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def check_prompt(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise H3Error(
            f"The prompt has {len(prompt):,} characters. Shorten it to {MAX_PROMPT_CHARACTERS:,} at most."
        )
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise H3Error(f"Character {error.start + 1} of the prompt is not valid Unicode. Retype it.") from None


def read_prompt(path: Path) -> str:
    """The text of a file as any editor saves it, less the blank space around it."""
    limit = MAX_PROMPT_CHARACTERS * _MOST_BYTES_PER_CHARACTER
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise H3Error(f"Cannot read the prompt file {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise H3Error(f"The prompt file {path} has over {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise H3Error(f"The prompt file {path} is in an encoding that cannot be told. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
