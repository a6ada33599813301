"""Reading a user's list of prompts, whose content tells its form: a table, JSON, or a prompt on each line.

Batches and training's datasets both come through here.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import H3Error
from .tables import Header, find_header, table_rows
from .text_files import read_plain_text

TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
MAX_BYTES = 200_000_000

_FENCE = re.compile(r"\A(\s*)```\w*$|^```\s*\Z", re.MULTILINE)  # around what was copied from a chat
_GAP = re.compile(r"(?:[\s,]+|(?:#|//)[^\n]*)*")  # with comments
_JSON_START = re.compile(r'\{\s*["\']|\[\s*(?:["{]|\]\s*$)')  # and not `[Shot 1]` or `{braces}`
_JSON_OBJECT = re.compile(r'\{\s*"[^"]*"\s*:.*\},?')
_WRAPPER = re.compile(r'\{\s*"(?:prompts|shots|rows|data|items)"\s*:\s*(?=\[)', re.IGNORECASE)
_JSON_REMEDY = 'Write one object on each line, such as {"prompt": "A kite."}, with / in paths.'

_Row = tuple[int, dict[str, Any] | str | H3Error]


@dataclass(frozen=True)
class Record:
    location: str  # its file and line, for messages
    line: int
    content: dict[str, Any] | str | H3Error  # its fields, a line of text, or why it cannot be read

    def fields(self) -> dict[str, Any]:
        """Returns the record's fields by their names in lower case. A plain line of text is a prompt."""
        if isinstance(self.content, H3Error):
            raise self.content
        return {"prompt": self.content} if isinstance(self.content, str) else dict(self.content)


def read_records(
    path: Path, title: str, known: Collection[str], repeatable: Collection[str] = ()
) -> list[Record]:
    """Reads a list file into a record for each row that is not blank.

    A table's header must have at least one of the `known` names.
    """
    text = _FENCE.sub(r"\1", read_plain_text(path, title, MAX_BYTES))
    rows = list(_rows(path, text, known, repeatable))
    on_line = Counter(line for line, _ in rows)  # a JSON array may have all its items on one
    return [
        Record(f"{path.name}, line {line}{f', item {number}' if on_line[line] > 1 else ''}", line, content)
        for number, (line, content) in enumerate(rows, start=1)
    ]


def object_fields(given: object) -> dict[str, Any] | None:
    """Returns a JSON object's fields by their names in lower case. What is nested in them stays as it is."""
    if not isinstance(given, _Pairs):
        return None
    fields: dict[str, Any] = {}
    for key, value in given.pairs:
        if (name := key.strip().lower()) in fields:
            raise H3Error(f"{key!r} is given twice. Remove one.")
        fields[name] = value
    return fields


class _Pairs(dict[str, Any]):
    """A JSON object that remembers a key given twice. Checkpoints hold a digest of this class's name."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _rows(path: Path, text: str, known: Collection[str], repeatable: Collection[str]) -> Iterator[_Row]:
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix  # Notepad saves a.csv as a.csv.txt
    if not text.strip():
        return iter(())
    if path.suffix.lower() in JSON_SUFFIXES or _JSON_START.match(text, _after_gap(text, 0)):
        return _json_rows(text)
    header = find_header(text, known)
    if header is not None and (suffix in TABLE_SUFFIXES or _heads_a_table(header, text, known)):
        return table_rows(text, header, repeatable)
    if suffix in TABLE_SUFFIXES:
        raise H3Error(f"{path} has no header. Name its columns in its first row, such as prompt.")
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if 2 * sum("\t" in line for _, line in lines) > len(lines):
        raise H3Error(
            f"{path} has columns with tabs between them, as Excel saves text, but no header. Name its columns "
            "in its first row, such as prompt."
        )
    stray = H3Error("it is JSON, but the file does not start as JSON. Put a # before any title above it.")
    return ((number, stray if _JSON_OBJECT.fullmatch(line) else line) for number, line in lines)


def _heads_a_table(header: Header, text: str, known: Collection[str]) -> bool:
    """Says whether a line of a text file is really a table's header, and not a prompt with commas.

    A prompt such as "A neon sign, text, rain" has a known name between commas too.
    """
    names, above = list(filter(None, header.names)), text.split("\n", header.line - 1)[:-1]
    if len(header.names) == 1:
        return not "".join(above).strip()
    return (
        header.separator == "\t" or "prompt" in names or 2 * sum(name in known for name in names) > len(names)
    )


def _json_rows(text: str) -> Iterator[_Row]:
    """Parses JSON into rows: objects one after another, or an array of objects or prompts, on any lines."""
    decoder, at = json.JSONDecoder(object_pairs_hook=_Pairs), _after_gap(text, 0)
    if wrapper := _WRAPPER.match(text, at):
        at = wrapper.end()
    in_array = text.startswith("[", at)
    at, line, counted = at + in_array, 1, 0
    while (at := _after_gap(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text[at] == "]":
            if text[_after_gap(text, at + 1) :].strip() != ("}" if wrapper else ""):
                yield line, H3Error(f"more follows the end of the JSON array. {_JSON_REMEDY}")
            return
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            yield line, _not_json(error, line)
            # An object on one line spoils no other. After any other fault, nothing more can be trusted.
            if (end := text.find("\n{", at)) < 0 or in_array:
                return
        else:
            yield line, _json_row(value, text[at : min(end, at + 40)], in_array)
        at = end
    if in_array:
        yield line, H3Error("the JSON array has no ] at its end, so the file may be cut short.")


def _json_row(value: object, start: str, in_array: bool) -> dict[str, Any] | H3Error:
    if in_array and isinstance(value, str):
        return {"prompt": value}
    try:
        fields = object_fields(value)
    except H3Error as error:
        return error
    return H3Error(f"{start} is not a JSON object. {_JSON_REMEDY}") if fields is None else fields


def _not_json(error: Exception, line: int) -> H3Error:
    cause = "it is nested too deeply, or has too long a number"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}: {'' if error.lineno == line else f'line {error.lineno}, '}column {error.colno}"
    return H3Error(f"this is not JSON ({cause}). {_JSON_REMEDY}")


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    assert gap is not None
    return gap.end()
