"""Reading a dataset of prompts (JSON, a table or lines of text), and telling the user what it holds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...base import records
from ...base.records import read_records, uncommented
from ...base.reporting import H3Error, Note, Progress, no_notes, no_progress
from ...media.pictures import read_picture
from ...request.media import Reference, check_total
from ...request.prompt_structure import review_request
from ...request.prompts import check_prompt, check_whole_prompt
from ...request.shot import Shot, plan_shot
from .row_media import (
    KEYFRAME_KEYS,
    MEDIA_KEYS,
    REFERENCE_KINDS,
    REFERENCES_KEY,
    RowMedia,
    has_typed_references,
    open_references,
    references_from,
    source_from,
)

# What other trainers call the clip or still to learn from. The first that a row has counts.
CLIP_KEYS = ("video", "video_path", "file_name", "file", "path", "media_path", "image_path", "image")

# `plan_shot`'s arguments for the canvas and the length.
Size = dict[str, Any]

TASKS = ("auto", "keyframes", "references")
SUFFIXES = records.SUFFIXES
FINETUNING_ADVICE = "To learn from example clips, use h3 finetune (H3 Fine-tune on the canvas)."
PROMPT_KEYS = ("prompt", "text", "caption")
_MOST_NOTES = 20


@dataclass(frozen=True)
class Row:
    location: str  # its file and line, for messages
    prompt: str
    media: tuple[RowMedia, ...] = ()  # once its task is settled, keyframes are under their own kinds
    fields: dict[str, Any] = field(default_factory=dict)  # the others, which only rewards read
    names_references: bool = False  # so its pictures cannot be keyframes

    @property
    def task(self) -> str:
        if any(source.kind in REFERENCE_KINDS for source in self.media):
            return "references"
        return "keyframes" if self.media else "text"

    def shot(self, size: Size) -> Shot:
        """Opens a dataset row's media, and returns the row as a shot of the given size."""
        keyframes: dict[str, Any] = {
            kind: read_picture(path, path.name) for kind, path, _ in self.media if kind in KEYFRAME_KEYS
        }
        references = map(Reference, open_references(self.media))
        return plan_shot(**size, **keyframes).with_references(*references)


@contextmanager
def blaming(location: str) -> Iterator[None]:
    try:
        yield
    except H3Error as error:
        raise H3Error(f"{location}: {error}") from None


def read_dataset(
    path: Path, task: str = "auto", within: Path | None = None, note: Note = no_notes
) -> list[Row]:
    """Reads and checks a dataset of prompts, but opens no media. Refuses media outside `within`, if given."""
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        advice = f" {FINETUNING_ADVICE}" if path.is_dir() else ""
        raise H3Error(
            f"The dataset {path} must be a .jsonl, a .csv, or a .txt with a prompt on each line.{advice}"
        )
    rows: list[Row] = []
    known = PROMPT_KEYS + KEYFRAME_KEYS + MEDIA_KEYS + CLIP_KEYS
    for record in uncommented(read_records(path, "dataset", known, note=note), note):
        with blaming(record.location):
            if isinstance(record.content, str):
                check_whole_prompt(record.content, rows[-1].prompt if rows else None)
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
    if not has_typed_references(values.get(REFERENCES_KEY)):
        return Row(location, prompt.strip(), tuple(media), values)
    others = [source.path.name for source in media if source.kind in MEDIA_KEYS]
    if others:
        raise H3Error(
            f"it has {REFERENCES_KEY}, and {others[0]} as another, so their order is unknown. List them all "
            f"under {REFERENCES_KEY}."
        )
    media += references_from(values.pop(REFERENCES_KEY), folder, within)
    return Row(location, prompt.strip(), tuple(media), values, names_references=True)


def _needs_references(row: Row) -> bool:
    kinds = [source.kind for source in row.media]
    has_others = "videos" in kinds or "audios" in kinds
    return row.names_references or has_others or kinds.count("images") > len(KEYFRAME_KEYS)


def _settled(row: Row, task: str) -> Row:
    """Fits a dataset row to the run's task, or refuses it.

    One run trains one DiT: Ref2VA on references, or FL2VA on text and keyframes.
    """
    images = [source for source in row.media if source.kind == "images"]
    with blaming(row.location):
        if task == "references":
            if row.task != task:
                raise H3Error("it has no references, in a dataset of references. Add one, or train it apart.")
            check_total(sum(source.kind in REFERENCE_KINDS for source in row.media))
        elif row.names_references:
            raise H3Error(
                f"it has {REFERENCES_KEY}, which are no keyframes. Remove them, or set the task to auto."
            )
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
        note(f"These fields reach only the rewards, not the model: {some_of(others)}.")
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


def some_of(names: Sequence[str], most: int = _MOST_NOTES) -> str:
    """Joins names for a note, and counts those past the first few."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _looks_like_an_example(row: Row) -> bool:
    """Says whether a row of a reward dataset looks as if it was meant for fine-tuning.

    Such a row has another trainer's field for the clip, or one video that its prompt does not name.
    """
    is_unnamed = [source.kind for source in row.media].count("videos") == 1 and "<Video 1>" not in row.prompt
    return is_unnamed or any(key in row.fields for key in CLIP_KEYS)
