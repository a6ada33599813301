"""Parses the cells of a shot list: text as people and spreadsheets write it, and JSON's own values."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..base.files import user_path
from ..base.options import number, whole
from ..base.reporting import H3Error
from ..diffusion.schedule import check_seed
from .request import Trim

MAX_SEEDS = 100

# With the words that Excel saves for TRUE and FALSE in other languages, and the floats of pandas.
_YES = "yes", "true", "1", "1.0", "是", "wahr", "vrai", "verdadero"
_NO = "no", "false", "0", "0.0", "否", "falsch", "faux", "falso"
_ROUNDED = re.compile(r"[0-9][.,]?[0-9]*e\+[0-9]+")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_SEED_RANGE = re.compile(r"([0-9]{1,20})(?:\.0+|(?:-|\.\.)([0-9]{1,20}))?")
_BETWEEN_FILES = re.compile(r"[\n;\uff1b]")
_NOT_IN_NAMES = re.compile(r'[/\\:*?"<>|%]')  # a % would make a pattern for numbered frames
# Control characters, line breaks, the marks that turn text around, and halves of a UTF-16 pair.
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(?:com|lpt)[0-9¹²³]) *(?:\.|$)", re.IGNORECASE)
_MOST_NAME_BYTES = 180
_START = re.compile(r"(.*\S)\s+--start[ =]\s*(\S+)")


def to_text(name: str, cell: Any) -> str:
    if not isinstance(cell, str):
        raise H3Error(f"{name} is {cell!r:.80}; it must be text.")
    return cell.strip()


def to_name(name: str, cell: Any) -> str:
    """Reads a cell as an output file's name, and refuses a name that some system would not take as it is."""
    text = str(cell) if type(cell) is int else to_text(name, cell)
    if _NOT_IN_NAMES.search(text):
        fault = 'Give a short name for the file, with none of / \\ : * ? " < > | %.'
    elif unseen := _UNSEEN.search(text):
        fault = f"It holds the control character U+{ord(unseen[0]):04X}. Retype it."
    elif device := _DEVICE.match(text):
        fault = f"Windows keeps the name {device[1]} for a device. Choose another."
    elif text.startswith(".") or text.endswith("."):
        fault = "Remove the dot at its start or end."
    elif len(text.encode()) > _MOST_NAME_BYTES:
        fault = f"Shorten it to {_MOST_NAME_BYTES} bytes, which is {_MOST_NAME_BYTES // 3} Chinese characters."
    else:
        return text
    raise H3Error(f"{name} is {cell!r:.80}. {fault}")


def to_choice(name: str, cell: Any) -> str:
    return _folded(to_text(name, cell))


def to_ratio(name: str, cell: Any) -> str:
    """Reads a cell as an aspect ratio. A spreadsheet takes 9:16 for a time, and saves it as 09:16:00."""
    return re.sub(r"^([0-9]+:[0-9]+):00(?: am)?$", r"\1", to_choice(name, cell))


def to_whole(name: str, cell: Any) -> int:
    if isinstance(cell, str):
        if digits := re.fullmatch(r"'?([+-]?[0-9]{1,30})(?:[.,]0{1,2})?", _folded(cell)):
            return int(digits[1])
        _check_unrounded(name, cell)
        raise H3Error(f"{name} is {cell!r:.80}; it must be one whole number, in digits alone.")
    if isinstance(cell, bool):
        raise H3Error(f"{name} is {cell}; it must be a whole number.")
    is_exact = isinstance(cell, float) and cell.is_integer() and cell < 2**53
    return int(cell) if is_exact else whole(name, cell)


def to_number(name: str, cell: Any) -> float:
    if not isinstance(cell, str):
        return number(name, cell)
    text = _folded(cell)
    if _THOUSANDS.fullmatch(text):
        raise H3Error(
            f"{name} is {cell!r}, where the comma may mark decimals or thousands. Use a point, or none."
        )
    if not re.fullmatch(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:e[+-]?[0-9]{1,2})?", text):
        raise H3Error(f"{name} is {cell!r:.80}; it must be a number alone, such as 5.5.")
    return float(text.replace(",", "."))


def to_switch(name: str, cell: Any) -> bool:
    text = _folded(str(cell))
    if text not in _YES + _NO:
        raise H3Error(f"{name} is {cell!r:.80}; it must be yes or no.")
    return text in _YES


def to_seed(name: str, cell: Any) -> int:
    if isinstance(cell, list) or (isinstance(cell, str) and re.search(r"[0-9] ?[ ,;-] ?[0-9]", _folded(cell))):
        raise H3Error(
            f"{name} is {cell!r:.80}. Give one, in digits alone, or call the column seeds for several."
        )
    seed = to_whole(name, cell)
    check_seed(seed)
    return seed


def to_seeds(name: str, cell: Any) -> list[int]:
    """Reads a cell as a list of seeds, given as numbers or as text such as `1, 5, 8-11`."""
    given: Iterable[Any] = [cell]
    if isinstance(cell, str):
        given = _typed_seeds(name, cell)
    elif isinstance(cell, Iterable) and getattr(cell, "ndim", None) != 0:  # such an array is one number
        given = cell
    seeds = [to_whole(name, seed) for seed in islice(given, MAX_SEEDS + 1)]
    if not 1 <= len(seeds) <= MAX_SEEDS:
        raise H3Error(f"{name} is {cell!r:.80}. Give 1 to {MAX_SEEDS} seeds.")
    for seed in seeds:
        check_seed(seed)
    return list(dict.fromkeys(seeds))


def to_file(cell: Any, folder: Path) -> Any:
    """Reads a cell as a path from `folder`, with either slash and any quotes that Windows copies around it."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip().strip('"').replace("\\", "/")
    return user_path(text if text.startswith("~/") or "://" in text else folder / text)


def to_references(cell: Any, folder: Path) -> list[Any]:
    return [_trimmed(*_less_start(entry), folder) for entry in _entries(cell)]


def to_guides(cell: Any, folder: Path) -> list[tuple[Any, int]]:
    """Reads a cell as guides, each a file and a frame: as the flag takes them, `pose.png 40`, or as a pair."""
    is_one_pair = isinstance(cell, list | tuple) and len(cell) == 2 and isinstance(cell[1], int)
    guides = []
    for entry in [cell] if is_one_pair else _entries(cell):
        given, start = _less_start(entry)
        pair = given.rsplit(None, 1) if isinstance(given, str) else given
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise H3Error(f"guide is {entry!r:.80}. Give a file and then a frame, as in: pose.png 40")
        guides.append((_trimmed(pair[0], start, folder), to_whole("The guide's frame", pair[1])))
    return guides


def _typed_seeds(name: str, cell: str) -> Iterator[int]:
    _check_unrounded(name, cell)
    for part in re.findall(r"[^ ,;\u3001]+", re.sub(" ?- ?", "-", _folded(cell))):
        ends = _SEED_RANGE.fullmatch(part)
        if ends is None or int(ends[1]) > int(ends[2] or ends[1]):
            raise H3Error(
                f"{name} is {cell!r:.80}. Write seeds as in 1, 5, 8-11. Where a spreadsheet makes a date "
                "of a range, write 8..11."
            )
        yield from range(int(ends[1]), int(ends[2] or ends[1]) + 1)


def _entries(cell: Any) -> list[Any]:
    """Splits a cell into an entry for each file. A table's repeated columns arrive as a list of such cells."""
    entries = []
    for each in cell if isinstance(cell, list) else [cell]:
        if isinstance(each, str):
            entries += [entry.strip() for entry in _BETWEEN_FILES.split(each) if entry.strip()]
        else:
            entries.append(each)
    return entries


def _less_start(entry: Any) -> tuple[Any, float]:
    found = _START.fullmatch(entry) if isinstance(entry, str) else None
    return (found[1], to_number("--start", found[2])) if found else (entry, 0)


def _trimmed(given: Any, start: float, folder: Path) -> Any:
    return Trim(to_file(given, folder), start) if start else to_file(given, folder)


def _check_unrounded(name: str, cell: str) -> None:
    if _ROUNDED.fullmatch(_folded(cell)):
        raise H3Error(
            f"{name} is {cell}, which a spreadsheet has rounded. Format the column as text, and retype it."
        )


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())
