"""Reading a dataset of clips and stills: a folder with captions, or a list as other trainers take."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...base.records import read_records
from ...base.reporting import H3Error, Note, no_notes
from ...base.text_files import read_plain_text
from ...request.prompts import check_prompt
from .prompts import (
    CLIP_KEYS,
    PROMPT_KEYS,
    START_KEY,
    Row,
    RowMedia,
    blaming,
    row_from,
    settle_task,
    source_from,
    tell_some,
)

# Each with what the rows' `images` are.
TASKS = {"auto": "auto", "keyframes": "keyframes", "first-and-last": "keyframes", "references": "references"}
LIST_SUFFIXES = ".jsonl", ".ndjson", ".csv", ".tsv"
MEDIA_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".gif"),
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic"),
)

_CAPTION_SUFFIXES = ".txt", ".caption", ".txt.txt"  # Notepad adds a .txt to the one that was typed
_SOUND_SUFFIXES = ".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus", ".aac"
_SOUND_KEYS = "audio", "audio_path", "input_audio", "sound"
_OTHER_NAMES = {"input_image": "first_frame", "end_image": "last_frame"}
_SYSTEM_FILES = "thumbs.db", "desktop.ini"
_OR_FOR_ALL = "or give one for all such clips (caption, --caption)."
_MAX_CAPTION_BYTES = 1_000_000


@dataclass(frozen=True)
class DatasetClip:
    """A clip or a still to learn from, with its caption and any keyframes or references."""

    row: Row
    clip: RowMedia
    sound: RowMedia | None = None  # in place of the clip's own

    @property
    def sources(self) -> list[RowMedia]:
        return [self.clip, *([self.sound] if self.sound else []), *self.row.media]


def read_clips(
    path: Path, task: str = "auto", caption: str = "", within: Path | None = None, note: Note = no_notes
) -> list[DatasetClip]:
    """Reads a fine-tuning dataset and checks its captions, but opens no media.

    `caption` serves the clips that have none.
    """
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise H3Error(f"The dataset {path} does not exist. Name a folder of clips, a .jsonl or a .csv.")
    if path.is_dir() and (listed := _list_in(path)):
        note(f"The clips are those that {listed.name} lists.")
        path = listed
    clips = list(_in_folder(path, caption, note) if path.is_dir() else _listed(path, caption, within))
    if not clips:
        raise H3Error(f"The dataset {path} has no clips or stills. Add some, each with a caption.")
    if unused := sorted({name for clip in clips for name in clip.row.fields}):
        note(f"These fields are not used: {', '.join(unused[:20])}.")
    rows = settle_task([clip.row for clip in clips], TASKS[task])
    return [replace(clip, row=row) for clip, row in zip(clips, rows, strict=True)]


def _list_in(folder: Path) -> Path | None:
    names = [f"metadata{suffix}{extra}" for suffix in LIST_SUFFIXES for extra in ("", ".txt")]
    lists = sorted(path for path in folder.glob("*") if path.name.lower() in names)
    if len(lists) > 1:
        raise H3Error(f"{folder} has both {lists[0].name} and {lists[1].name}. Name the one to use.")
    return lists[0] if lists else None


def _in_folder(folder: Path, caption: str, note: Note) -> Iterator[DatasetClip]:
    files = {path: _folded(path) for path in _files(folder.absolute())}
    by_name, used = {name: path for path, name in files.items()}, set()

    def beside(clip: Path, suffixes: tuple[str, ...]) -> Path | None:
        names = (_folded(stem) + suffix for stem in (clip, clip.with_suffix("")) for suffix in suffixes)
        found = next((by_name[name] for name in names if name in by_name), None)
        used.add(found)
        return found

    for path in sorted(files, key=lambda path: (files[path], path)):  # alike on every system
        if path.suffix.lower() in MEDIA_SUFFIXES:
            used.add(path)
            text, sound = beside(path, _CAPTION_SUFFIXES), beside(path, _SOUND_SUFFIXES)
            location = path.relative_to(folder.absolute()).as_posix()
            with blaming(location):
                own = "" if text is None else read_plain_text(text, "caption", _MAX_CAPTION_BYTES)
                prompt = own.strip() or caption.strip()
                if not prompt:
                    raise H3Error(f"it has no caption. Write one in {path.stem}.txt, {_OR_FOR_ALL}")
                check_prompt(prompt)
            yield DatasetClip(
                Row(location, prompt), RowMedia("clip", path), RowMedia("sound", sound) if sound else None
            )
    unused = sorted(path.relative_to(folder.absolute()).as_posix() for path in files.keys() - used)
    tell_some([f"{name} is no clip or still, and belongs to none, so it is left out." for name in unused], note)


def _files(folder: Path) -> Iterator[Path]:
    """Yields a dataset folder's files, except hidden ones and training runs' folders, which hold samples."""

    def refuse(error: OSError) -> None:
        raise H3Error(f"Cannot read the folder {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and not Path(parent, name, "checkpoint.h3train").exists()
        ]
        yield from (Path(parent, n) for n in names if not n.startswith(".") and n.lower() not in _SYSTEM_FILES)


def _folded(path: Path) -> str:
    """Folds a path's case and Unicode form, so that names compare as on Windows and macOS."""
    return unicodedata.normalize("NFC", path.as_posix()).casefold()


def _listed(path: Path, caption: str, within: Path | None) -> Iterator[DatasetClip]:
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix not in (*LIST_SUFFIXES, ".json"):
        raise H3Error(
            f"The dataset {path} must be a folder of clips, or a .jsonl or .csv that lists them. "
            "To train from prompts and a reward, use h3 train."
        )
    for record in read_records(path, "dataset", CLIP_KEYS + PROMPT_KEYS):
        with blaming(record.location):
            clip = _clip_from(record.location, record.fields(), caption, path.parent, within)
        yield clip


def _clip_from(
    location: str, given: dict[str, Any], caption: str, folder: Path, within: Path | None
) -> DatasetClip:
    values = {_OTHER_NAMES.get(name, name): value for name, value in given.items() if value not in ("", None)}
    key = next((key for key in CLIP_KEYS if key in values), None)
    if key is None:
        raise H3Error(
            f'it names no clip; it has {", ".join(values) or "no fields"}. Put its path under "video".'
        )
    clip = source_from("clip", values.pop(key), folder, within)
    if START_KEY in values:
        start = values.pop(START_KEY)
        try:
            clip = clip._replace(start=float(str(start).replace(",", ".")))
        except ValueError:
            raise H3Error(f"{START_KEY} is {start!r}. Give a number of seconds, such as 1.5.") from None
    sounds = [source_from("sound", values.pop(key), folder, within) for key in _SOUND_KEYS if key in values]
    if len(sounds) > 1:
        raise H3Error("it gives the clip's sound twice. Remove one.")
    if not values.keys() & PROMPT_KEYS:
        if not caption.strip():
            raise H3Error(f'it has no caption. Write one under "prompt", {_OR_FOR_ALL}')
        values["prompt"] = caption
    row = row_from(location, values, folder, within)
    check_prompt(row.prompt)
    return DatasetClip(row, clip, sounds[0] if sounds else None)
