"""Runs a batch's last stage, which writes its clips or film, the contact sheets and the table of results."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from ...base.errors import H3Error
from ...base.identity import digest
from ...base.tables import write_table
from ..clip import Clip
from .contact_sheet import write_contact_sheet
from .items import Item
from .sampling import from_take
from .session import Session

_COLUMNS = "line", "file", "status", "seed", "prompt", "notes"


def write_clips(session: Session, items: Sequence[Item]) -> None:
    with session.components.keeping_networks():
        for done, item in enumerate(items, start=1):
            session.log(f"Decoding clip {done} of {len(items)} ({item.row.location}).")
            with session.surviving(item):
                _write(session, item, session.call(item, partial(from_take, session, item)))
            if item.status != "made":
                item.status = "rewritten"


def write_film(session: Session, items: Sequence[Item]) -> None:
    film = session.walk(items, lambda item, film: session.call(item, partial(from_take, session, item), film))
    if film is not None and not any(item.error for item in items):
        with session.surviving(items[-1]):
            _write(session, items[-1], film)
        for item in () if any(item.status == "made" for item in items) else items:
            item.status = "rewritten"


def note_health(session: Session, items: Sequence[Item]) -> None:
    """Adds each file's health warnings to its notes, from the record, so that unchanged files keep theirs."""
    for item in items[-1:] if session.target.is_film else items:
        for warning in session.ledger.warnings(item.output, item.key_of(item.output)):
            item.notes.append(line := f"Warning: {warning}")
            if item.status == "unchanged":  # or writing it has just said so
                session.log(f"{item.output.name}: {line}")


def write_overviews(session: Session, items: Sequence[Item]) -> list[Path]:
    """Writes a batch's contact sheets and table of results, and returns their paths.

    No clip depends on them, so a failed write is only a warning.
    """
    paths, writes = [], []
    for sheet, group in groupby(items, lambda item: item.sheet):
        shown = [item for item in group if item.has_picture and not item.error]
        if sheet is not None and shown:
            clips = {item.keywords["seed"]: item.output for item in shown}
            writes.append((sheet, [item.file_key for item in shown], partial(write_contact_sheet, clips=clips)))
    results = (item.result() for item in items)
    rows = [(r.line, r.output.name, r.status, r.seed, r.prompt, r.error or " ".join(r.notes)) for r in results]
    table = session.target.path / f"{session.target.title}_results.csv"
    for path, content, write in (*writes, (table, rows, partial(write_table, rows=[_COLUMNS, *rows]))):
        paths.append(path)
        try:
            if not session.ledger.is_current(path, key := digest(content)):
                session.ledger.write(path, key, write)
        except H3Error as error:
            session.reporter.note(f"Warning: {error}")
    return paths


def _write(session: Session, item: Item, clip: Clip) -> None:
    def save(draft: Path) -> Sequence[str]:
        health = clip.save(draft, **item.delivery)["health"]
        return health["warnings"] if health else ()

    for path, write in (item.latents, clip.save_latents), (item.output, save):
        if path is not None and not session.ledger.is_current(path, item.key_of(path)):
            session.components.stop_if_cancelled()
            session.ledger.write(path, item.key_of(path), write)
