"""Finds every fault in a batch's list of shots before any weights load."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ...base.errors import H3Error
from ...base.files import check_writable
from ...base.identity import digest
from ...base.progress import Event
from ...media.film import Film
from ...request.shot_list import FILE_COLUMNS, ListedShot, by_text, refuse
from ..clip import Clip
from ..context import Context
from ..deliver.outputs import Delivery
from ..deliver.playback import Playback
from ..deliver.protected import input_files
from ..render import Render
from .identities import decoding_identity
from .items import Item, items_of
from .session import Session, stand_in


def check_list(session: Session, rows: Sequence[ListedShot], shared: Mapping[str, Any]) -> list[Item]:
    """Checks every row of a batch, and returns its clips with their digests, or raises all faults at once."""
    items: list[Item] = []
    faults = [(row, fault) for row in rows for fault in row.faults]
    for number, row in enumerate(rows, start=1):
        try:
            if not row.faults:
                items += items_of(row, number, shared, session.target)
        except H3Error as error:
            faults.append((row, str(error)))
    done = count(1)

    def check(item: Item, previous: Clip | None) -> Clip:
        session.tell(Event("progress", "Checking the list", next(done), len(items)))
        is_last = item is items[-1] and not faults and not any(other.error for other in items)
        make = partial(_identify, session, item, is_last or not session.target.is_film)
        return session.call(item, make, previous, is_quiet=True)

    session.walk(items, check)
    if session.target.is_film:
        _identify_film(items)
    refuse(
        [*faults, *((item.row, item.error) for item in items if item.error), *_output_faults(session, items)]
    )
    for line in by_text((item.row, note) for item in items for note in item.notes):
        session.reporter.note(line)
    return items


def _identify(session: Session, item: Item, is_last: bool, context: Context, render: Render) -> Film:
    shot, film, delivery = render.shot, stand_in(context, render), Delivery(**item.delivery)
    format = delivery.format_of(item.output)
    if is_last:
        Playback(film, delivery.trim_to)
    elif shot.soundtrack and shot.soundtrack.frames_left(shot.film_frames):  # the next clip goes on with it
        left = shot.soundtrack.notes(shot.first_new_frame, shot.shape.frames - shot.overlap)
        item.notes[:] = [note for note in item.notes if note not in left]
    item.prompt, item.frames, item.overlap = render.prompt, shot.shape.frames, shot.overlap
    media = [item.keywords.get(name) for name in (*FILE_COLUMNS, "references", "guides")]
    item.inputs = list(input_files(film, media))
    item.has_media, item.has_picture = bool(shot.media or shot.soundtrack), format.picture is not None
    merges = render.speed.wants_merging and bool(render.loras.loras)
    item.order = bool(shot.references), merges, bool(item.keywords.get("low_memory")), -shot.shape.rows
    item.key = session.identities.latents(context, render, item.keywords)
    item.file_key = digest(item.key, decoding_identity(render, (format.name, vars(delivery))))
    return film


def _identify_film(items: Sequence[Item]) -> None:
    """Gives all of a film's clips one file key, and numbers repeated rows so that each is a clip of its own."""
    film_key, seen = digest([item.file_key for item in items]), Counter[str]()
    for item in items:
        item.file_key, item.repeat = film_key, seen[item.key]
        seen[item.key] += 1


def _output_faults(session: Session, items: Sequence[Item]) -> Iterator[tuple[ListedShot, str]]:
    inputs = {path.resolve() for item in items for path in item.inputs}
    taken: dict[str, Item] = {}
    for item in items[-1:] if session.target.is_film else items:
        for path in filter(None, (item.output, item.latents, item.sheet)):
            # As Windows and macOS compare names.
            other = taken.setdefault(str(path).casefold(), item)
            try:
                if other is not item and (other.row is not item.row or path != item.sheet):
                    raise H3Error(
                        f"{path.name} is also the output of line {other.row.line}. Name each its own."
                    )
                if path != item.sheet:
                    _check_output(session, item, path, inputs)
            except H3Error as error:
                yield item.row, str(error)


def _check_output(session: Session, item: Item, path: Path, inputs: set[Path]) -> None:
    if session.target.is_film:
        check_writable(path)
    session.ledger.check_is_free(path)
    if item.key and path.resolve() in inputs and not session.ledger.is_current(path, item.key_of(path)):
        raise H3Error(f"{path} would be replaced, and a row reads it. Copy it elsewhere for that row.")
