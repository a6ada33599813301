"""Finds every fault in a batch's list of shots before any weights load, and works out each clip's digests."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ...base.identity import digest
from ...base.reporting import Event, H3Error, Reporter
from ...base.writing import OWN_STATE, check_writable
from ...media.formats import TIMELINE, check_picture_format
from ...media.otio import existing_media
from ...request.request import NewRequest, given_media, paths_in
from ...request.shot_list import ListedShot, by_text, check_clip_count, refuse
from ..deliver.playback import frames_kept
from ..placements.seams import Seams
from ..render import Render, prepare
from .identities import Keys, model_identity
from .items import Batch, Item, items_of


def check_list(batch: Batch, rows: Sequence[ListedShot], shared: Mapping[str, Any]) -> None:
    """Checks every row of a batch and gives the batch its clips, or else raises all the faults at once."""
    check_clip_count(rows, shared)
    items: list[Item] = []
    faults = [(row, fault) for row in rows for fault in row.faults]
    for number, row in enumerate(rows, start=1):
        try:
            if not row.faults:
                items += items_of(row, number, shared, batch.target)
        except H3Error as error:
            faults.append((row, str(error)))
    batch.items = items
    _shape_for_sizes(batch)
    keys: dict[Item, Keys] = {}
    first_keys: dict[Item, Keys] = {}
    for item, render in batch.prepared(items, is_quiet=True):
        batch.tell(Event("progress", "Checking the list", len(keys) + 1, len(items)))
        is_whole = item is items[-1] and not faults and not any(other.error for other in items)
        with batch.working_on(item, is_quiet=True):
            _describe(batch, item, render, ends_file=is_whole or not batch.target.is_film)
            first_keys[item] = batch.identities.first_keys(render, item.delivery, item.format.name)
            keys[item] = item.checked_as = batch.keys(item, render)
    _choose_keys(batch, keys, first_keys)
    faults += [(item.row, item.error) for item in items if item.error]
    refuse([*faults, *_output_faults(batch, items)])
    for line in by_text((item.row, note) for item in items for note in item.notes):
        batch.reporter.note(line)


def _shape_for_sizes(batch: Batch) -> None:
    """Gives each batch clip with no size of its own the aspect ratio of its export.

    A clip that an earlier run has sampled in another shape keeps that shape.
    """
    kept = cache(batch.ledger.canvases)
    for item in batch.items[:1] if batch.target.is_film else batch.items:
        usual, shaped = item.request, item.delivery.shaping(item.request)
        item.request = shaped
        if shaped is not usual and kept():
            others = [replace(usual, aspect_ratio=f"{canvas.width}:{canvas.height}") for canvas in kept()]
            item.request = next(
                (each for each in (shaped, usual, *others) if _is_kept(batch, item, each)), shaped
            )


def _is_kept(batch: Batch, item: Item, request: NewRequest) -> bool:
    """Says whether an earlier run of a batch has already sampled this clip, so that it can be skipped.

    This holds only for a clip that continues no other.
    """
    try:
        with batch.components.working(Reporter(cancel=batch.reporter.cancel)) as context:
            render = prepare(batch.components, context, request)
        keys = batch.keys(item, render), batch.identities.first_keys(render, item.delivery, item.format.name)
    except H3Error:  # which the check of the row reports
        return False
    return any(batch.ledger.kept(_as_recorded({item: each}, False)[item].latents) for each in keys)


def _describe(batch: Batch, item: Item, render: Render, ends_file: bool) -> None:
    """Records on a batch's clip what the later stages need to know of its checked request."""
    shot = render.shot
    if shot.shape.is_picture:
        check_picture_format(item.format)
    if ends_file:
        if item.delivery.trim_to is not None:
            frames_kept(item.delivery.trim_to, *shot.placement.result_length(shot))
    elif shot.soundtrack and shot.soundtrack.frames_left(shot.film_frames):  # the next clip goes on with it
        left = shot.soundtrack.notes(shot.placement.start, shot.new_frames)
        item.notes[:] = [note for note in item.notes if note not in left]
    item.prompt, item.sampler = render.prompt, render.sampler
    item.shape, item.seams = shot.shape, Seams.of(shot)
    item.record = render.record(shot)
    item.has_media = bool(shot.media or shot.soundtrack)
    item.text_key = batch.identities.text(render)
    item.model_key = model_identity(render.dit, render.loras)
    merges = render.sampler.wants_merging and bool(render.loras.loras)
    item.order = (
        shot.shape.is_picture,
        bool(shot.references),
        merges,
        render.sampler.low_memory,
        -shot.shape.rows,
    )


def _choose_keys(batch: Batch, keys: dict[Item, Keys], first_keys: dict[Item, Keys]) -> None:
    """Gives each batch clip the hashes by which its earlier results are found, so that they are reused.

    What is on record under the first release's hashes stays under those.
    """
    ours, theirs = (_as_recorded(each, batch.target.is_film) for each in (keys, first_keys))
    clips, files = batch.ledger.keys()
    for item, own in ours.items():
        first = theirs[item]
        item.latents_key = first.latents if first.latents in clips else own.latents
        item.file_key = first.file
        if not any(item.key_of(path) in files for path in item.files):
            item.file_key = own.file


def _as_recorded(keys: dict[Item, Keys], is_film: bool) -> dict[Item, Keys]:
    """Adapts clips' cache keys for a batch that makes one film: they share a file, and repeats differ.

    Each repeated row is then sampled.
    """
    film, repeats, recorded = digest([each.file for each in keys.values()]), Counter[str](), {}
    for item, (latents, file) in keys.items():
        recorded[item] = Keys(digest(latents, repeats[latents])[:32], film if is_film else file)
        repeats[latents] += is_film
    return recorded


def inputs_of(items: Sequence[Item]) -> set[Path]:
    """Returns the files that a batch's checked clips read, with links resolved."""
    checked = [item for item in items if item.checked_as is not None]
    return {path.resolve() for item in checked for path in paths_in(given_media(item.request))}


def _output_faults(batch: Batch, items: Sequence[Item]) -> Iterator[tuple[ListedShot, str]]:
    inputs = inputs_of(items)
    taken: dict[str, Item] = {}
    for item in items[-1:] if batch.target.is_film else items:
        shots = existing_media(item.output) if item.output.suffix.lower() == TIMELINE.suffix else []
        for path in filter(None, (*item.files, *shots, item.sheet)):
            other = taken.setdefault(str(path).casefold(), item)  # as Windows and macOS compare names
            try:
                if other is not item and (other.row is not item.row or path != item.sheet):
                    raise H3Error(
                        f"{path.name} is also the output of line {other.row.line}. Name each its own."
                    )
                if path != item.sheet:
                    _check_output(batch, item, path, inputs)
            except H3Error as error:
                yield item.row, str(error)


def _check_output(batch: Batch, item: Item, path: Path, inputs: set[Path]) -> None:
    if batch.target.is_film:
        check_writable(path, OWN_STATE)  # the ledger knows whose file is there
    batch.ledger.check_is_free(path)
    if item.file_key and path.resolve() in inputs and not batch.ledger.is_current(path, item.key_of(path)):
        raise H3Error(f"{path} would be replaced, and a row reads it. Copy it elsewhere for that row.")
