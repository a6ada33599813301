"""The rows that made a batch's file, as JSON for its record, so that the file can be finished later."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...base.files import user_path
from ...base.identity import content_identity, path_identity
from ...base.options import options_of
from ...base.reporting import H3Error
from ...diffusion.geometry import Canvas
from ...diffusion.schedule import SamplingOptions
from ...request.request import Delivery, NewRequest, Trim

Row = dict[str, Any]

PICTURES = "first_frame", "last_frame", "references", "guides"
_LEFT_OUT = {*options_of(SamplingOptions), "prompt_file", "preset", "megapixels"}
_SHOWING = "trim_to", "match_color", "size", "fps", "loudness"  # how a file shows its latents


def keep_row(
    request: NewRequest, delivery: Delivery, prompt: str, canvas: Canvas, key: str, folder: Path
) -> Row | None:
    """Records a batch row's options, media files and latents' key, so that its clip can be refined later.

    Media that are no files give None.
    """
    declared = options_of(NewRequest)
    row: Row = {"take": key, "options": {}, "media": {}}
    for name, value in request.changed().items():
        if name in _LEFT_OUT or (declared[name].flag is None and name != "cut"):
            continue
        if declared[name].kind not in (Path, list):
            row["options"][name] = value
            continue
        try:
            row["media"][name] = _kept(value, folder)
        except TypeError:
            return None
    row["options"] |= {"prompt": prompt, "width": canvas.width, "height": canvas.height}
    saving = {name: value for name, value in delivery.changed().items() if name in _SHOWING}
    return row | {"saving": saving} if saving else row


def saving_notes(row: Row, name: str) -> list[str]:
    """Returns a note on the export options that a batch's file had, since its latents do not hold them."""
    saving = row.get("saving")
    if not isinstance(saving, dict):
        return []
    given = (option if value is True else f"{option} {value}" for option, value in saving.items())
    return [f"{name} was saved with {', '.join(given)}. The finished clip has that only if it is given again."]


def request_of(row: Row, folder: Path, with_pictures: bool) -> NewRequest:
    """Rebuilds a row's request, and refuses one whose media have changed since."""
    try:
        media = {name: kept for name, kept in row["media"].items() if with_pictures or name not in PICTURES}
        declared = options_of(NewRequest)
        options = {
            name: value for name, value in row["options"].items() if declared[name].kind not in (Path, list)
        }
        return NewRequest.among(options | {name: _found(kept, folder) for name, kept in media.items()})
    except (KeyError, TypeError, AttributeError):
        raise H3Error(
            f"The batch's record in {folder} is damaged. Refine a copy of the file instead."
        ) from None


def _kept(given: object, folder: Path) -> object:
    if isinstance(given, Trim):
        return {"media": _kept(given.media, folder), "start": float(given.start)}
    if isinstance(given, list | tuple):
        return [_kept(each, folder) for each in given]
    if isinstance(given, int):  # a guide's frame
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(type(given))
    path = user_path(given).resolve()
    name = str(path)
    with suppress(ValueError):  # on another drive
        name = os.path.relpath(path, folder.resolve())
    return {"file": Path(name).as_posix(), "content": path_identity(path, content_identity)}


def _found(kept: Any, folder: Path) -> object:
    if isinstance(kept, list):
        return [_found(each, folder) for each in kept]
    if isinstance(kept, int):
        return kept
    if "media" in kept:
        return Trim(_found(kept["media"], folder), kept["start"])
    path = Path(os.path.normpath(folder.resolve() / kept["file"]))
    # A record may come from anywhere, and opening a network share would give it the user's login.
    is_far = path.drive.startswith("\\\\") and path.drive != folder.resolve().drive
    if is_far or not path.is_file() or content_identity(path) != kept["content"]:
        raise H3Error(
            f"The draft was made with {path}, which has changed or is out of reach. Put it back, give the "
            "media again, or refine a copy of the draft as a plain video."
        )
    return path
