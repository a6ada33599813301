"""Reading a dataset of clips and stills: a folder with captions, or a list as other trainers take."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ...base.records import MAX_BYTES, read_records
from ...base.reporting import H3Error, Note, no_notes
from ...base.text_files import read_plain_text
from ...request.cells import to_number
from ...request.prompts import check_prompt
from .folders import SETTINGS_SUFFIXES, SOUND_SUFFIXES, DatasetFolder, Neighbours
from .prompts import CLIP_KEYS, PROMPT_KEYS, Row, blaming, row_from, settle_task, some_of
from .row_media import REFERENCES_KEY, START_KEY, RowMedia, references_from, source_from

# Each with what the rows' `images` are.
TASKS = {"auto": "auto", "keyframes": "keyframes", "first-and-last": "keyframes", "references": "references"}
LIST_SUFFIXES = ".jsonl", ".ndjson", ".csv", ".tsv"
JSON_LIST = "metadata.json"  # DiffSynth's name for a list with references

_SOUND_KEYS = "audio", "audio_path", "input_audio", "sound"
_OTHER_NAMES = {"input_image": "first_frame", "end_image": "last_frame"}
_CONTROL_KEY = re.compile(r"control_path(?:_[0-9]+)?")  # musubi-tuner's
_JSON_KEY = re.compile(r'"\s*(\w+)\s*"\s*:')
_TRIGGER = "[trigger]"  # which ai-toolkit replaces with a word from its settings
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
    if path.is_dir():
        path = _list_in(path, note) or path
    clips = list(_in_folder(path, caption, note)) if path.is_dir() else _listed(path, caption, within, note)
    if not clips:
        raise H3Error(f"The dataset {path} has no clips or stills. Add some, each with a caption.")
    unused = sorted({name for clip in clips for name in clip.row.fields})
    if unused:
        note(f"These fields are not used: {some_of(unused)}.")
    unfilled = [clip.row.location for clip in clips if _TRIGGER in clip.row.prompt]
    if unfilled:
        note(
            f"Warning: {_TRIGGER} is learned as it is written. Put your word in its place: {some_of(unfilled)}."
        )
    rows = settle_task([clip.row for clip in clips], TASKS[task])
    return [replace(clip, row=row) for clip, row in zip(clips, rows, strict=True)]


def _list_in(folder: Path, note: Note) -> Path | None:
    """Finds the list file that describes a dataset folder. A metadata.json counts only if there is no other."""
    files = [(path.name.lower().removesuffix(".txt"), path) for path in sorted(folder.glob("*"))]
    names = [f"metadata{suffix}" for suffix in LIST_SUFFIXES]
    lists = [path for name, path in files if name in names]
    arrays = [path for name, path in files if name == JSON_LIST]
    if lists and arrays:
        note(f"Warning: {arrays[0].name} is not read, because of {lists[0].name}. To use it, name it instead.")
    lists = lists or [path for path in arrays if _lists_clips(path)]
    if len(lists) > 1:
        raise H3Error(f"{folder} has both {lists[0].name} and {lists[1].name}. Name the one to use.")
    if not lists:
        return None
    note(f"The clips are those that {lists[0].name} lists.")
    return lists[0]


def _lists_clips(path: Path) -> bool:
    """Says whether a metadata.json is a dataset's list, even a broken one. Downloaders use that name too."""
    text = read_plain_text(path, "dataset", MAX_BYTES).lower().lstrip()
    if text.startswith("{"):  # a list has a row on each line, so only that line's own keys count
        text = text[1:].partition("\n")[0].partition("{")[0]
    keys = set(_JSON_KEY.findall(text))
    return not keys.isdisjoint(CLIP_KEYS) and not keys.isdisjoint((*PROMPT_KEYS, REFERENCES_KEY))


def _in_folder(path: Path, caption: str, note: Note) -> Iterator[DatasetClip]:
    folder = DatasetFolder(path)
    folder.tell_left_out(note)
    for clip, text, sound in folder.clips:
        location = folder.name_of(clip)
        with blaming(location):
            own = "" if text is None else read_plain_text(text, "caption", _MAX_CAPTION_BYTES)
            prompt = own.strip() or caption.strip()
            if not prompt:
                raise _no_caption(folder, clip)
            check_prompt(prompt)
        yield DatasetClip(
            Row(location, prompt), RowMedia("clip", clip), RowMedia("sound", sound) if sound else None
        )


def _no_caption(folder: DatasetFolder, clip: Path) -> H3Error:
    """Builds the refusal of a clip without a caption, naming any file that was likely meant to give it one."""
    if folder.lists:
        return H3Error(
            f"it has no caption. Write one in {clip.stem}.txt, or set caption for all such clips. "
            f"{folder.name_of(folder.lists[0])} is not read as part of a folder."
        )
    if folder.stray_captions:
        strays = some_of([folder.name_of(file) for file in folder.stray_captions])
        return H3Error(
            f"it has no caption. Write one in {clip.stem}.txt, or set caption for all such clips. No clip "
            f"takes these captions, so check their names: {strays}."
        )
    return H3Error(f"it has no caption. Write one in {clip.stem}.txt, or set caption for all such clips.")


def _listed(path: Path, caption: str, within: Path | None, note: Note) -> list[DatasetClip]:
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix in SETTINGS_SUFFIXES:
        raise H3Error(
            f"{path} holds another trainer's settings. Name the folder or the list that it points to."
        )
    if suffix not in (*LIST_SUFFIXES, ".json"):
        raise H3Error(
            f"The dataset {path} must be a folder of clips, or a .jsonl or .csv that lists them. "
            "To train from prompts and a reward, use h3 train."
        )
    neighbours_in = cache(lambda folder: Neighbours(folder.glob("*")))
    clips, unused = [], set()
    for record in read_records(path, "dataset", CLIP_KEYS + PROMPT_KEYS, note=note):
        with blaming(record.location):
            values = _filled(record.fields())
            takes_sound_beside = "video_path" in values  # as in musubi-tuner, but not in DiffSynth
            clip = _clip_from(record.location, values, caption, path.parent, within)
            sounds = _sounds_beside(clip, neighbours_in)
            if sounds and takes_sound_beside:
                if len(sounds) > 1:
                    raise H3Error(f"{sounds[0].name} or {sounds[1].name} could be its sound. Set audio_path.")
                clip = replace(clip, sound=RowMedia("sound", sounds[0]))
            unused.update(sounds)
        clips.append(clip)
    unused -= {source.path for clip in clips for source in clip.sources}
    if unused:
        names = some_of(sorted(sound.name for sound in unused))
        note(f'These sounds lie beside their clips, but count only if a row has them under "audio": {names}.')
    return clips


def _sounds_beside(clip: DatasetClip, neighbours_in: Callable[[Path], Neighbours]) -> list[Path]:
    """Returns the sound files that are named after a listed clip, unless its row gives a sound."""
    if clip.sound is not None:
        return []
    return neighbours_in(clip.clip.path.parent).of(clip.clip.path, SOUND_SUFFIXES)


def _filled(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a row that are not empty, by our names for them."""
    values = {name: value for name, value in given.items() if value not in ("", None, [])}
    for theirs, ours in _OTHER_NAMES.items():
        if theirs in values and ours in values:
            raise H3Error(f"{ours} is given twice, also as {theirs}. Remove one.")
    return {_OTHER_NAMES.get(name, name): value for name, value in values.items()}


def _clip_from(
    location: str, values: dict[str, Any], caption: str, folder: Path, within: Path | None
) -> DatasetClip:
    key = next((key for key in CLIP_KEYS if key in values), None)
    if key is None:
        raise H3Error(
            f'it names no clip; it has {", ".join(values) or "no fields"}. Put its path under "video".'
        )
    control = next(filter(_CONTROL_KEY.fullmatch, values), None)
    if control:
        raise H3Error(
            f"{control} does not say what the picture is for. Give it as first_frame or last_frame, or under "
            f"{REFERENCES_KEY}."
        )
    clip = source_from("clip", values.pop(key), folder, within)
    if START_KEY in values:
        clip = clip._replace(start=to_number(START_KEY, str(values.pop(START_KEY))))
    sounds = [source_from("sound", values.pop(key), folder, within) for key in _SOUND_KEYS if key in values]
    if len(sounds) > 1:
        raise H3Error("it gives the clip's sound twice. Remove one.")
    if not values.keys() & PROMPT_KEYS:
        if not caption.strip():
            raise H3Error('it has no caption. Write one under "prompt", or set caption for all such clips.')
        values["prompt"] = caption
    row = row_from(location, values, folder, within)
    if REFERENCES_KEY in row.fields:  # no reward reads it here, so it must be empty or is refused
        references_from(row.fields.pop(REFERENCES_KEY), folder, within)
    check_prompt(row.prompt)
    return DatasetClip(row, clip, sounds[0] if sounds else None)
