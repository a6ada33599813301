"""Reading and writing spreadsheets' CSV: any usual separator and case, and a title above the header."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .errors import H3Error
from .files import whole_file

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are the text's own
_HEADER_WITHIN = 20  # rows
_EXACT_DIGITS = 15  # of a number in a spreadsheet
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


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
        for line, cells in islice(_rows(text, separator, strict=False), _HEADER_WITHIN):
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
    for line, cells in _rows(below, separator, strict=True):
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


def _rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str] | H3Error]]:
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
