"""Turns a recorded pass into a request, with whatever the user wants otherwise."""

from collections.abc import Mapping
from typing import Any

from ...base.options import options_of
from ...diffusion.geometry import MAX_TRAINED_FRAMES, MIN_TRAINED_FRAMES, PICTURE_FRAMES
from ...diffusion.schedule import AUTO, HINTED, VSA, SamplingOptions
from ...media import film as stored
from ...media.film import Film
from ...request.request import (
    BridgeRequest,
    EditRequest,
    ExtendRequest,
    NewRequest,
    RedoRequest,
    RefineRequest,
    TaskRequest,
)
from ..placements.media_record import FIRST_FRAME, GUIDE, LAST_FRAME, REFERENCE
from .media import OPTION_OF, MediaFinder, media_of
from .passes import Pass
from .record import BRIDGE, EDIT, EXTEND, GENERATE, NEXT, REDO, REFINE, SOURCE, Entry

Values = dict[str, Any]

STEPS = "steps", "sigmas", "spacing", "shifts", "solver", "low_res_steps"
SIZE, LENGTH = ("width", "height", "megapixels", "aspect_ratio"), ("num_frames", "exact_seconds")
# Only these are read from a file, so that it can name no path.
_FRAMING = (*SIZE, *LENGTH, "fit", "allow_untrained_length", "pad_soundtrack")
_SAMPLING = [name for name, declared in options_of(SamplingOptions).items() if declared.decides]
_EDITING = "start", "end", "keep", "outside", "loop", "widen"
# The recorded options that each new one takes the place of.
_DISPLACES: dict[str, tuple[str, ...]] = {
    "prompt_file": ("prompt",),
    "steps": ("sigmas", "low_res_steps"),
    "spacing": ("sigmas",),
    "sigmas": ("steps", "spacing", "low_res_steps"),
    "preset": (*STEPS, *SIZE, "attention", "lora_mode"),
    "attention": ("lora_mode",),
    **dict.fromkeys(SIZE, SIZE),
    **dict.fromkeys((*LENGTH, "seconds"), LENGTH),
}
_REQUESTS: dict[str, Any] = {
    GENERATE: NewRequest,
    EXTEND: ExtendRequest,
    EDIT: EditRequest,
    BRIDGE: BridgeRequest,
    REDO: RedoRequest,
    REFINE: RefineRequest,
}


def recorded_options(one: Pass) -> Values:
    """Returns the options with which a pass ran, less its media and its weights."""
    settings, task = one.settings, one.task
    values = {name: settings[name] for name in (*_SAMPLING, "prompt", "preset", "denoise") if name in settings}
    values.setdefault("low_res_steps", 0)  # or else a preset would choose
    if values.get("attention") in (VSA, HINTED):  # which are the model's own
        values["attention"] = AUTO
    if one.kind == REFINE:
        return values | _finishing(one)
    values |= {name: task[name] for name in _FRAMING if name in task}
    frames: Any = values.get("num_frames")
    if frames not in (None, PICTURE_FRAMES) and not MIN_TRAINED_FRAMES <= frames <= MAX_TRAINED_FRAMES:
        values["allow_untrained_length"] = True  # as the windows of a short video are
    if one.kind in (EXTEND, BRIDGE):
        values |= {"overlap": task["overlap"]} if "overlap" in task else {"cut": True}
        values["new_part_only"] = task.get("new_part_only", False)
    elif one.kind == EDIT:
        values |= {name: settings[stored.EDIT][name] for name in _EDITING if name in settings[stored.EDIT]}
    elif one.kind == REDO:
        values |= {"clip": one.clip, "drop_media": True}
        if task["keeps_length"]:
            values = without(values, *LENGTH)
    return values


def _finishing(one: Pass) -> Values:
    """Returns the size and the prompt of a refinement. Each clip keeps its own prompt, if it did before."""
    values: Values = {name: one.task[name] for name in (*SIZE, "scale", "fit") if name in one.task}
    drafts = [record.get(stored.REFINE, {}).get(stored.SOURCE, {}) for record in one.records]
    has_own_prompts = [each.get("prompt") for each in drafts] == [each["prompt"] for each in one.records]
    if has_own_prompts and "draft" in one.task:
        values["prompt"] = None
    return values | {"drop_media": True}


def changed(values: Values, changes: Mapping[str, Any]) -> Values:
    """Returns a pass's options with the user's in their place."""
    kept = without(values, *(name for given in changes for name in _DISPLACES.get(given, ())))
    if values.get("width") and values.get("height") and changes.keys() & {*SIZE, "preset"}:
        kept["aspect_ratio"] = f"{values['width']}:{values['height']}"
        if changes.keys() & {*SIZE, "preset"} == {"aspect_ratio"}:
            kept["megapixels"] = values["width"] * values["height"] / 1e6
    return kept | dict(changes)


def finish_changed(values: Values, one: Pass, changes: Mapping[str, Any]) -> Values:
    """Carries the changes to a draft on to its finish: its prompt, its media and its size."""
    if len(one.records) == 1:
        had = {OPTION_OF.get(entry["role"]) for entry in media_of(one.settings)} | {"references"}
        values = values | {name: media for name, media in changes.items() if name in had}
    if changes.keys() & {"prompt", "prompt_file"}:
        values["prompt"] = None
    if "draft" in one.task and changes.keys() & {*SIZE, "preset"}:
        values = without(values, *SIZE) | {"scale": one.task["width"] / one.task["draft"][0]}
    return values


def without(values: Values, *names: str) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def media_entries(one: Pass, film: Film | None = None) -> list[Entry]:
    """Lists a pass's media. Those of a film's refinement are given once, with guides counted in the `film`."""
    if len(one.records) == 1:
        return media_of(one.settings)
    entries = [entry for entry in media_of(one.records[0]) if entry["role"] == FIRST_FRAME]
    entries += [entry for entry in media_of(one.records[-1]) if entry["role"] in (LAST_FRAME, REFERENCE)]
    for index, record in enumerate(one.records):
        start = 0 if film is None else film.starts[index] - film.segments[index].overlap
        guides = [entry for entry in media_of(record) if entry["role"] == GUIDE]
        entries += [guide | {"frame": start + guide["frame"]} for guide in guides]
    return entries


def build_request(
    one: Pass, values: Values, entries: list[Entry], finder: MediaFinder, films: tuple[Film | None, Film | None]
) -> TaskRequest:
    """Builds the request that repeats a pass. `films` are what it works on, and what a bridge leads into."""
    videos = {entry["role"]: entry for entry in entries if entry["role"] in (SOURCE, NEXT)}
    source, following = (
        finder.open(videos[role], "The video") if role in videos else film
        for role, film in zip((SOURCE, NEXT), films, strict=True)
    )
    place = {EDIT: "source", REDO: "film", REFINE: "film"}.get(one.kind, "previous")
    return _REQUESTS[one.kind].among(finder.options(entries) | values | {place: source, "next": following})
