"""Finds the files that a dataset's row names, in our form or another trainer's, and opens its references."""

import json
import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ...base.records import object_fields
from ...base.reporting import H3Error
from ...media.files import Media, read_media, read_track, starting_at
from ...media.video import Video

KEYFRAME_KEYS = ("first_frame", "last_frame")
MEDIA_KEYS = ("images", "videos", "audios")
START_KEY = "start_time_seconds"
REFERENCES_KEY = "references"

_MUTED_VIDEO = "muted video"
_VIDEO_SOUND = "video sound"  # replaces the sound of the video before it
REFERENCE_KINDS = (*MEDIA_KEYS, _MUTED_VIDEO)

# Each type of reference, with DiffSynth's key for its file. musubi-tuner's is "path".
_FILE_KEYS = {"image": "image", "video": "video", "audio": "audio", "video_audio": "video"}
_EXAMPLE = '[{"type": "image", "path": "face.png"}]'


class RowMedia(NamedTuple):
    """A media file that a dataset's row names. Checkpoints hash these tuples, so they can gain no field."""

    kind: str  # what it is for, mostly as the field that named it
    path: Path
    start: float = 0.0


def source_from(kind: str, entry: Any, folder: Path, within: Path | None) -> RowMedia:
    """Finds the file of a path, or of an object with a path and a start. Refuses one outside `within`."""
    entry = object_fields(entry) if entry and isinstance(entry, dict) else {"path": entry}
    name, start = entry.get("path"), entry.get(START_KEY) or 0
    if not isinstance(name, str) or type(start) not in (int, float) or entry.keys() - {"path", START_KEY}:
        raise H3Error(
            f'{kind} holds {json.dumps(entry)[:80]}. Give a path, or {{"path": "a.mp4", "{START_KEY}": 1.5}}.'
        )
    if start and kind in (*KEYFRAME_KEYS, "images"):
        raise H3Error(f"{name} is a picture, so {START_KEY} means nothing for it. Remove it.")
    if name.strip().startswith(("http://", "https://")):
        raise H3Error(f"{name} is a web address. Download it, and give its path.")
    written = name.strip().replace("\\", "/")
    spellings = written, unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written)
    paths = [Path(os.path.normpath(folder.absolute() / each)) for each in dict.fromkeys(spellings)]
    is_outside = within is not None and not all(path.is_relative_to(within) for path in paths)
    if is_outside or (within is not None and PureWindowsPath(name).anchor):
        raise H3Error(f"{name!r} is not a relative path within {within}. Put the file beside the dataset.")
    path = next(filter(os.path.exists, paths), paths[0])  # macOS writes an accent apart from its letter
    if os.path.isdir(path):  # noqa: PTH112 (Path's methods raise on a name that is too long)
        raise H3Error(f"{kind} names {name!r}, which is a folder. Name a file, and join frames into a video.")
    if not os.path.isfile(path):  # noqa: PTH113
        raise H3Error(f"{kind} names {name!r}, but {path} is not a file. Paths start at the dataset's folder.")
    return RowMedia(kind, path, float(start))


def has_typed_references(value: Any) -> bool:
    """Says whether a `references` field is as other trainers write it, and not one that a reward reads."""
    fields = (object_fields(entry) for entry in _entries(value) if isinstance(entry, dict))
    return any(_type_of(entry) in _FILE_KEYS for entry in fields)


def references_from(value: Any, folder: Path, within: Path | None) -> list[RowMedia]:
    """Reads a `references` field as musubi-tuner or DiffSynth writes it, in the order that the DiT sees."""
    return [source for entry in _entries(value) for source in _reference_from(entry, folder, within)]


def open_references(sources: Iterable[RowMedia]) -> list[Media]:
    """Opens the references among a row's files, each video with the sound that the row gives it."""
    references: list[Media] = []
    for kind, path, start in sources:
        if kind == _VIDEO_SOUND:
            video = references.pop()
            if not isinstance(video, Video):
                raise H3Error(f"{video.name} is no video, so {path.name} cannot be its sound. List them apart.")
            references.append(replace(video, track=read_track(path, path.name).trimmed(start)))
        elif kind in REFERENCE_KINDS:
            read = read_track if kind == "audios" else read_media
            media = starting_at(read(path, path.name), start, START_KEY)
            if kind == _MUTED_VIDEO and isinstance(media, Video) and media.track is not None:
                how = f"{media.name}: its sound is left out, as its entry under {REFERENCES_KEY} asks."
                media = replace(media.muted(), notes=(*media.notes, how))
            references.append(media)
    return references


def _entries(value: Any) -> list[Any]:
    if isinstance(value, str):  # a table's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) else [value]


def _type_of(fields: dict[str, Any]) -> str:
    return str(fields.get("type")).strip().lower()


def _reference_from(entry: Any, folder: Path, within: Path | None) -> list[RowMedia]:
    fields = object_fields(entry) if isinstance(entry, dict) else {}
    given = {key: value for key, value in fields.items() if value not in (None, "")}
    shown = f"{REFERENCES_KEY} holds {json.dumps(entry, ensure_ascii=False):.120}"
    type_name = _type_of(given)
    if type_name not in _FILE_KEYS:
        raise H3Error(f"{shown}. Write JSON such as {_EXAMPLE}, with the types {', '.join(_FILE_KEYS)}.")
    file_key = "path" if "path" in given else _FILE_KEYS[type_name]
    if file_key not in given:
        raise H3Error(f'{shown}, which names no file. Put it under "path".')
    sound_key = {"video": "audio_path", "video_audio": "audio"}.get(type_name, "")
    unknown = sorted(given.keys() - {"type", file_key, sound_key, START_KEY})
    if unknown:
        raise H3Error(f'{shown}, but "{unknown[0]}" means nothing for the type {type_name}. Remove it.')

    def source(kind: str, key: str) -> RowMedia:
        return source_from(kind, {"path": given[key], START_KEY: given.get(START_KEY)}, folder, within)

    reference = source(f"{_FILE_KEYS[type_name]}s", file_key)
    if sound_key in given:
        sound = source(_VIDEO_SOUND, sound_key)
        return [reference] if sound.path == reference.path else [reference, sound]
    # DiffSynth's `video` never has sound, and musubi-tuner's has it unless audio_path is null.
    if type_name == "video" and (file_key == "video" or sound_key in fields):
        return [reference._replace(kind=_MUTED_VIDEO)]
    return [reference]
