"""The files in folders of models, by the names that ComfyUI shows for them."""

import os
from collections.abc import Iterable
from pathlib import Path


def files_below(folders: Iterable[Path], suffixes: tuple[str, ...]) -> dict[str, Path]:
    """Lists the files below these folders, sorted by relative name. Of two with one name, the first counts."""
    files: dict[str, Path] = {}
    seen = set()
    for folder in folders:
        for parent, subfolders, names in os.walk(folder, followlinks=True):
            if (real := Path(parent).resolve()) in seen:  # a folder listed twice, or a loop of links
                subfolders.clear()
                continue
            seen.add(real)
            below = Path(parent).relative_to(folder)
            for name in names:
                if name.lower().endswith(suffixes) and not name.startswith("."):
                    files.setdefault((below / name).as_posix(), Path(parent, name))
    return dict(sorted(files.items()))
