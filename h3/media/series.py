"""Finds a series of picture files, given as a folder or a numbered pattern, in the order of their numbers."""

import re
from itertools import pairwise
from pathlib import Path

from ..base.reporting import H3Error
from .numbered import existing_frames, frame_path, has_number

_SUFFIXES = ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".tga"
_DIGITS = re.compile("([0-9]+)")


def is_series(path: Path) -> bool:
    return path.is_dir() or (has_number(path) and not path.exists())


def series_files(path: Path) -> list[Path]:
    """Lists the pictures that a folder holds or a pattern names, and none for any other path."""
    if not is_series(path):
        return []
    if path.is_dir():
        files = [file for file in path.glob("*") if file.suffix.lower() in _SUFFIXES]
        files = [file for file in files if not file.name.startswith(".")]  # as macOS leaves beside each
    else:
        files = [frame_path(path, 0), *existing_frames(path).values()]
    return sorted(file for file in set(files) if file.is_file() or file.is_symlink())


def numbered_series(path: Path, name: str) -> dict[int, Path]:
    """Returns a series' files by number, in order. Refuses names that differ in more than one number."""
    files = series_files(path)
    if not files:
        raise H3Error(f"{name}: {_why_empty(path)}")
    # Text and numbers take turns in a split name.
    names = [_DIGITS.split(file.name.casefold()) for file in files]
    places: set[int] = set()
    for file, parts in zip(files, names, strict=True):
        is_alike = parts[::2] == names[0][::2]
        if is_alike:
            places |= {place for place in range(1, len(parts), 2) if parts[place] != names[0][place]}
        if not is_alike or len(places) > 1:
            raise _mixed(path, name, files[0], file)
    if not places:
        numbered = [(0, file) for file in files]
    else:
        numbered = sorted((int(parts[min(places)]), file) for file, parts in zip(files, names, strict=True))
    for (number, file), (following, other) in pairwise(numbered):
        if number == following:
            raise _mixed(path, name, file, other)
    return dict(numbered)


def _why_empty(path: Path) -> str:
    if not path.is_dir():
        return f"no file fits {path}. Check its folder and its digits: %04d stands for 0001, and %d for 1."
    inner = next((folder for folder in sorted(path.glob("*")) if series_files(folder)), None)
    if inner is None:
        return f"the folder {path} has no pictures. Give one with a PNG for each frame."
    return f"the folder {path} has pictures only in folders of its own. Name one of those, such as {inner}."


def _mixed(folder: Path, name: str, one: Path, other: Path) -> H3Error:
    return H3Error(
        f"{name}: {one.name} and {other.name} in {folder} are not of one numbered series. Move the other "
        "pictures away, or name the series by a pattern such as m_%04d.png."
    )
