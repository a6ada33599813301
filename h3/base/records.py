"""Reads a user's list, as a spreadsheet's table, as JSON or as a prompt on each line, and writes tables."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from .reporting import H3Error, Note, no_notes
from .tables import Header, could_head_a_table, find_header, heads_a_table, table_rows
from .text_files import lines_of, read_plain_text, with_newlines
from .writing import whole_file

_EXACT_DIGITS = 15  # of a number in a spreadsheet
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")

TABLE_SUFFIXES = ".csv", ".tsv"
JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
MAX_BYTES = 200_000_000
MAX_ROWS = 100_000
_MOST_SPANS = 20
_TYPED = "The typed list"

_HEADER_REMEDY = "Name its columns in its first row, such as prompt."
_JSON_COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:\{\s*["\']|\[\s*(?:["{]|\]\s*$))')  # and not `[Shot 1]` or `{braces}`
_JSON_OBJECT = re.compile(r'\{\s*"[^"]*"\s*:.*\},?')
_JSON_ITEM = re.compile(r"[^\s,]")
_JSON_REMEDY = 'Write one object on each line, such as {"prompt": "A kite."}, with / in paths.'

_Content = dict[str, Any] | str | H3Error  # a row's fields, a line of text, or why it cannot be read
Row = TypeVar("Row")


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Writes a CSV that Excel opens as UTF-8, and in which no text becomes a formula."""
    text = io.StringIO()
    # Every text is quoted, so that it stays one cell where the spreadsheet splits at semicolons or tabs.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_guarded, row) for row in rows)
    with whole_file(path, is_precious=False) as file:
        file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _guarded(cell: object) -> object:
    """Escapes a spreadsheet cell with a leading ' where it would run as a formula or round a long seed."""
    is_long = isinstance(cell, int) and cell >= 10**_EXACT_DIGITS
    return f"'{cell}" if is_long or (isinstance(cell, str) and _FORMULA.match(cell)) else cell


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
    path: Path, title: str, known: Collection[str], repeatable: Collection[str] = (), note: Note = no_notes
) -> list[Record]:
    """Reads a list file into a record for each filled row. A table's header must have a `known` name."""
    text = read_plain_text(path, title, MAX_BYTES)
    return _records(path.name, within_limit(_rows(path, text, known, repeatable, note), f"The {title} {path}"))


def typed_records(text: str, known: Collection[str], repeatable: Collection[str], note: Note) -> list[Record]:
    """Reads text that was typed or pasted into records, just as if it were a .txt."""
    rows = _rows(Path(_TYPED), with_newlines(text), known, repeatable, note)
    return _records(_TYPED, within_limit(rows, _TYPED))


def within_limit(rows: Iterable[Row], title: str) -> list[Row]:
    """Collects the rows of a user's list, and refuses a list with too many.

    It stops at the first one too many, so that even an endless list ends.
    """
    gathered = list(islice(rows, MAX_ROWS + 1))
    if len(gathered) > MAX_ROWS:
        raise H3Error(f"{title} has over {MAX_ROWS:,} rows. Split it, or take a part of it.")
    return gathered


def uncommented(records: list[Record], note: Note) -> list[Record]:
    """Leaves out the plain lines that start with #, with a note, since one may have been meant as a prompt."""
    comments = {each.line for each in records if isinstance(each.content, str) and each.content[0] == "#"}
    if comments:
        note(f"Lines that start with # are skipped: {spans(comments)}.")
    return [record for record in records if record.line not in comments]


def spans(lines: Iterable[int]) -> str:
    """Formats line numbers as ranges for a message, as in "3 to 5, 9"."""
    numbers = set(lines)
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    shown = list(zip(starts, ends, strict=True))[:_MOST_SPANS]
    told = ", ".join(f"{start}" if start == end else f"{start} to {end}" for start, end in shown)
    others = len(numbers) - sum(end - start + 1 for start, end in shown)
    return f"{told} and {others:,} more" if others else told


def object_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Returns a JSON object's fields by their names in lower case. What is nested in them stays as it is."""
    return _each_once((key.strip().lower(), value) for key, value in given.items())


def _records(name: str, rows: list[tuple[int, _Content]]) -> list[Record]:
    on_line = Counter(line for line, _ in rows)  # a JSON array may have all its items on one
    records = []
    for number, (line, content) in enumerate(rows, start=1):
        item = f", item {number}" if on_line[line] > 1 else ""
        records.append(Record(f"{name}, line {line}{item}", line, content))
    return records


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line of a text that is not blank, after its number."""
    return ((number, line.strip()) for number, line in enumerate(lines_of(text), start=1) if line.strip())


def _rows(
    path: Path, text: str, known: Collection[str], repeatable: Collection[str], note: Note
) -> Iterable[tuple[int, _Content]]:
    """Detects whether a user's list is a table, JSON or plain lines, and reads its rows lazily."""
    if not text.strip():
        return []
    if text.lstrip().startswith("```") or text.rstrip().endswith("\n```"):
        raise H3Error(f"{path} has the ``` lines of a chat's code block. Remove them.")
    as_json = _JSON_COMMENT.sub("", text)
    if path.suffix.lower() in JSON_SUFFIXES or _JSON_START.match(as_json):
        if as_json.lstrip().startswith("["):
            return _json_array(as_json)
        return ((number, _json_row(line)) for number, line in _filled_lines(as_json))
    header = find_header(text, known)
    is_table = path.name.lower().removesuffix(".txt").endswith(TABLE_SUFFIXES)  # Notepad saves a.csv.txt
    if is_table:
        header = _sure_header(path, header)
    elif header is None or not heads_a_table(header):
        return _prompt_lines(path, text, header)
    if not header.is_first:
        note(f"Line {header.line} of {path.name} is its header, so what stands above it is not read.")
    rows = table_rows(text, header, repeatable)
    if not is_table and len(header.names) == 1:
        return ((line, _as_line(content)) for line, content in rows)
    return rows


def _sure_header(path: Path, header: Header | None) -> Header:
    if header is None:
        raise H3Error(f"{path} has no header. {_HEADER_REMEDY}")
    if header.is_doubtful:
        raise H3Error(f"{path}, line {header.line}, could be its header or a row. {_HEADER_REMEDY}")
    return header


def _as_line(content: dict[str, Any] | H3Error) -> _Content:
    """Turns a row of a one-column .txt table back into a line, so that it is checked as a prompt is."""
    if isinstance(content, H3Error):
        return content
    (cell,) = content.values()
    return content if "\n" in cell else cell


def _prompt_lines(path: Path, text: str, header: Header | None) -> Iterable[tuple[int, _Content]]:
    """Reads a prompt from each line, unless the text may be a table after all."""
    if header is not None and could_head_a_table(header):
        raise H3Error(
            f"{path}, line {header.line}, could be a table's header or a prompt. Save a table as a .csv, "
            "or reword the prompt."
        )
    lines = list(islice(_filled_lines(text), MAX_ROWS + 1))
    if 2 * sum("\t" in line for _, line in lines) > len(lines):
        raise H3Error(
            f"{path} has columns with tabs between them, as Excel saves text, but no header. {_HEADER_REMEDY}"
        )
    stray = H3Error("it is JSON, but the file does not start as JSON. Put a # before any title above it.")
    return [(number, stray if _JSON_OBJECT.fullmatch(line) else line) for number, line in lines]


def _json_array(text: str) -> Iterator[tuple[int, _Content]]:
    """Yields each object or prompt of a JSON array, after the line that it starts on."""
    line, start, end = 1, 0, text.index("[") + 1
    while found := _JSON_ITEM.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            item, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            break  # the array's end, or a fault that is named below
        yield line, {"prompt": item} if isinstance(item, str) else _json_row(text[start:end])
    try:
        json.loads(text)  # only now, when the items are known to be few enough
    except (ValueError, RecursionError) as error:
        yield getattr(error, "lineno", line), _not_json(error)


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
            raise H3Error(f"{key!r:.80} is given twice. Remove one.")
        fields[key] = value
    return fields


def _not_json(error: Exception) -> H3Error:
    cause = "it is nested too deeply, or has too long a number"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}: column {error.colno}"
    return H3Error(f"this is not JSON ({cause}). {_JSON_REMEDY}")
