"""The record of the media that made a clip. A film keeps no media, so a later pass must be given them again."""

import re
from collections.abc import Collection
from typing import Any

from ...base.reporting import H3Error
from ...media.film import MEDIA, history
from ...request.prompts import SUBJECTS
from ...request.shot import Shot

REFERENCE, FIRST_FRAME, LAST_FRAME, GUIDE = "reference", "first_frame", "last_frame", "guide"
_PICTURE = "picture"  # a keyframe or a reference, where only a label tells of it
_KEYFRAMES = {FIRST_FRAME: "a first frame", LAST_FRAME: "a last frame"}
# The model's own line for two keyframes has no brackets.
_LABEL = re.compile(r"<(?:Picture|Video|Audio) [0-9]+>|Picture [12](?= \(from Shot )")
_KEYFRAME_LABEL = re.compile(r"<?Picture [12]>?")

MediaRecord = list[dict[str, Any]]
Names = dict[str, list[str]]  # what to call a clip's media, by their role


def record_media(shot: Shot) -> MediaRecord:
    """Lists a shot's keyframes, guides and references as JSON values, for its clip's settings."""
    keyframes = {FIRST_FRAME: shot.first_frame, LAST_FRAME: shot.last_frame}
    record: MediaRecord = [{"role": role} for role, picture in keyframes.items() if picture is not None]
    for item in shot.conformed_guides:
        record.append({"role": GUIDE, "name": item.name, "frame": item.frame})
    for item in shot.conformed_references:
        record.append({"role": REFERENCE, "name": item.name, "label": shot.labels[item][-1]})
    return record


def missing_media(settings: dict[str, Any], shot: Shot, apart_from: Collection[str] = ()) -> Names:
    """Names the keyframes, guides or references that made a clip, and were not given again to redo it."""
    given = {entry["role"] for entry in record_media(shot)}
    if given - {GUIDE}:
        given.add(_PICTURE)
    return {role: names for role, names in _had(settings).items() if role not in (*given, *apart_from)}


def fewer_notes(index: int, settings: dict[str, Any], shot: Shot) -> list[str]:
    """Returns a note for a shot that has some references or guides, but fewer than made the clip."""
    had, notes = _had(settings), []
    for role, given in (REFERENCE, shot.references), (GUIDE, shot.guides):
        if 0 < len(given) < len(had.get(role, ())):
            notes.append(
                f"Clip {index + 1} was made with {', '.join(had[role])}, and has only {len(given)} now."
            )
    return notes


def unrecorded_media(settings: dict[str, Any]) -> str:
    """Names the media of a clip from an earlier release, as far as its prompt and its model tell of them."""
    return "" if MEDIA in settings else listed(_inferred(settings))


def listed(media: Names) -> str:
    return ", ".join(name for names in media.values() for name in names)


def not_given(index: int, missing: Names, work: str) -> H3Error:
    """Builds the error for work on a clip without the media that made it."""
    media = "references" if missing.keys() == {REFERENCE} else "media"
    return H3Error(
        f"Clip {index + 1} was made with {listed(missing)}. A film does not keep its {media}, so give them "
        f"again. To {work} the clip without them, set drop_media (--drop-media on the command line)."
    )


def _had(settings: dict[str, Any]) -> Names:
    """Lists the media that made a clip, from its settings. For each role, the latest pass with any counts."""
    had: Names = {}
    for one_pass in history(settings):
        record = one_pass.get(MEDIA)
        had = (_recorded(record) if isinstance(record, list) else _inferred(one_pass)) | had
    return had


def _recorded(record: list[Any]) -> Names:
    names: Names = {}
    for entry in record:
        if not isinstance(entry, dict) or entry.get("role") not in (REFERENCE, GUIDE, *_KEYFRAMES):
            continue  # a file's settings may hold anything
        role = entry["role"]
        name = _KEYFRAMES.get(role) or str(entry.get("name", f"a {role}"))
        if "label" in entry:
            name += f" as {entry['label']}"
        if "frame" in entry:
            name += f" at frame {entry['frame']}"
        names.setdefault(role, []).append(name)
    return names


def _inferred(settings: dict[str, Any]) -> Names:
    """Tells a clip's media from its prompt and its model's name, which is all that earlier releases kept."""
    prompt, model = str(settings.get("prompt")), str(settings.get("model"))
    labels = list(dict.fromkeys(_LABEL.findall(prompt)))
    name = model.lower()
    is_for_references = name == "transformer_ref" or ("ref2v" in name and "fl2v" not in name)
    has_sections = f"{SUBJECTS}:" in prompt
    if labels and (is_for_references or has_sections or not all(map(_KEYFRAME_LABEL.fullmatch, labels))):
        return {REFERENCE: [f"references (its prompt names {', '.join(labels)})"]}
    if is_for_references:
        return {REFERENCE: [f"references (its model was {model})"]}
    if labels:
        return {_PICTURE: [f"keyframes or references (its prompt names {', '.join(labels)})"]}
    return {}
