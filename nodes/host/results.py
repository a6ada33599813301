"""Describing a node's results for js/results.js, which plays them, labels them and offers them for download."""

import json
import uuid
from pathlib import Path
from typing import Literal
from urllib.parse import urlencode

import folder_paths

from ...h3.base.writing import make_folder, whole_file
from ...h3.media.film import Film
from .storage import as_output

Element = Literal["img", "video", "audio"]  # of HTML
ZIP_ROUTE = "/h3pack/zip"


def saved_result(film: Film, saved: Path, shown: Path | None = None, element: Element | None = None) -> str:
    """Describes a new file or folder in the output folder, and the file of it that a browser can show."""
    files = files_of(saved)
    is_zipped = saved.is_dir() or ".." in saved.name  # ComfyUI's own route refuses such a name
    download = {
        "url": f"{ZIP_ROUTE}?{urlencode(as_output(saved))}" if is_zipped else _view(saved),
        "name": f"{saved.name}.zip" if is_zipped else saved.name,
        "files": len(files),
        "bytes": sum(file.stat().st_size for file in files),
    }
    if shown is None or element is None:
        return _described(film, download=download)
    return _described(film, download=download, shown={"element": element, "url": _view(shown)})


def temporary_result(film: Film, video: bytes, warns: bool) -> str:
    """Describes a copy of an MP4 in ComfyUI's temporary folder, where its own previews also lie."""
    folder = Path(folder_paths.get_temp_directory())
    make_folder(folder)
    name = f"h3pack_{uuid.uuid4().hex}.mp4"
    with whole_file(folder / name, is_precious=False) as file:
        file.write(video)
    url = f"/view?{urlencode({'filename': name, 'type': 'temp'})}"
    return _described(film, shown={"element": "video", "url": url}, warns=warns)


def files_of(saved: Path) -> list[Path]:
    """Lists what a download holds: the file itself, or the files directly in the folder."""
    found = sorted(saved.iterdir()) if saved.is_dir() else [saved]
    return [path for path in found if path.is_file() and not path.is_symlink()]


def _view(file: Path) -> str:
    # With its time, since a deleted file's name comes again, and the browser would show the old one.
    return f"/view?{urlencode(as_output(file) | {'written': str(file.stat().st_mtime_ns)})}"


def _described(film: Film, **parts: object) -> str:
    """Returns a result as JSON text, because ComfyUI counts each dictionary as one more output of the job."""
    prompt, seed = film.settings.get("prompt"), film.settings.get("seed")
    # A seed can be larger than JavaScript's numbers.
    return json.dumps({"prompt": str(prompt or ""), "seed": None if seed is None else str(seed), **parts})
