"""Reading a table as spreadsheets save it: any usual separator and case, and a title above the header."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..base.errors import H3Error
from ..base.text_files import read_lines
from .dataset import MAX_BYTES

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # rows


def read_table(path: Path, known: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its filled cells by column. The header is the first row with a `known` name."""
    text = "\n".join(read_lines(path, "dataset", MAX_BYTES, f"{MAX_BYTES // 10**6} MB")).rstrip("\x1a")
    separator, header_line, header = _find_header(path, text, known)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise H3Error(f"{path.name}, line {header_line}: the column {twice[0]!r} is given twice. Remove one.")
    for line, cells in _rows(path, text, separator):
        if line <= header_line or not any(cells) or _names(cells) == header:
            continue
        if any(cells[len(header) :]):
            raise H3Error(
                f"{path.name}, line {line}: it has {len(cells)} cells for {len(header)} columns. "
                f"Put quotes around text that holds {separator!r}."
            )
        # pandas numbers the rows in a first column without a name.
        if stray := [cell for name, cell in zip(header[1:], cells[1:], strict=False) if cell and not name]:
            raise H3Error(
                f"{path.name}, line {line}: {stray[0][:40]!r} is in a column without a name. Name the column, "
                f"or put quotes around text that holds {separator!r}."
            )
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}


def _find_header(path: Path, text: str, known: Collection[str]) -> tuple[str, int, list[str]]:
    """Of the rows that have a known name, the one with the most names, so that a title is passed over."""
    found = []
    for separator in _SEPARATORS:
        with suppress(H3Error):  # quotes make sense with the right separator only
            for line, cells in islice(_rows(path, text, separator), _HEADER_WITHIN):
                if count := len(set(known).intersection(names := _names(cells))):
                    found.append((-count, line, -len(names), separator, names))
    if not found:
        raise H3Error(f"{path} has no header. Name its columns in its first row, as in: video,prompt")
    _, line, _, separator, names = min(found)
    return separator, line, names


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip("\ufeff").strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise H3Error(
            f'{path.name}, line {line}: its quotes do not pair up ({error}). Within quoted text, write " as "".'
        ) from None


def _names(cells: list[str]) -> list[str]:
    return ["_".join(cell.lower().split()) for cell in cells]
