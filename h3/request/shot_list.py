"""Reads a batch's list of shots, whose columns are named as the flags of `h3 generate` are."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..base.files import user_path
from ..base.options import numbers, options_of
from ..base.records import (
    MAX_ROWS,
    SUFFIXES,
    Record,
    read_records,
    spans,
    typed_records,
    uncommented,
    within_limit,
)
from ..base.reporting import H3Error, Note
from ..base.tables import column_name
from . import cells
from .prompts import check_whole_prompt
from .request import BatchRequest, Shots

NO_PROMPT = "it has no prompt. Write one under prompt."
UNTITLED = "clip"
MAX_CLIPS = MAX_ROWS  # of all the rows, with all their seeds

# A column for each option of a batch that may differ between its rows, by the name of its flag.
_WHOLE_LIST = "shots", "save_latents", "match_color", "format", "new_part_only", "metadata", "drop_unsupported"
_KEYWORDS = {"frames": "num_frames", "reference": "references", "guide": "guides"}
_NAMES = {keyword: name for name, keyword in _KEYWORDS.items()}
COLUMNS = {
    _NAMES.get(name, name): declared
    for name, declared in options_of(BatchRequest).items()
    if name not in _WHOLE_LIST and (declared.flag is not None or name == "cut")
}
_REPEATABLE = {"reference": cells.to_references, "guide": cells.to_guides}
_BY_KIND: dict[type | None, Callable[[str, Any], Any]] = {
    int: cells.to_whole,
    float: cells.to_number,
    bool: cells.to_switch,
    str: cells.to_choice,
    tuple: numbers,
}
_BY_NAME: dict[str, Callable[[str, Any], Any]] = {
    "prompt": cells.to_text,
    "output": cells.to_name,
    "aspect_ratio": cells.to_ratio,
    "seed": cells.to_seed,
    "seeds": cells.to_seeds,
}
# Flags that choose the weights or the machine, and so cannot differ between rows.
FOR_ALL_ROWS = (
    *("model", "dit", "text_encoder", "video_vae", "audio_vae", "tokenizer", "embeddings", "qkv_order"),
    *("lora", "loras", "lora_time_embedding", "lora_skip_adaln", "device", "dtype", "weight_memory"),
    *("weight_ram", "state_dir", "no_resume", "devices", "save_latents", "match_color", "format"),
    *("no_metadata", "dry_run"),
)

_OTHER_NAMES = {
    **dict.fromkeys(("prompts", "text", "caption", "提示词"), "prompt"),
    **dict.fromkeys(("name", "filename", "文件名"), "output"),
    **{"num_frames": "frames", "references": "reference", "guides": "guide", "duration": "seconds"},
    **{"种子": "seed", "宽度": "width", "高度": "height", "帧数": "frames", "步数": "steps"},
    **{"首帧": "first_frame", "尾帧": "last_frame"},
}
_KNOWN = (*COLUMNS, *_OTHER_NAMES)
_MAY_REPEAT = (*_REPEATABLE, "references", "guides")
_NUMBERED = re.compile(r"^(reference|guide)[_.]?[0-9]+$")  # pandas calls a second one reference.1
_MEDIA_NAME = re.compile(r".+\.(?:png|jpe?g|webp|mp4|mov|mkv|webm|wav|mp3|flac|m4a)", re.IGNORECASE)
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum|合计|总计", re.IGNORECASE)
_LIKENESS = 0.8
_MOST_LINES = 100  # of one report
_LONGEST_NAME = 80  # of a column, beyond which it is the user's own anyway
# A row that gives a keyword on the left takes none of those on the right from the command.
_DISPLACES = (
    (("prompt", "prompt_file"), ("prompt", "prompt_file")),
    (("num_frames", "seconds"), ("num_frames", "seconds")),
    (("seed", "seeds"), ("seed", "seeds")),
    (("aspect_ratio", "megapixels"), ("width", "height")),
    (("overlap",), ("cut",)),
    (("steps", "spacing"), ("sigmas",)),
    (("sigmas",), ("steps", "spacing")),
)


@dataclass(frozen=True)
class ListedShot:
    location: str  # its file and line, for messages
    line: int
    keywords: dict[str, Any] = field(default_factory=dict)  # of `H3Pipeline.batch`, and `output`
    faults: tuple[str, ...] = ()

    def over(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Merges a batch row's own options over the options that hold for all rows.

        Shared references come first, so that their labels never move.
        """
        own = self.keywords
        displaced = {name for given, names in _DISPLACES if own.keys() & given for name in names}
        merged = {name: value for name, value in shared.items() if name not in displaced} | own
        return merged | {name: [*shared.get(name, ()), *own.get(name, ())] for name in ("references", "guides")}


def read_shot_list(shots: Shots, note: Note, columns: Collection[str] = COLUMNS) -> list[ListedShot]:
    """Reads every row of a shot list, with its faults.

    Only these `columns` are read, and no file that a row names is opened.
    """
    if isinstance(shots, str | os.PathLike):
        path = user_path(shots)
        records, folder = _read(path, note), path.absolute().parent
    elif isinstance(shots, Iterable) and not isinstance(shots, Mapping):
        records, folder = [], Path.cwd()
        for number, row in enumerate(within_limit(shots, "The list"), start=1):
            content = dict(row) if isinstance(row, Mapping) else {"prompt": row}
            records.append(Record(f"Row {number}", number, content))
    else:
        raise H3Error(f"The shots are {shots!r:.80}. Give a file, or a list of prompts or of dicts.")
    return _shots(records, folder, columns, note)


def typed_shot_list(text: str, note: Note, columns: Collection[str]) -> list[ListedShot]:
    """Reads typed text as `read_shot_list` reads a .txt. The `columns` must be some that name no file."""
    return _shots(uncommented(typed_records(text, _KNOWN, _MAY_REPEAT, note), note), Path(), columns, note)


def check_prompts(rows: Collection[ListedShot]) -> None:
    """Refuses a list's faults and its rows without a prompt, where nothing else could give them one."""
    faults = [(row, fault) for row in rows for fault in row.faults]
    refuse(faults + [(row, NO_PROMPT) for row in rows if not (row.faults or "prompt" in row.keywords)])


def check_clip_count(rows: Collection[ListedShot], shared: Mapping[str, Any]) -> None:
    """Refuses a list whose rows, times their seeds, are too many clips."""
    count = sum(len(row.over(shared).get("seeds") or [0]) for row in rows)
    if count > MAX_CLIPS:
        raise H3Error(
            f"The list's {len(rows):,} rows with their seeds are {count:,} clips, and the limit is "
            f"{MAX_CLIPS:,}. Give fewer seeds, or split the list."
        )


def title_of(shots: Shots) -> str:
    """Returns the title that a list's clips are named after: the list file's name, or else "clip"."""
    if not isinstance(shots, str | os.PathLike):
        return UNTITLED
    name = Path(shots).name
    while Path(name).suffix.lower() in SUFFIXES:  # Notepad saves a.csv as a.csv.txt
        name = Path(name).stem
    return name.lstrip(".").replace("%", "_")


def clip_name(title: str, number: int, own: str | None, seed: int | None) -> str:
    """Returns a batch clip's file name, without a suffix. The `seed` is given for a row that has several."""
    return (own or f"{title}_{number:03}") + ("" if seed is None else f"_seed{seed}")


def refuse(faults: Iterable[tuple[ListedShot, str]]) -> None:
    """Raises one error for all of a list's faults, if any, naming together the rows that share a fault."""
    if lines := by_text(faults):
        count = "1 fault" if len(lines) == 1 else f"{len(lines)} faults"
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"The other {len(lines) - _MOST_LINES:,} are on later rows."]
        raise H3Error("\n".join([f"The list has {count}, so nothing was made.", *lines]))


def by_text(lines: Iterable[tuple[ListedShot, str]]) -> list[str]:
    """Groups messages about a list's rows into lines: each text once, after the rows that it is about."""
    rows: dict[str, dict[int, str]] = {}
    for shot, text in sorted(lines, key=lambda pair: pair[0].line):
        rows.setdefault(text, {}).setdefault(shot.line, shot.location)
    told = []
    for text, locations in rows.items():
        first, *others = locations
        more = f" (also {spans(others)})" if others else ""
        told.append(f"{locations[first]}{more}: {text}")
    return told


def _read(path: Path, note: Note) -> list[Record]:
    if path.suffix.lower() not in SUFFIXES:
        raise H3Error(f"The list {path} must be a .txt, a .csv or a .jsonl. Save a sheet as CSV UTF-8.")
    return uncommented(read_records(path, "list", _KNOWN, _MAY_REPEAT, note), note)


def _shots(records: list[Record], folder: Path, columns: Collection[str], note: Note) -> list[ListedShot]:
    if not records:
        raise H3Error("The list has no shots. Write a prompt on each line.")
    unused: dict[str, None] = {}
    listed, above = [], None
    for record in records:
        listed.append(_shot(record, above, folder, columns, unused))
        above = record.content
    if unused:
        note(f"These columns are not used: {', '.join(list(unused)[:20])}.")
    return listed


def _shot(
    record: Record, above: object, folder: Path, columns: Collection[str], unused: dict[str, None]
) -> ListedShot:
    keywords: dict[str, Any] = {}
    faults = []
    try:
        fields = record.fields()
        if isinstance(record.content, str):
            check_whole_prompt(record.content, above)
    except H3Error as error:
        return ListedShot(record.location, record.line, faults=(str(error),))
    for given, cell in fields.items():
        if cell is None or (isinstance(cell, str) and not cell.strip()):
            continue
        name = _NUMBERED.sub(r"\1", column_name(str(given)[:_LONGEST_NAME]))
        name = _OTHER_NAMES.get(name, name)
        try:
            if name in columns:
                _add(keywords, name, cell, folder)
                continue
            if name not in COLUMNS:
                _check_is_a_remark(name, cell)
            unused[name] = None
        except H3Error as error:
            faults.append(str(error))
    if len(keywords) > 1 and _TOTAL.fullmatch(keywords.get("prompt", "")):
        faults.append("it looks like a spreadsheet's row of totals, and no shot. Remove it.")
    if keywords.keys() >= {"seed", "seeds"}:
        faults.append("it gives both seed and seeds. Remove one.")
    return ListedShot(record.location, record.line, keywords, tuple(faults))


def _add(keywords: dict[str, Any], name: str, cell: Any, folder: Path) -> None:
    keyword = _KEYWORDS.get(name, name)
    if name in _REPEATABLE:
        keywords.setdefault(keyword, []).extend(_REPEATABLE[name](cell, folder))
    elif keyword in keywords:
        raise H3Error(f"{name} is given twice, under two names. Remove one.")
    elif name in _BY_NAME:
        keywords[keyword] = _BY_NAME[name](name, cell)
    elif COLUMNS[name].kind is Path:
        keywords[keyword] = cells.to_file(cell, folder)
    else:
        keywords[keyword] = _BY_KIND[COLUMNS[name].kind](name, cell)


def _check_is_a_remark(name: str, cell: Any) -> None:
    """Refuses a list's unknown column if it looks like a misspelt option. Any other is ignored."""
    if name in FOR_ALL_ROWS:
        raise H3Error(f"{name} cannot differ between rows. Give --{name.replace('_', '-')} for the whole list.")
    if name == "start":
        raise H3Error("start belongs after its file, in the same cell, as in: dance.mp4 --start 1.5")
    if alike := _columns_like(name):
        raise H3Error(
            f"there is no column called {name}. Write {alike[0]}, or name it otherwise if it is your own."
        )
    values = cell if isinstance(cell, list) else [cell]
    if any(isinstance(value, str) and _MEDIA_NAME.fullmatch(value) for value in values):
        raise H3Error(
            f"the column {name} names media, but not what for. Call it first_frame, last_frame, reference, "
            "guide, soundtrack or output."
        )


@lru_cache(maxsize=1024)  # every row asks again
def _columns_like(name: str) -> list[str]:
    return difflib.get_close_matches(name, COLUMNS, 1, _LIKENESS)
