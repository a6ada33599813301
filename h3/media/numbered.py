"""Numbered frames: the patterns that name them, and writing a film as one whole set of PNGs."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from ..base.reporting import H3Error, Note
from ..base.writing import free_name, whole_set
from .formats import NUMBERED, SETTINGS_KEY
from .pixels import BT709, RGB, Pixels

# Narrower than ffmpeg's, so that `50%done.png` and `my%20dog.png` stay the names of stills.
_NUMBER = re.compile(r"%(0[1-9])d|%d(?![^\W\d_])")
_COLOUR_TAGS = bytes([BT709, BT709, RGB, 1])  # primaries, transfer, matrix, and the full range
_QUICK = 3  # zlib's level. Its usual 6 takes several times as long over a film, for a little less
_SOFTWARE_KEY, _SOFTWARE = "Software", "H3 Pack"
OLDER_FOLDER = "h3-replaced"


def has_number(path: Path) -> bool:
    """Says whether a file's name has a place for a frame's number, such as %05d."""
    return bool(_NUMBER.search(path.name))


def is_numbered(path: Path) -> bool:
    return path.suffix.lower() == NUMBERED.suffix and has_number(path)


def frame_path(pattern: Path, number: int) -> Path:
    before, digits, after = _parts(pattern)
    return pattern.with_name(f"{before}{number:0{digits}}{after}")


def existing_frames(pattern: Path) -> dict[int, Path]:
    """Finds the existing files that match a numbered pattern in any letter case, keyed by frame number."""
    before, _, after = _parts(pattern)
    name = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}", re.IGNORECASE)
    matches = (name.fullmatch(path.name) for path in pattern.parent.glob("*"))
    numbers = sorted({int(match[1]) for match in matches if match} - {0})
    return {number: frame_path(pattern, number) for number in numbers if frame_path(pattern, number).exists()}


def older_frames(pattern: Path) -> list[Path]:
    """Finds the numbered frame files that an export would replace. Refuses if we did not write them all."""
    frames = list(existing_frames(pattern).values())
    for path in frames:
        if not _is_ours(path):
            raise H3Error(
                f"{pattern} also names {path.name}, which is not a frame that H3 Pack wrote. "
                "Choose another name or folder."
            )
    return frames


def write_numbered(pattern: Path, frames: Iterable[Pixels], tags: Mapping[str, str], note: Note) -> None:
    """Writes frames as PNGs that are numbered from 1, and moves any older set to a folder beside them."""
    info = PngInfo()
    info.add(b"cICP", _COLOUR_TAGS)
    for key, text in {**tags, _SOFTWARE_KEY: _SOFTWARE}.items():
        info.add_text(key, text)
    aside = free_name(pattern.with_name(OLDER_FOLDER))
    try:
        with whole_set(pattern.parent, lambda: older_frames(pattern), aside) as drafts:
            for number, pixels in enumerate(frames, start=1):
                draft = frame_path(drafts / pattern.name, number)
                Image.fromarray(pixels).save(draft, "PNG", pnginfo=info, compress_level=_QUICK)
    except OSError as error:
        raise H3Error(f"Cannot write {pattern}: {error.strerror or error}.") from None
    if aside.exists():
        note(f"The older frames of that name are now in {aside}.")


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with PngImageFile(path) as picture:
            return picture.info.get(_SOFTWARE_KEY) == _SOFTWARE or SETTINGS_KEY in picture.info
    except (OSError, SyntaxError, ValueError):
        return False


def _parts(pattern: Path) -> tuple[str, int, str]:
    before, digits, *after = _NUMBER.split(pattern.name)
    if len(after) > 1:
        raise H3Error(f"{pattern} has more than one place for a frame's number. Use a name like f_%05d.png.")
    return before, int(digits or 1), after[0]
