"""Reading gettext's catalogues as they are written, since Python reads only compiled ones."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

VERBATIM = "#. Verbatim: "  # starts the comment that lists the slots which hold a user's own text


class Entry(NamedTuple):
    """One message of a catalogue. Its slots are written as for `str.format`."""

    english: str
    translation: str = ""
    verbatim: frozenset[str] = frozenset()


def read_entries(path: Path) -> Iterator[Entry]:
    """Yields the messages of a .po or .pot file. One that is marked as fuzzy comes without its translation."""
    for block in path.read_text(encoding="utf-8-sig").split("\n\n"):
        texts = {"msgid": "", "msgstr": ""}
        keyword, verbatim, is_fuzzy = "msgid", frozenset[str](), False
        for line in block.strip().split("\n"):
            if line.startswith(VERBATIM):
                verbatim = frozenset(line.removeprefix(VERBATIM).split())
            elif line.startswith("#,"):
                is_fuzzy = "fuzzy" in line
            elif line.startswith("msg"):
                keyword, quoted = line.split(" ", 1)
                texts[keyword] = json.loads(quoted)
            elif line.startswith('"'):
                texts[keyword] += json.loads(line)
        if texts["msgid"]:  # or else it is the header
            yield Entry(texts["msgid"], "" if is_fuzzy else texts["msgstr"], verbatim)
