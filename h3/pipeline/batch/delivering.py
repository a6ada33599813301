"""Runs a batch's last stage, which writes its clips or film, the contact sheets and the table of results."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import groupby
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ...base.identity import digest
from ...base.records import write_table
from ...base.reporting import H3Error, no_notes
from ...base.writing import whole_file
from ...media.files import read_media
from ...media.film import Film, settings_of_clips
from ...media.formats import TIMELINE
from ...media.otio import existing_media, listed_media
from ...media.pictures import Picture
from ...media.video import Video, video_seconds
from ..clip import Clip
from ..placements.new import segment_of
from .items import Batch, Item
from .kept_rows import keep_row

_COLUMNS = "line", "file", "status", "seed", "prompt", "notes"
_STRIP, _STILLS_ACROSS = 5, 4
_LONGEST_SIDE, _LABEL, _GAP = 320, 24, 6  # pixels
_GROUND, _INK = "#181818", "#f0f0f0"


def write_clips(batch: Batch, items: Sequence[Item]) -> None:
    with batch.components.keeping_networks():
        for item, render in batch.prepared(items):
            batch.announce("Decoding", item, items)
            with batch.surviving(item):
                kept = batch.ledger.latents_of(item.latents_key)
                shot = render.shot
                _write(
                    batch,
                    item,
                    Film((segment_of(shot, kept.latents),), shot.soundtrack, kept.settings, late=shot.late),
                )
            if item.status != "made":
                item.status = "rewritten"


def write_film(batch: Batch) -> None:
    segments, records, soundtrack, late = [], [], None, 0.0
    for item, render in batch.prepared(batch.items):
        with batch.surviving(item):
            kept = batch.ledger.latents_of(item.latents_key)
            segments.append(segment_of(render.shot, kept.latents))
            records.append(kept.settings)
            soundtrack, late = render.shot.soundtrack, render.shot.late
    if any(item.error for item in batch.items):
        return
    with batch.surviving(batch.items[-1]):
        _write(batch, batch.items[-1], Film(tuple(segments), soundtrack, settings_of_clips(records), late=late))
    if not any(item.status == "made" for item in batch.items):
        for item in batch.items:
            item.status = "rewritten"


def note_health(batch: Batch) -> None:
    """Adds each file's health warnings to its notes, from the record, so that unchanged files keep theirs."""
    for item in batch.items[-1:] if batch.target.is_film else batch.items:
        for warning in batch.ledger.warnings(item.output, item.key_of(item.output)):
            item.notes.append(f"Warning: {warning}")
            if item.status == "unchanged":  # or writing it has just said so
                batch.reporter_of(item).log(f"{item.output.name}: Warning: {warning}")


def write_overviews(batch: Batch) -> list[Path]:
    """Writes a batch's contact sheets and table of results, and returns their paths.

    No clip depends on them, so a failed write is only a warning.
    """
    paths, writes = [], []
    for sheet, group in groupby(batch.items, lambda item: item.sheet):
        shown = [item for item in group if not item.error and item.format.picture is not None]
        if sheet is not None and shown:
            clips = {item.request.seed: item.output for item in shown}
            writes.append((sheet, [item.file_key for item in shown], partial(write_contact_sheet, clips=clips)))
    rows = [_table_row(item) for item in batch.items]
    table = batch.target.path / f"{batch.target.title}_results.csv"
    for path, content, write in (*writes, (table, rows, partial(write_table, rows=[_COLUMNS, *rows]))):
        paths.append(path)
        try:
            if not batch.ledger.is_current(path, digest(content)):
                batch.ledger.write(path, digest(content), write)
        except H3Error as error:
            batch.reporter.note(f"Warning: {error}")
    return paths


def lacks_shots(batch: Batch) -> bool:
    """Says whether a batch's film is a timeline, and one of its shots or its song is gone or has changed."""
    last = batch.items[-1]
    files = listed_media(last.output) if last.format is TIMELINE else []
    return not all(batch.ledger.is_current(path, last.key_of(path)) for path in files)


def _table_row(item: Item) -> tuple[int, str, str, int, str, str]:
    result = item.result()
    words = result.prompt, result.error or " ".join(result.notes)  # notes quote the prompt and name media
    return (
        result.line,
        result.output.name,
        result.status,
        result.seed,
        *(words if item.delivery.metadata else ("", "")),
    )


def _write(batch: Batch, item: Item, film: Film) -> None:
    clip = Clip(film, batch.components, batch.reporter_of(item))

    def save(draft: Path) -> Sequence[str]:
        health = clip.save(draft, **vars(item.delivery))["health"]
        return health["warnings"] if health else ()

    rows = [
        keep_row(
            each.request, item.delivery, each.prompt, each.shape.canvas, each.latents_key, batch.target.folder
        )
        for each in (batch.items if batch.target.is_film else [item])
    ]
    known = [row for row in rows if row is not None] if all(rows) else []
    ledger, latents, key = batch.ledger, item.latents, item.key_of(item.output)
    if latents is not None and not ledger.is_current(latents, item.key_of(latents)):
        ledger.write(
            latents, item.key_of(latents), partial(clip.save_latents, metadata=item.delivery.metadata), known
        )
    if item.format is not TIMELINE:
        if not ledger.is_current(item.output, key):
            ledger.write(item.output, key, save, known)
    elif not ledger.is_current(item.output, key) or lacks_shots(batch):
        ledger.write(item.output, key, save, known, beside=existing_media)


def write_contact_sheet(path: Path, clips: Mapping[int, Path]) -> None:
    """Writes a PNG contact sheet of `clips`, which are videos or stills of one shape, keyed by seed."""
    strips = {seed: _strip(clip) for seed, clip in clips.items()}
    first = next(iter(strips.values()))
    across = min(_STILLS_ACROSS, len(strips)) if len(first) == 1 else 1
    step, height = first[0].width + _GAP, first[0].height + _LABEL + _GAP
    size = across * len(first) * step + _GAP, -(-len(strips) // across) * height + _GAP
    sheet, font = Image.new("RGB", size, _GROUND), ImageFont.load_default(16)
    for index, (seed, strip) in enumerate(strips.items()):
        left, top = _GAP + index % across * step, _GAP + index // across * height
        ImageDraw.Draw(sheet).text((left, top), f"seed {seed}", _INK, font)
        for place, frame in enumerate(strip):
            sheet.paste(frame, (left + place * step, top + _LABEL))
    with whole_file(path) as file:
        sheet.save(file, "PNG")


def _strip(path: Path) -> list[Image.Image]:
    """Returns thumbnails from a clip's first frame to its last, read from its file to spare the VAE."""
    media = read_media(path, path.name)
    if isinstance(media, Picture):
        return [_scaled(media)]
    assert isinstance(media, Video)
    last = video_seconds(media) - Fraction(1, 2) / media.rate
    moments = [last * index / (_STRIP - 1) for index in range(_STRIP)]
    strip: list[Image.Image] = []
    with closing(media.frames(Fraction(0), no_notes)) as frames:
        for frame in frames:
            strip += [_scaled(frame.load()) for moment in moments[len(strip) :] if moment < frame.end]
    return strip


def _scaled(picture: Picture) -> Image.Image:
    scale = _LONGEST_SIDE / max(picture.image.size)
    return picture.image.resize((round(picture.image.width * scale), round(picture.image.height * scale)))
