"""Reading a dataset: JSON Lines, or a text file with a prompt on each line."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ..base.errors import H3Error
from ..base.text_files import read_lines
from ..request.prompts import MUSIC, SOUNDSCAPE, check_prompt
from ..request.references import check_total
from .rows import KEYFRAME_KEYS, MEDIA_KEYS, START_KEY, Row, Source, blaming

TASKS = ("auto", "keyframes", "references")
SUFFIXES = (".jsonl", ".ndjson", ".txt")
FINETUNING_ADVICE = "To learn from example clips, use h3 finetune (H3 Fine-tune on the canvas)."

MAX_BYTES = 200_000_000
_LATER_SECTION = re.compile(f"({SOUNDSCAPE}|{MUSIC}):")
PROMPT_KEYS = ("prompt", "text", "caption")


def read_dataset(path: Path, task: str = "auto", within: Path | None = None) -> list[Row]:
    """Reads and checks the rows, but opens no media. With `within`, refuses any outside that folder."""
    if path.is_dir() or path.suffix.lower() not in (*SUFFIXES, ".json"):
        advice = f" {FINETUNING_ADVICE}" if path.is_dir() or path.suffix.lower() in (".csv", ".tsv") else ""
        raise H3Error(
            f"The dataset {path} must be a .jsonl file, or a .txt with a prompt on each line.{advice}"
        )
    lines = numbered_lines(path)
    # Notepad saves data.jsonl as data.jsonl.txt.
    is_json = path.suffix.lower() != ".txt" or bool(re.match(r'\[?\s*\{\s*"', lines[0][1]))
    rows = []
    for number, line in lines:
        with blaming(location := f"{path.name}, line {number}"):
            rows.append(
                row_from(location, json_fields(line), path.parent, within)
                if is_json
                else _text_row(location, line)
            )
            check_prompt(rows[-1].prompt)
    return settle_task(rows, task)


def settle_task(rows: Sequence[Row], task: str) -> list[Row]:
    """The rows with their images as keyframes or as references."""
    if task == "auto":
        task = "references" if any(map(_needs_references, rows)) else "keyframes"
    return [_settled(row, task) for row in rows]


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank."""
    text = read_lines(path, "dataset", MAX_BYTES, f"{MAX_BYTES // 10**6} MB")
    # Files that were joined have a byte order mark at each start, and cmd.exe's `copy` adds a Ctrl-Z.
    stripped = (line.strip("\ufeff\x1a").strip() for line in text)
    if lines := [(number, line) for number, line in enumerate(stripped, start=1) if line]:
        return lines
    raise H3Error(f"The dataset {path} is empty. Write a prompt on each line.")


def _text_row(location: str, line: str) -> Row:
    if section := _LATER_SECTION.match(line):
        raise H3Error(
            f"{section[1]} belongs to the prompt above it, but each line is a prompt of its own. "
            "Put each prompt on one line, or use JSONL."
        )
    return Row(location, line)


def json_fields(line: str) -> dict[str, Any]:
    remedy = 'Write one object on each line, such as {"prompt": "A kite."}, with / in paths.'
    try:
        values = json.loads(line, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        raise H3Error(f"this is not JSON ({error.msg}: column {error.colno}). {remedy}") from None
    except RecursionError:
        values = None
    if not isinstance(values, _Pairs):
        raise H3Error(f"{line[:40]} is not a JSON object. {remedy}")
    return _fields(values)


def row_from(location: str, values: dict[str, Any], folder: Path, within: Path | None) -> Row:
    """Takes the prompt and the media out of `values`."""
    found = ", ".join(values) or "no fields"
    prompt = values.pop(next((key for key in PROMPT_KEYS if key in values), "prompt"), None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise H3Error(f'its prompt is missing, empty or no text; the row has {found}. Write it under "prompt".')
    media = []
    for kind in *KEYFRAME_KEYS, *MEDIA_KEYS:
        given = [values.pop(key, None) for key in (kind, kind.removesuffix("s"))]
        entries = [entry for value in given if value for entry in (value if type(value) is list else [value])]
        if kind in KEYFRAME_KEYS and len(entries) > 1:
            raise H3Error(f"{kind} has {len(entries)} pictures. Give one.")
        media += [source_from(kind, entry, folder, within) for entry in entries]
    return Row(location, prompt.strip(), tuple(media), values)


class _Pairs(dict[str, Any]):
    """A JSON object that remembers a key given twice. Checkpoints hold a digest of this class's name."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _fields(given: _Pairs) -> dict[str, Any]:
    """Our own fields go by any case. What is nested in a reward's fields stays as it is."""
    fields: dict[str, Any] = {}
    for key, value in given.pairs:
        if (name := key.strip().lower()) in fields:
            raise H3Error(f"{key!r} is given twice. Remove one.")
        fields[name] = value
    return fields


def source_from(kind: str, entry: Any, folder: Path, within: Path | None) -> Source:
    entry = _fields(entry) if isinstance(entry, _Pairs) else {"path": entry}
    name, start = entry.get("path"), entry.get(START_KEY) or 0
    if not isinstance(name, str) or type(start) not in (int, float) or entry.keys() - {"path", START_KEY}:
        raise H3Error(
            f'{kind} holds {json.dumps(entry)[:80]}. Give a path, or {{"path": "a.mp4", "{START_KEY}": 1.5}}.'
        )
    if start and kind in (*KEYFRAME_KEYS, "images"):
        raise H3Error(f"{name} is a picture, so {START_KEY} means nothing for it. Remove it.")
    path = Path(os.path.normpath(folder.absolute() / name.strip().replace("\\", "/")))
    if within is not None and (PureWindowsPath(name).anchor or not path.is_relative_to(within)):
        raise H3Error(f"{name!r} is not a relative path within {within}. Put the file beside the dataset.")
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise H3Error(f"{kind} names {name!r}, but {path} is not a file. Paths start at the dataset's folder.")
    return Source(kind, path, float(start))


def _needs_references(row: Row) -> bool:
    kinds = [source.kind for source in row.media]
    return "videos" in kinds or "audios" in kinds or kinds.count("images") > len(KEYFRAME_KEYS)


def _settled(row: Row, task: str) -> Row:
    """One run trains one DiT: Ref2VA on references, or FL2VA on text and keyframes."""
    images = [source for source in row.media if source.kind == "images"]
    with blaming(row.location):
        if task == "references":
            if row.task != task:
                raise H3Error("it has no references, in a dataset of references. Add one, or train it apart.")
            check_total(sum(source.kind in MEDIA_KEYS for source in row.media))
        elif _needs_references(row):
            raise H3Error("keyframes are one or two pictures. Remove the rest, or set the task to references.")
        elif images and len(images) < len(row.media):
            raise H3Error("it gives keyframes both as images and as first_frame or last_frame. Use one way.")
        elif images:
            keyframes = (Source(kind, image.path) for kind, image in zip(KEYFRAME_KEYS, images, strict=False))
            return replace(row, media=tuple(keyframes))
    return row
