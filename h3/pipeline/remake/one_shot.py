"""Reads the last new shot out of a file's settings, for the canvas, where other nodes choose the weights."""

from collections.abc import Sequence
from pathlib import Path

from ...base.reporting import H3Error, Note
from ...request.request import NewRequest
from ...request.shot import Prompted
from ...weights.kinds import Kind
from ..placements.media_record import unrecorded_media
from ..reading import read_shot
from .media import OPTION_OF, MediaFinder, media_of
from .passes import base_name, read_passes, reading
from .record import EXTEND, GENERATE
from .requests import recorded_options, without
from .weights import weights_of

_SAMPLING = "solver", "spacing", "attention", "lora_mode", "shifts", "sigmas", "low_res_steps"


def recorded_shot(path: Path, folders: Sequence[Path], note: Note) -> tuple[Prompted, NewRequest]:
    """Returns a file's shot with its media, and its request. Notes tell how it was sampled."""
    with reading(path):
        passes = read_passes(path, note)[1]
        one = next((each for each in reversed(passes) if each.kind in (GENERATE, EXTEND)), None)
        if one is None:
            raise H3Error(f"{path.name} is a changed video, and has no new shot of its own to start from.")
        if len(passes) > 1 or one.kind == EXTEND:
            note(f"Warning: more went into {path.name} than this one shot, so the result will differ.")
        if missing := unrecorded_media(one.settings):
            note(f"Warning: {path.name} was made with {missing}, which it does not name. Add them.")
        entries = [entry for entry in media_of(one.settings) if entry["role"] in OPTION_OF]
        finder = MediaFinder(folders)
        finder.find_all(entries, path.name)
        values = without(recorded_options(one), "overlap", "cut", "new_part_only")
        request = NewRequest.among(values | finder.options(entries))
        for entry in weights_of(one.settings, Kind.DIT):
            note(f"Its model was {base_name(entry['file'])}. Pick that in the loader.")
        for entry in weights_of(one.settings, Kind.LORA):
            note(f"It had the LoRA {base_name(entry['file'])} at {entry['strength']:g}. Add that with H3 LoRA.")
        for name in _SAMPLING:
            value = one.settings.get(name)
            if value and value not in ("euler", "model", "exact", [12, 3]):  # which H3 Sampler starts with
                shown = ", ".join(f"{each:g}" for each in value) if isinstance(value, list) else value
                note(f"It had {name} set to {shown}. Set that in H3 Sampler, unless its LoRA does.")
    return read_shot(request, note), request
