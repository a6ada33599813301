"""Reads a user's list, as a spreadsheet's table, as JSON or as a prompt on each line, and writes tables."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .reporting import H3Error
from .text_files import read_plain_text
from .writing import whole_file

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are the text's own
_HEADER_WITHIN = 20  # rows
_EXACT_DIGITS = 15  # of a number in a spreadsheet
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")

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


class Header(NamedTuple):
    separator: str
    line: int
    names: list[str]


def column_name(text: str) -> str:
    """Normalises a column's name, so that `First Frame`, `--first-frame` and `first_frame` are the same."""
    return "_".join(re.findall(r"[^\s_-]+", unicodedata.normalize("NFKC", text).lower()))


def find_header(text: str, known: Collection[str]) -> Header | None:
    """Finds a table's header and separator: the row with the most known names, so a title is passed over."""
    found = []
    for separator in _SEPARATORS:
        for line, cells in islice(_cells_by_line(text, separator, strict=False), _HEADER_WITHIN):
            names = [] if isinstance(cells, H3Error) else list(map(column_name, cells))
            if count := len(set(known).intersection(names)):
                found.append((-count, line, -len(names), separator, names))
    if not found:
        return None
    _, line, _, separator, names = min(found)
    return Header(separator if len(names) > 1 else _NO_SEPARATOR, line, names)


def table_rows(
    text: str, header: Header, repeatable: Collection[str] = ()
) -> Iterator[tuple[int, dict[str, Any] | H3Error]]:
    """Yields each table row's line number, and its filled cells or its error. `repeatable` names give lists."""
    separator, line, names = header
    if twice := [name for name in names if name and name not in repeatable and names.count(name) > 1]:
        yield line, H3Error(f"the column {twice[0]!r} is given twice. Remove one.")
        return
    below = "\n" * (line - 1) + text.split("\n", line - 1)[-1]  # a title's quotes need not pair up
    for line, cells in _cells_by_line(below, separator, strict=True):
        if isinstance(cells, H3Error):
            yield line, cells
        elif line > header.line and any(cells):
            yield line, _by_column(cells, header, repeatable)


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


def _cells_by_line(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str] | H3Error]]:
    """Yields each row's first line and its cells. After an error, the rest cannot be trusted."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        yield line, H3Error(f'its quotes do not pair up ({error}). Within quoted text, write " as "".')


def _by_column(cells: list[str], header: Header, repeatable: Collection[str]) -> dict[str, Any] | H3Error:
    remedy = f"quotes around text that holds {header.separator!r}"
    if any(cells[len(header.names) :]):
        return H3Error(f"it has {len(cells)} cells for {len(header.names)} columns. Put {remedy}.")
    if list(map(column_name, cells)) == header.names:
        return H3Error("it repeats the header. Remove it.")
    fields: dict[str, Any] = {}
    for index, (name, cell) in enumerate(zip(header.names, cells, strict=False)):
        if cell and name in repeatable:
            fields.setdefault(name, []).append(cell)
        elif cell and name:
            fields[name] = cell
        elif cell and index > 0:  # pandas numbers the rows in a first column without a name
            return H3Error(f"{cell[:40]!r} is in a column without a name. Name the column, or put {remedy}.")
    return fields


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
