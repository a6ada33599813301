"""Writes frames as numbered PNGs, under a name such as `frame_%05d.png`. As in ffmpeg, they count from 1."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..base.errors import H3Error
from ..base.files import whole_file
from ..base.progress import Note
from .formats import NUMBERED
from .pixels import BT709, RGB, Pixels

# Narrower than ffmpeg's, so that `50%done.png` and `my%20dog.png` stay the names of stills.
_NUMBER = re.compile(r"%(0[1-9])d|%d(?![^\W\d_])")
_COLOUR_TAGS = bytes([BT709, BT709, RGB, 1])  # primaries, transfer, matrix, and the full range
_QUICK = 3  # zlib's level. Its usual 6 takes several times as long over a film, for a little less


def is_numbered(path: Path) -> bool:
    return path.suffix.lower() == NUMBERED.suffix and bool(_NUMBER.search(path.name))


def frame_path(pattern: Path, number: int) -> Path:
    before, digits, after = _parts(pattern)
    return pattern.with_name(f"{before}{number:0{digits}}{after}")


def existing_frames(pattern: Path) -> dict[int, Path]:
    """Finds the existing files that match a numbered pattern in any letter case, keyed by frame number."""
    before, _, after = _parts(pattern)
    name = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}", re.IGNORECASE)
    numbers = {int(found[1]) for path in pattern.parent.glob("*") if (found := name.fullmatch(path.name))}
    return {
        number: path for number in sorted(numbers) if number and (path := frame_path(pattern, number)).exists()
    }


def write_numbered(pattern: Path, frames: Iterable[Pixels], tags: Mapping[str, str], note: Note) -> None:
    info = PngInfo()
    info.add(b"cICP", _COLOUR_TAGS)
    for key, text in tags.items():
        info.add_text(key, text)
    # No older frame is replaced until all are made. The system removes this file, even after a kill.
    try:
        with TemporaryFile(dir=pattern.parent) as draft:
            ends = [0]
            for pixels in frames:
                Image.fromarray(pixels).save(draft, "PNG", pnginfo=info, compress_level=_QUICK)
                ends.append(draft.tell())
            draft.seek(0)
            for number, (start, end) in enumerate(pairwise(ends), start=1):
                with whole_file(frame_path(pattern, number)) as file:
                    file.write(draft.read(end - start))
    except OSError as error:
        raise H3Error(f"Cannot write {pattern}: {error.strerror or error}.") from None
    if older := [path for number, path in existing_frames(pattern).items() if number >= len(ends)]:
        note(
            f"Warning: {len(older)} older frames, from {older[0].name} on, follow the {len(ends) - 1} that "
            "were written. Remove them, or an editor will take them for more of this film."
        )


def _parts(pattern: Path) -> tuple[str, int, str]:
    before, digits, *after = _NUMBER.split(pattern.name)
    if len(after) > 1:
        raise H3Error(f"{pattern} has more than one place for a frame's number. Use a name like f_%05d.png.")
    return before, int(digits or 1), after[0]
