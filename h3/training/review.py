"""Checking every dataset row's media before any weights load, and telling the user what was found."""

from collections import Counter
from collections.abc import Sequence

from ..base.progress import Note, Progress, no_progress
from ..request.prompt_structure import review_request
from .dataset import FINETUNING_ADVICE
from .rows import CLIP_KEYS, Row, Size, blaming

_MOST_NOTES = 20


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
