"""Reads a batch's list or a training dataset: a table, JSON, or a prompt on each line."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import H3Error
from .tables import Header, find_header, table_rows
from .text_files import read_plain_text

TABLE_SUFFIXES = ".csv", ".tsv"
JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
MAX_BYTES = 200_000_000

_JSON_COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:\{\s*["\']|\[\s*(?:["{]|\]\s*$))')  # and not `[Shot 1]` or `{braces}`
_JSON_OBJECT = re.compile(r'\{\s*"[^"]*"\s*:.*\},?')
_JSON_ITEM = re.compile(r"[^\s,]")
_JSON_REMEDY = 'Write one object on each line, such as {"prompt": "A kite."}, with / in paths.'

_Content = dict[str, Any] | str | H3Error  # a row's fields, a line of text, or why it cannot be read


@dataclass(frozen=True)
class Record:
    location: str  # its file and line, for messages
    line: int
    content: _Content

    def fields(self) -> dict[str, Any]:
        """Returns the record's fields by their names in lower case. A plain line of text is a prompt."""
        if isinstance(self.content, H3Error):
            raise self.content
        return {"prompt": self.content} if isinstance(self.content, str) else dict(self.content)


def read_records(
    path: Path, title: str, known: Collection[str], repeatable: Collection[str] = ()
) -> list[Record]:
    """Reads a list file into a record for each filled row. A table's header must have a `known` name."""
    rows = list(_rows(path, read_plain_text(path, title, MAX_BYTES), known, repeatable))
    on_line = Counter(line for line, _ in rows)  # a JSON array may have all its items on one
    records = []
    for number, (line, content) in enumerate(rows, start=1):
        item = f", item {number}" if on_line[line] > 1 else ""
        records.append(Record(f"{path.name}, line {line}{item}", line, content))
    return records


def filled_lines(text: str) -> list[tuple[int, str]]:
    """Returns each line of a text that is not blank, after its number."""
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def object_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Returns a JSON object's fields by their names in lower case. What is nested in them stays as it is."""
    return _each_once((key.strip().lower(), value) for key, value in given.items())


def _rows(
    path: Path, text: str, known: Collection[str], repeatable: Collection[str]
) -> Iterable[tuple[int, _Content]]:
    lines = filled_lines(text)
    if not lines:
        return []
    if lines[0][1].startswith("```") or lines[-1][1] == "```":
        raise H3Error(f"{path} has the ``` lines of a chat's code block. Remove them.")
    uncommented = _JSON_COMMENT.sub("", text)
    if path.suffix.lower() in JSON_SUFFIXES or _JSON_START.match(uncommented):
        if uncommented.lstrip().startswith("["):
            return _json_array(uncommented)
        return [(number, _json_row(line)) for number, line in filled_lines(uncommented)]
    is_table = path.name.lower().removesuffix(".txt").endswith(TABLE_SUFFIXES)  # Notepad saves a.csv.txt
    header = find_header(text, known)
    if header is not None and (is_table or _heads_a_table(path, header, lines, known)):
        return table_rows(text, header, repeatable)
    remedy = "Name its columns in its first row, such as prompt."
    if is_table:
        raise H3Error(f"{path} has no header. {remedy}")
    if 2 * sum("\t" in line for _, line in lines) > len(lines):
        raise H3Error(
            f"{path} has columns with tabs between them, as Excel saves text, but no header. {remedy}"
        )
    stray = H3Error("it is JSON, but the file does not start as JSON. Put a # before any title above it.")
    return [(number, stray if _JSON_OBJECT.fullmatch(line) else line) for number, line in lines]


def _heads_a_table(path: Path, header: Header, lines: list[tuple[int, str]], known: Collection[str]) -> bool:
    """Says whether a line of a .txt is a table's header and no prompt. Refuses one that could be either.

    A prompt such as "Old terminal, prompt, blinking cursor" has a column's name between commas too.
    """
    is_first = header.line == lines[0][0]
    if len(header.names) == 1:
        return is_first
    if header.separator == "\t":
        return True
    are_known = [name in known for name in header.names if name]
    if "prompt" not in header.names and 2 * sum(are_known) <= len(are_known):
        return False
    # Programs put no space after a separator, and prose does.
    is_unspaced = not re.search(rf"{re.escape(header.separator)}\s", dict(lines)[header.line])
    if (is_first or is_unspaced) and all(are_known):
        return True
    if is_first and is_unspaced and are_known[0]:
        return True
    if is_unspaced or are_known[0]:
        raise H3Error(
            f"{path}, line {header.line}, could be a table's header or a prompt. End a table's name in .csv, "
            "or reword the prompt."
        )
    return False


def _json_array(text: str) -> Iterator[tuple[int, _Content]]:
    """Yields each object or prompt of a JSON array, after the line that it starts on."""
    try:
        count = len(json.loads(text))
    except (ValueError, RecursionError) as error:
        yield getattr(error, "lineno", 1), _not_json(error)
        return
    line, start, end = 1, 0, text.index("[") + 1
    for _ in range(count):
        found = _JSON_ITEM.search(text, end)
        assert found is not None
        line += text.count("\n", start, found.start())
        start = found.start()
        item, end = json.JSONDecoder().raw_decode(text, start)
        yield line, {"prompt": item} if isinstance(item, str) else _json_row(text[start:end])


def _json_row(text: str) -> dict[str, Any] | H3Error:
    try:
        value = json.loads(text, object_pairs_hook=_each_once)
        if not isinstance(value, dict):
            raise H3Error(f"{text:.40} is not a JSON object. {_JSON_REMEDY}")
        return object_fields(value)
    except H3Error as error:
        return error
    except (ValueError, RecursionError) as error:
        return _not_json(error)


def _each_once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise H3Error(f"{key!r} is given twice. Remove one.")
        fields[key] = value
    return fields


def _not_json(error: Exception) -> H3Error:
    cause = "it is nested too deeply, or has too long a number"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}: column {error.colno}"
    return H3Error(f"this is not JSON ({cause}). {_JSON_REMEDY}")
