"""Runs a batch from top to bottom: it checks the rows, then encodes, samples and decodes them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...base.files import user_path
from ...base.reporting import H3Error
from ...diffusion.geometry import PICTURE_FRAMES
from ...request.cells import to_seeds
from ...request.request import BatchRequest
from ...request.shot_list import read_shot_list, title_of
from ..components import Components
from ..forecast.estimate import Forecast
from .checking import check_list, inputs_of
from .delivering import lacks_shots, note_health, write_clips, write_film, write_overviews
from .dry_run import dry_run_items
from .encoding import Encodings
from .identities import Identities
from .items import Batch, BatchClip, Target
from .ledger import FOLDER, Ledger
from .sampling import Sampling

_MOST_NAMES = 10
_NOT_FOR_ROWS = "shots", "output", "format", "save_latents"


def run_batch(components: Components, request: BatchRequest) -> list[BatchClip]:
    """Makes a list of shots into a folder of clips or a film, and returns what became of each."""
    batch, shared = _open(components, request), _shared(request)
    reporter, target, ledger = batch.reporter, batch.target, batch.ledger
    with components.working(reporter):  # other threads wait for all of it
        # 1. Check every row. Nothing is written before all have passed.
        check_list(batch, read_shot_list(request.shots, reporter.note), shared)
        with ledger.writing(None if target.is_film else target.latents):
            # 2. Leave the files that are right already, under their new names if their rows have moved.
            wanted = {path: item.key_of(path) for item in batch.items for path in item.files}
            if not target.is_film:
                ledger.rename(wanted, inputs_of(batch.items))
            stale = {path for path, key in wanted.items() if not ledger.is_current(path, key)}
            if lacks_shots(batch):
                stale.add(target.path)
            missing = [item for item in batch.items if stale.intersection(item.files)]
            # 3. Encode, then sample, those whose latents are not kept.
            encodings = Encodings(batch)
            sampling = Sampling(batch, missing, encodings)
            if sampling.new:
                encodings.read_prompts(list(sampling.new))
                encodings.encode_media(list(sampling.new))
                sampling.run(request.previews)
            # 4. Decode. A film needs all its clips.
            intact = [item for item in missing if not item.error]
            if not target.is_film:
                write_clips(batch, intact)
            elif missing and intact == missing:
                write_film(batch)
            note_health(batch)
            if not target.is_film:
                _note_others(batch, ledger.others([*wanted, *write_overviews(batch)]))
            if not any(item.error for item in batch.items):
                ledger.keep_only({item.latents_key for item in batch.items})
    _sum_up(batch)
    if not request.metadata:
        reporter.log(
            f"The hidden folder {target.folder / FOLDER} still holds the prompts. Do not hand it over."
        )
    return [item.result() for item in batch.items]


def dry_run_batch(components: Components, request: BatchRequest) -> Forecast:
    """Checks a list of shots as `run_batch` does, and returns the forecast of what is still to be made."""
    batch, shared = _open(components, request), _shared(request)
    with components.working(batch.reporter) as context:
        check_list(batch, read_shot_list(request.shots, batch.reporter.note), shared)
        present = batch.ledger.present_keys()  # a file whose row has moved is only renamed
        missing = [item for item in batch.items if not present.issuperset(map(item.key_of, item.files))]
        return dry_run_items(batch, context, list(batch.items) if lacks_shots(batch) else missing)


def _open(components: Components, request: BatchRequest) -> Batch:
    latents = None if request.save_latents is None else user_path(request.save_latents)
    has_pictures = request.num_frames == PICTURE_FRAMES or components.has_only_h3_image
    target = Target.of(
        user_path(request.output), title_of(request.shots), request.format, latents, has_pictures
    )
    ledger = Ledger(target.folder, target.path.name if target.is_film else target.title)
    return Batch(components, request.reporter(), target, ledger, Identities(components.context.dtype))


def _shared(request: BatchRequest) -> dict[str, Any]:
    """Returns the options that the caller gave for all the rows of a batch."""
    if request.previous is not None or request.new_part_only:
        raise H3Error("A batch extends no earlier film. Make its film, and then join the two.")
    shared = {name: value for name, value in request.changed().items() if name not in _NOT_FOR_ROWS}
    if request.has_aspect_ratio:
        shared["aspect_ratio"] = request.aspect_ratio
    if "seeds" in shared:
        if "seed" in shared:
            raise H3Error("seed and seeds both choose the seed. Give one.")
        shared["seeds"] = to_seeds("seeds", shared["seeds"])
    return shared


def _note_others(batch: Batch, names: Sequence[str]) -> None:
    if names:
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        batch.reporter.note(
            f"No row makes these now, and they are left: {', '.join(names[:_MOST_NAMES])}{more}."
        )


def _sum_up(batch: Batch) -> None:
    reporter, counts = batch.reporter, Counter(item.result().status for item in batch.items)
    reporter.log(f"Clips: {', '.join(f'{count} {status}' for status, count in counts.items())}.")
    for folder in sorted({path.parent for path in batch.ledger.replaced}):
        reporter.log(f"The files that were replaced are in {folder}.")
    if counts["failed"]:
        film = ", so the film was not written" if batch.target.is_film else ""
        reporter.note(f"Warning: {counts['failed']} of {len(batch.items)} clips failed{film}.")
