"""Runs a batch from top to bottom: it checks the rows, then encodes, denoises and decodes them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...base.arguments import listed, number, whole
from ...base.errors import H3Error
from ...base.files import AnyPath, user_path
from ...base.progress import Reporter
from ...request.cells import to_seeds
from ...request.shot_list import Shots, read_shot_list, title_of
from ..clip import Clip
from ..components import Components
from .checking import check_list
from .delivering import note_health, write_clips, write_film, write_overviews
from .items import BatchClip, Item, Target
from .ledger import Ledger
from .sampling import Sampler
from .session import Session

_MOST_NAMES = 10


def run_batch(
    generate: Callable[..., Clip],
    components: Components,
    reporter: Reporter,
    shots: Shots,
    output: AnyPath,
    keywords: Mapping[str, Any],
) -> list[BatchClip]:
    """Makes a list of shots into a folder of clips or a film. `H3Pipeline.batch` describes the arguments."""
    shared = _shared(keywords)
    latents = user_path(shared.pop("save_latents")) if "save_latents" in shared else None
    target = Target.of(user_path(output), title_of(shots), shared.pop("format", None), latents)
    ledger = Ledger(target.folder, target.path.name if target.is_film else target.title)
    session = Session(generate, components, reporter, target, ledger)
    with components.working(reporter):  # other threads wait for all of it
        # 1. Check every row. Nothing is written before all have passed.
        items = check_list(session, read_shot_list(shots, reporter.note), shared)

        with ledger.writing(None if target.is_film else target.latents):
            # 2. Leave the files that are right already, under their new names if their rows have moved.
            wanted = {path: item.key_of(path) for item in items for path in (item.output, item.latents) if path}
            if not target.is_film:
                ledger.rename(wanted)
            stale = {path for path, key in wanted.items() if not ledger.is_current(path, key)}
            missing = [item for item in items if stale & {item.output, item.latents}]

            # 3. Encode, then denoise, those whose latents are not kept.
            sampler = Sampler(session, missing)
            sampler.encode_all()
            sampler.denoise_all()

            # 4. Decode. A film needs all its clips.
            intact = [item for item in missing if not item.error]
            if not target.is_film:
                write_clips(session, intact)
            elif intact == missing:
                write_film(session, missing)
            note_health(session, items)
            if not target.is_film:
                _note_others(session, ledger.others([*wanted, *write_overviews(session, items)]))
            if not any(item.error for item in items):
                ledger.keep_only({item.take_key for item in items})
    _sum_up(session, items)
    return [item.result() for item in items]


def _shared(keywords: Mapping[str, Any]) -> dict[str, Any]:
    shared = {name: value for name, value in keywords.items() if value is not None}
    if "previous" in shared:
        raise H3Error("A batch extends no earlier film. Make its film, and then join the two.")
    # They reach digests and the table as they are, and may be NumPy's.
    for name, plain in ("seed", whole), ("crf", whole), ("trim_to", number):
        if name in shared:
            shared[name] = plain(name, shared[name])
    if "match_color" in shared:
        shared["match_color"] = bool(shared["match_color"])
    if "seeds" in shared:
        if shared.get("seed"):
            raise H3Error("seed and seeds both choose the seed. Give one.")
        shared["seeds"] = to_seeds("seeds", shared["seeds"])
    return shared | {name: listed(name, shared.get(name, ())) for name in ("references", "guides")}


def _note_others(session: Session, names: Sequence[str]) -> None:
    if names:
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        session.reporter.note(
            f"No row makes these now, and they are left: {', '.join(names[:_MOST_NAMES])}{more}."
        )


def _sum_up(session: Session, items: Sequence[Item]) -> None:
    counts = Counter(item.result().status for item in items)
    session.log(f"Clips: {', '.join(f'{count} {status}' for status, count in counts.items())}.")
    if session.ledger.has_replaced:
        session.log(f"The files that were replaced are in {session.ledger.older}.")
    if failed := counts["failed"]:
        film = ", so the film was not written" if session.target.is_film else ""
        session.reporter.note(f"Warning: {failed} of {len(items)} clips failed{film}.")
