"""Reads a file's settings back into the passes that made it, in the order in which they ran."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import CANVAS_STEP, MAX_FRAMES, grid_ceil
from ...media import film as stored
from ...media.film import Segment, history
from ...weights.tensor_files import is_tensor_file
from ..deliver.health.video_file import stored_settings
from ..deliver.latent_file import load_film
from .record import BRIDGE, EDIT, EXTEND, GENERATE, NEXT, REDO, REFINE, SOURCE, TASK, Entry, redo_turn

_RESHAPING = {"size", "fps", "trim_to"}  # after which a file no longer shows its clip's own shape


@dataclass(frozen=True)
class Pass:
    """One call that sampled. It works on the film that the passes before it made, or on a video."""

    kind: str
    records: list[Entry]  # its settings, which for a refinement are those of each clip
    clip: int = 0  # the number of the clip that a redo replaces
    second: tuple["Pass", ...] = ()  # the passes of the film that a bridge leads into

    @property
    def settings(self) -> Entry:
        return self.records[0]

    @property
    def task(self) -> Entry:
        return self.settings[TASK]


def read_passes(path: Path, note: Note) -> tuple[Entry, list[Pass]]:
    """Returns the settings in a delivered file or a latents file, and the passes that they tell of."""
    if is_tensor_file(path):
        film = load_film(path)
        settings, shapes = film.settings, [_task_of(segment) for segment in film.segments]
    else:
        (settings, header), shapes = stored_settings(path, note), []
        has_own_shape = not settings.keys() & {*_RESHAPING, "earlier", stored.EDIT}
        if has_own_shape and header.width and not (header.width % CANVAS_STEP or header.height % CANVAS_STEP):
            frames = min(grid_ceil(header.frames), MAX_FRAMES) if header.frames else None
            shapes = [{"kind": GENERATE, "width": header.width, "height": header.height, "num_frames": frames}]
    if "prompt" not in settings:
        raise H3Error(
            f"{path.name} holds no settings of H3 Pack's. They are left out without metadata, and most editors "
            "and sites remove them. Use the file as it was first saved."
        )
    records = stored.of_each_clip(settings)
    if any(record and TASK not in record for record in records):
        records = _completed(records, shapes, path.name, note)
    return settings, _passes(records, path.name, note)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Refuses settings of the wrong form, since a file's may hold anything."""
    try:
        yield
    except H3Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        raise H3Error(f"The settings in {path.name} are damaged, so it cannot be made again.") from None


def each_pass(passes: list[Pass] | tuple[Pass, ...]) -> Iterator[Pass]:
    """Yields these passes, and those of the films that their bridges lead into."""
    for each in passes:
        yield from each_pass(each.second)
        yield each


def has_role(settings: Entry, role: str) -> bool:
    return any(entry["role"] == role for entry in settings.get(stored.MEDIA, ()))


def _passes(records: list[Entry], name: str, note: Note) -> list[Pass]:
    """Undoes a film's passes one at a time, from the last, until one needs no film before it."""
    passes: list[Pass] = []
    while records:
        last, records = _undo(records, name, note)
        if not passes or not _is_discarded(last, passes[-1]):
            passes.append(last)
    return passes[::-1]


def _is_discarded(earlier: Pass, later: Pass) -> bool:
    """Says whether a redo left nothing behind, because the next made the same clip anew."""
    if not earlier.kind == later.kind == REDO:
        return False
    return earlier.clip == later.clip and earlier.task["keeps_length"] and later.settings["denoise"] == 1


def _undo(records: list[Entry], name: str, note: Note) -> tuple[Pass, list[Entry]]:
    """Returns a film's latest pass, and the settings of each clip as they were before it."""
    if any(stored.SPLICED in record for record in records):
        raise _not_described(name)
    last = records[-1]
    edits = [record.get(stored.EDITS) or [None] for record in records]
    if edits[-1][-1] is not None and all(each[-1] == edits[-1][-1] for each in edits):
        before = [record | {stored.EDITS: record[stored.EDITS][:-1]} for record in records]
        return Pass(EDIT, [edits[-1][-1]]), before

    tasks = [record.get(TASK, {}) for record in records]
    redone = [i for i, task in enumerate(tasks) if task.get("kind") == REDO and task["clips"] == len(tasks)]
    if redone:
        index = max(redone, key=lambda each: redo_turn(records[each]))
        varied = records[index].get(stored.REDO, {}).get(stored.SOURCE, {})
        old = _earlier(records[index].get(stored.REPLACED, varied), _shape_of(tasks[index]), name, note)
        return Pass(REDO, [records[index]], index + 1), [*records[:index], old, *records[index + 1 :]]

    for index, task in enumerate(tasks):
        around = index, len(tasks) - index - 1  # the end of a video before it is a clip too
        if task.get("kind") == BRIDGE and (max(task["clips"][0], 1), task["clips"][1]) == around:
            own = records[index]
            second = () if has_role(own, NEXT) else tuple(_passes(records[index + 1 :], name, note))
            return Pass(BRIDGE, [own], second=second), [] if has_role(own, SOURCE) else records[:index]

    kind = tasks[-1].get("kind")
    if kind in (EXTEND, EDIT, REFINE) and has_role(last, SOURCE):
        return Pass(kind, [last]), []
    if all(task.get("kind") == REFINE for task in tasks):
        drafts = []
        for record, task in zip(records, tasks, strict=True):
            shape = _shape_of(task) | dict(zip(("width", "height"), task["draft"], strict=True))
            drafts.append(_earlier(record.get(stored.REFINE, {}).get(stored.SOURCE, {}), shape, name, note))
        return Pass(REFINE, records), drafts
    if kind == EDIT and len(records) == 1 and stored.SOURCE in last[stored.EDIT]:
        return Pass(EDIT, [last]), [_earlier(last[stored.EDIT][stored.SOURCE], _shape_of(tasks[0]), name, note)]
    if kind in (GENERATE, EXTEND) and last.get("denoise", 1) == 1:
        if len(records) > 1:
            return Pass(EXTEND, [last]), records[:-1]
        if "overlap" not in tasks[0]:
            return Pass(GENERATE, [last]), []
    raise _not_described(name)


def _not_described(name: str) -> H3Error:
    return H3Error(
        f"{name} cannot be made again from its settings. A part of it rests on a clip that they do not "
        "describe: one that was left out, saved without metadata, or made or changed by another pack."
    )


def _task_of(segment: Segment) -> Entry:
    """Tells a clip's task from its place in a latents file, for a release that recorded none."""
    shape = segment.latents.clip_shape()
    task = {"width": shape.canvas.width, "height": shape.canvas.height, "num_frames": shape.frames}
    if segment.continues:
        return task | {"kind": EXTEND, "overlap": grid_ceil(segment.overlap)}
    return task | {"kind": GENERATE}


def _shape_of(task: Entry) -> Entry:
    return {"kind": GENERATE} | {name: task[name] for name in ("width", "height", "num_frames")}


def _earlier(settings: Entry, shape: Entry, name: str, note: Note) -> Entry:
    """Returns the settings of a clip that a later pass worked on, with a task if its release recorded none."""
    return settings if not settings or TASK in settings else _completed([settings], [shape], name, note)[0]


def _completed(records: list[Entry], shapes: list[Entry], name: str, note: Note) -> list[Entry]:
    """Adds a task to each of an earlier release's clips, as far as the file tells. Notes say the rest."""
    note(
        f"{name} is from an earlier release, which recorded no media and no digests. Give any keyframes, "
        "guides or soundtrack again."
    )
    if len(shapes) != len(records):
        if len(records) > 1:
            note(f"Warning: {name} does not tell how its clips were joined, so only the last is made.")
        note(f"Warning: {name} does not tell its clip's size and length, so they are the usual unless given.")
        records, shapes = records[-1:], [{"kind": GENERATE}]
    if "overlap" in shapes[0]:  # as a loop has
        shapes[0] = _shape_of(shapes[0])
    completed = []
    for record, shape in zip(records, shapes, strict=True):
        if TASK not in record and "prompt" in record:
            first = [each for each in history(record) if "prompt" in each][-1]
            if first is not record or stored.EDITS in record or stored.EDIT in record:
                note(f"Warning: {name} was edited or refined, and only its first pass is made again.")
            unworked = {key: value for key, value in first.items() if key not in (stored.EDIT, stored.EDITS)}
            record = unworked | {TASK: shape | {"allow_untrained_length": True}, "denoise": 1.0}
        completed.append(record)
    return completed


def base_name(name: Any) -> str:
    """Returns the last part of a recorded file name, which may come from anywhere and must lead nowhere."""
    return re.split(r"[/\\:]", str(name))[-1].replace("\0", "")
