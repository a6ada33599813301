"""Reading a dataset of prompts (JSON, a table or lines of text), and telling the user what it holds."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ...base import records
from ...base.records import object_fields, read_records
from ...base.reporting import H3Error, Note, Progress, no_progress
from ...media.files import Media, read_media, read_track, starting_at
from ...media.pictures import read_picture
from ...request.media import Reference, check_total
from ...request.prompt_structure import review_request
from ...request.prompts import check_prompt, check_whole_prompt
from ...request.shot import Shot, plan_shot

KEYFRAME_KEYS = ("first_frame", "last_frame")
MEDIA_KEYS = ("images", "videos", "audios")
# What other trainers call the clip or still to learn from. The first that a row has counts.
CLIP_KEYS = ("video", "video_path", "file_name", "file", "path", "media_path", "image_path", "image")
START_KEY = "start_time_seconds"

# `plan_shot`'s arguments for the canvas and the length.
Size = dict[str, Any]

TASKS = ("auto", "keyframes", "references")
SUFFIXES = records.SUFFIXES
FINETUNING_ADVICE = "To learn from example clips, use h3 finetune (H3 Fine-tune on the canvas)."
PROMPT_KEYS = ("prompt", "text", "caption")
_MOST_NOTES = 20


class RowMedia(NamedTuple):
    kind: str  # the field that named it
    path: Path
    start: float = 0.0


@dataclass(frozen=True)
class Row:
    location: str  # its file and line, for messages
    prompt: str
    media: tuple[RowMedia, ...] = ()  # once its task is settled, keyframes are under their own kinds
    fields: dict[str, Any] = field(default_factory=dict)  # the others, which only rewards read

    @property
    def task(self) -> str:
        if any(source.kind in MEDIA_KEYS for source in self.media):
            return "references"
        return "keyframes" if self.media else "text"

    def shot(self, size: Size) -> Shot:
        """Opens a dataset row's media, and returns the row as a shot of the given size."""
        keyframes: dict[str, Any] = {
            kind: read_picture(path, path.name) for kind, path, _ in self.media if kind in KEYFRAME_KEYS
        }
        references = (Reference(_read(source)) for source in self.media if source.kind in MEDIA_KEYS)
        return plan_shot(**size, **keyframes).with_references(*references)


@contextmanager
def blaming(location: str) -> Iterator[None]:
    try:
        yield
    except H3Error as error:
        raise H3Error(f"{location}: {error}") from None


def _read(source: RowMedia) -> Media:
    media = (read_track if source.kind == "audios" else read_media)(source.path, source.path.name)
    return starting_at(media, source.start, START_KEY)


def read_dataset(path: Path, task: str = "auto", within: Path | None = None) -> list[Row]:
    """Reads and checks a dataset of prompts, but opens no media. Refuses media outside `within`, if given."""
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        advice = f" {FINETUNING_ADVICE}" if path.is_dir() else ""
        raise H3Error(
            f"The dataset {path} must be a .jsonl, a .csv, or a .txt with a prompt on each line.{advice}"
        )
    rows = []
    for record in read_records(path, "dataset", PROMPT_KEYS + KEYFRAME_KEYS + MEDIA_KEYS + CLIP_KEYS):
        with blaming(record.location):
            if isinstance(record.content, str):
                check_whole_prompt(record.content)
            rows.append(row_from(record.location, record.fields(), path.parent, within))
            check_prompt(rows[-1].prompt)
    if not rows:
        raise H3Error(f"The dataset {path} is empty. Write a prompt on each line.")
    return settle_task(rows, task)


def settle_task(rows: Sequence[Row], task: str) -> list[Row]:
    """Decides whether a dataset's images are keyframes or references, and returns its rows marked so."""
    if task == "auto":
        task = "references" if any(map(_needs_references, rows)) else "keyframes"
    return [_settled(row, task) for row in rows]


def row_from(location: str, values: dict[str, Any], folder: Path, within: Path | None) -> Row:
    """Builds a dataset row from a record's fields, and removes the prompt and the media from `values`."""
    found = ", ".join(values) or "no fields"
    prompt = values.pop(next((key for key in PROMPT_KEYS if key in values), "prompt"), None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise H3Error(f'its prompt is missing, empty or no text; the row has {found}. Write it under "prompt".')
    media = []
    for kind in *KEYFRAME_KEYS, *MEDIA_KEYS:
        entries = []
        for key in kind, kind.removesuffix("s"):
            if value := values.pop(key, None):
                entries += value if type(value) is list else [value]
        if kind in KEYFRAME_KEYS and len(entries) > 1:
            raise H3Error(f"{kind} has {len(entries)} pictures. Give one.")
        media += [source_from(kind, entry, folder, within) for entry in entries]
    return Row(location, prompt.strip(), tuple(media), values)


def source_from(kind: str, entry: Any, folder: Path, within: Path | None) -> RowMedia:
    entry = object_fields(entry) if entry and isinstance(entry, dict) else {"path": entry}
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
    return RowMedia(kind, path, float(start))


def _needs_references(row: Row) -> bool:
    kinds = [source.kind for source in row.media]
    return "videos" in kinds or "audios" in kinds or kinds.count("images") > len(KEYFRAME_KEYS)


def _settled(row: Row, task: str) -> Row:
    """Fits a dataset row to the run's task, or refuses it.

    One run trains one DiT: Ref2VA on references, or FL2VA on text and keyframes.
    """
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
            keyframes = (RowMedia(kind, image.path) for kind, image in zip(KEYFRAME_KEYS, images, strict=False))
            return replace(row, media=tuple(keyframes))
    return row


def review_dataset(rows: Sequence[Row], size: Size, note: Note, progress: Progress = no_progress) -> None:
    notes = []
    for done, row in enumerate(rows, start=1):
        with blaming(row.location):
            shot = row.shot(size)
            notes += [f"{row.location}: {line}" for line in (*review_request(row.prompt, shot), *shot.notes)]
        progress(done, len(rows))
    tasks = Counter(row.task for row in rows)
    note(f"Rows in the dataset: {', '.join(f'{count} of {task}' for task, count in tasks.items())}.")
    if tasks["keyframes"]:
        note("Its pictures are first and last frames. If they are references, set the task to references.")
    if others := sorted({name for row in rows for name in row.fields}):
        note(f"These fields reach only the rewards, not the model: {', '.join(others[:_MOST_NOTES])}.")
    if example := next(filter(_looks_like_an_example, rows), None):
        note(
            f"Warning: {example.location} looks like a clip with its caption, but reward training learns only "
            f"from its reward, and never copies a row's media. {FINETUNING_ADVICE}"
        )
    tell_some(notes, note)


def tell_some(notes: Sequence[str], note: Note) -> None:
    for line in notes[:_MOST_NOTES]:
        note(line)
    if len(notes) > _MOST_NOTES:
        note(f"There are {len(notes) - _MOST_NOTES} more such notes, on later rows.")


def _looks_like_an_example(row: Row) -> bool:
    """Says whether a row of a reward dataset looks as if it was meant for fine-tuning.

    Such a row has another trainer's field for the clip, or one video that its prompt does not name.
    """
    is_unnamed = [source.kind for source in row.media].count("videos") == 1 and "<Video 1>" not in row.prompt
    return is_unnamed or any(key in row.fields for key in CLIP_KEYS)
