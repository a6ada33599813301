"""Writes an OpenTimelineIO timeline, and names the files that go with it. The format is plain JSON.

As DaVinci Resolve wants them, each file lies beside the timeline, is referred to by its bare name and not by a
URL, and gives its name to its clips. Its available range starts at its own timecode.
"""

import json
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from ..base.reporting import H3Error

_START_SECONDS = 3600  # an editor's timeline starts at 01:00:00:00
_SCHEMA, _MEDIA = "OTIO_SCHEMA", "DEFAULT_MEDIA"
_OURS = "h3pack_files"  # in the timeline's metadata


class Cut(NamedTuple):
    """One item of an editing timeline: a part of a media file and its place, in the timeline's frames."""

    file: str
    available: range  # all of the file, from its timecode on
    used: range
    start: int


def shot_path(timeline: Path, number: int) -> Path:
    return timeline.with_name(f"{timeline.stem}_shot{number:03}.mov")


def song_path(timeline: Path) -> Path:
    return timeline.with_name(f"{timeline.stem}_song.wav")


def existing_media(timeline: Path) -> list[Path]:
    """Finds the existing files, in any letter case, that have the name of a timeline's shot or song."""
    name = re.compile(rf"{re.escape(timeline.stem)}_shot([0-9]+)\.mov", re.IGNORECASE)
    matches = (name.fullmatch(path.name) for path in timeline.parent.glob("*"))
    shots = [shot_path(timeline, number) for number in sorted({int(match[1]) for match in matches if match})]
    return [path for path in (*shots, song_path(timeline)) if path.exists()]


def older_files(timeline: Path) -> list[Path]:
    """Finds the files that exporting a timeline would replace. Refuses any that the older one does not own."""
    media, owned = existing_media(timeline), {path.name.casefold() for path in listed_media(timeline)}
    for path in media:
        if path.name.casefold() not in owned:
            raise H3Error(
                f"The shots and the song of {timeline} would be named like {path.name}, which H3 Pack did not "
                "write for it. Choose another name or folder."
            )
    return [*media, timeline] if timeline.exists() else media


def listed_media(timeline: Path) -> list[Path]:
    """Returns the files that H3 Pack wrote for a timeline, or none if it did not write that."""
    try:
        return [timeline.with_name(name) for name in json.loads(timeline.read_bytes())["metadata"][_OURS]]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return []


def timeline_text(name: str, rate: Fraction, picture: Sequence[Cut], *sounds: Sequence[Cut]) -> str:
    """Returns the JSON of a timeline with one track of picture, and a track for each sound that has cuts."""
    tracks = [_track("Video", 1, picture, rate)]
    tracks += [_track("Audio", number, cuts, rate) for number, cuts in enumerate(filter(None, sounds), start=1)]
    files = sorted({cut.file for cuts in (picture, *sounds) for cut in cuts})
    timeline = {
        _SCHEMA: "Timeline.1",
        "name": name,
        "metadata": {_OURS: files},
        "global_start_time": _time(_START_SECONDS * round(rate), rate),
        "tracks": _item("Stack.1", "tracks", None, children=tracks),
    }
    return json.dumps(timeline, indent=2, ensure_ascii=False)


def _track(kind: str, number: int, cuts: Sequence[Cut], rate: Fraction) -> dict[str, Any]:
    children, end = [], 0
    for cut in cuts:
        if cut.start > end:
            children.append(_item("Gap.1", "", _range(range(cut.start - end), rate)))
        children.append(_clip(cut, rate))
        end = cut.start + len(cut.used)
    return _item("Track.1", f"{kind} {number}", None, kind=kind, children=children)


def _clip(cut: Cut, rate: Fraction) -> dict[str, Any]:
    reference = {
        _SCHEMA: "ExternalReference.1",
        "name": cut.file,
        "metadata": {},
        "available_range": _range(cut.available, rate),
        "available_image_bounds": None,
        "target_url": cut.file,
    }
    media = {"media_references": {_MEDIA: reference}, "active_media_reference_key": _MEDIA}
    return _item("Clip.2", cut.file, _range(cut.used, rate), **media)


def _item(schema: str, name: str, source_range: object, **own: object) -> dict[str, Any]:
    usual = {"metadata": {}, "source_range": source_range, "effects": [], "markers": [], "enabled": True}
    return {_SCHEMA: schema, "name": name, **usual, **own}


def _range(frames: range, rate: Fraction) -> dict[str, Any]:
    start, duration = _time(frames.start, rate), _time(len(frames), rate)
    return {_SCHEMA: "TimeRange.1", "start_time": start, "duration": duration}


def _time(frames: int, rate: Fraction) -> dict[str, Any]:
    return {_SCHEMA: "RationalTime.1", "rate": float(rate), "value": float(frames)}
