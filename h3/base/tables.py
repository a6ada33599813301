"""Reads a table as spreadsheets save it and people type it: finds its header, and splits its rows."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from .reporting import H3Error
from .text_files import lines_of

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are the text's own
_HEADER_WITHIN = 20  # rows
_PROMPT_NAMES = {"prompt", "prompts", "提示词"}
_NUMBER = re.compile(r"[0-9][0-9.,:]*")
_SENTENCE_ENDS = ".", "!", "\u3002", "\uff01"


@dataclass(frozen=True)
class Header:
    """A candidate for a table's header row, with the evidence for and against it.

    It has a known column's name, but may only hold that word.
    """

    separator: str
    line: int
    names: list[str]
    known: set[str]  # among them
    is_first: bool
    is_spaced: bool  # programs put no space after a separator, and prose does
    below: list[list[str]]  # the next few rows

    @property
    def filled(self) -> list[str]:
        return [name for name in self.names if name]

    @property
    def unknown(self) -> list[str]:
        return [name for name in self.filled if name not in self.known]

    @property
    def has_prompt(self) -> bool:
        return bool(self.known & _PROMPT_NAMES)

    @property
    def is_mostly_known(self) -> bool:
        return 2 * len(self.unknown) < len(self.filled)

    @property
    def has_columns(self) -> bool:
        """Whether most rows below this possible table header are split by the same separator."""
        return len(self.names) > 1 and 2 * sum(len(cells) > 1 for cells in self.below) > len(self.below)

    @property
    def is_lone(self) -> bool:
        """Whether this table header is one word above unsplit lines.

        A pandas table of one column also numbers its rows.
        """
        return len(self.filled) == 1 and not self.has_columns

    @property
    def is_grid(self) -> bool:
        """Whether every row has as many cells as this header, as in a table that a program saved."""
        return self.has_columns and all(len(cells) == len(self.names) for cells in self.below)

    @property
    def has_values(self) -> bool:
        """Whether a cell of this possible table header is a number or a sentence, and so no column name."""
        return any(
            _NUMBER.fullmatch(name) or ("_" in name and name.endswith(_SENTENCE_ENDS)) for name in self.unknown
        )

    @property
    def is_doubtful(self) -> bool:
        """Whether this header may be a row of data, so that the rows above it would be lost as a title."""
        if self.is_first or (self.has_prompt and self.is_mostly_known):
            return False
        return not self.has_columns or self.has_values or (self.is_spaced and bool(self.unknown))


def column_name(text: str) -> str:
    """Normalises a column's name, so that `First Frame`, `--first-frame` and `first_frame` are the same."""
    return "_".join(re.findall(r"[^\s_-]+", unicodedata.normalize("NFKC", text).lower()))


def find_header(text: str, known: Collection[str]) -> Header | None:
    """Finds the row that is likeliest to be a table's header, so that a title is passed over."""

    def rank(header: Header) -> tuple[int, ...]:
        return header.is_doubtful, -len(header.known), header.is_lone, header.line, -len(header.names)

    found = (header for separator in _SEPARATORS for header in _headers(text, separator, known))
    return min(found, key=rank, default=None)


def heads_a_table(header: Header) -> bool:
    """Says whether a line of a file that may also hold plain prompts is a header beyond doubt."""
    if header.is_doubtful:
        return False
    if header.is_lone:
        return header.is_first and header.has_prompt
    if header.separator == "\t" and header.has_columns:
        return True
    if header.is_first and not header.unknown:
        return header.has_prompt or (header.is_grid and not header.is_spaced)
    starts_well = header.names[0] in header.known and (header.has_prompt or header.is_mostly_known)
    return starts_well and header.is_grid and not header.is_spaced


def could_head_a_table(header: Header) -> bool:
    """Says whether a line is too like a header to pass as a prompt.

    `id, prompt, notes` is, and `Old terminal, prompt, blinking cursor` is not.
    """
    if len(header.filled) == 1:
        return header.is_first or header.has_prompt
    if header.has_values:
        return False
    if header.is_grid and any(all(map(_NUMBER.fullmatch, cells)) for cells in zip(*header.below, strict=True)):
        return True
    if not (header.has_prompt or header.is_mostly_known):
        return False
    has_phrases = any("_" in name for name in header.unknown)
    return not header.is_spaced or header.filled[0] in header.known or not has_phrases


def table_rows(
    text: str, header: Header, repeatable: Collection[str] = ()
) -> Iterator[tuple[int, dict[str, Any] | H3Error]]:
    """Yields each table row's line number, and its filled cells or its error. `repeatable` names give lists."""
    for name, count in Counter(header.filled).items():
        if count > 1 and name not in repeatable:
            yield header.line, H3Error(f"the column {name!r:.80} is given twice. Remove one.")
            return
    # From the header on, since a title's quotes need not pair up.
    for line, cells in _cells_by_line(text, header.separator, strict=True, first_line=header.line):
        if isinstance(cells, H3Error):
            yield line, cells
        elif line > header.line and any(cells):
            yield line, _by_column(cells, header, repeatable)


def _headers(text: str, separator: str, known: Collection[str]) -> Iterator[Header]:
    """Yields each row near the top that has a known name, when the text is split at this separator."""
    top = list(islice(_cells_by_line(text, separator, strict=False), 2 * _HEADER_WITHIN))
    rows = [(line, cells) for line, cells in top if isinstance(cells, list) and any(cells)]
    for index, (line, cells) in enumerate(rows[:_HEADER_WITHIN]):
        names = list(map(column_name, cells))
        found = set(names).intersection(known)
        if found:
            typed = next(islice(lines_of(text), line - 1, None)).strip()
            yield Header(
                separator=separator if len(names) > 1 else _NO_SEPARATOR,
                line=line,
                names=names,
                known=found,
                is_first=index == 0,
                is_spaced=separator != "\t" and bool(re.search(rf"[{separator}]\s", typed)),
                below=[cells for _, cells in rows[index + 1 :]],
            )


def _cells_by_line(
    text: str, separator: str, strict: bool, first_line: int = 1
) -> Iterator[tuple[int, list[str] | H3Error]]:
    """Yields each row's first line and its cells. After an error, the rest cannot be trusted."""
    lines = islice(lines_of(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        cause = f'its quotes do not pair up ({error}). Within quoted text, write " as "".'
        if "field limit" in str(error):  # which holds for the whole process, and so is not ours to raise
            is_one_line = first_line + reader.line_num == line + 1
            remedy = "Shorten it." if is_one_line else "Close its quote, or shorten it."
            cause = f"it has a cell of over {csv.field_size_limit():,} characters. {remedy}"
        yield line, H3Error(cause)


def _by_column(cells: list[str], header: Header, repeatable: Collection[str]) -> dict[str, Any] | H3Error:
    remedy = f"quotes around text that holds {header.separator!r}"
    if any(cells[len(header.names) :]):
        return H3Error(f"it has {len(cells)} cells for {len(header.names)} columns. Put {remedy}.")
    pairs = list(zip(header.names, cells, strict=False))
    if len(cells) == len(header.names) and all(column_name(cell) == name for name, cell in pairs):
        return H3Error("it repeats the header. Remove it.")
    fields: dict[str, Any] = {}
    for index, (name, cell) in enumerate(pairs):
        if cell and name in repeatable:
            fields.setdefault(name, []).append(cell)
        elif cell and name:
            fields[name] = cell
        elif cell and index > 0:  # pandas numbers the rows in a first column without a name
            return H3Error(f"{cell[:40]!r} is in a column without a name. Name the column, or put {remedy}.")
    return fields
