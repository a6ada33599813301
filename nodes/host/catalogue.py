"""Finding H3's weights in ComfyUI's model folders, under the names that H3 Loader offers."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import folder_paths

from ...h3.base.reporting import H3Error
from ...h3.weights.demo import DEMO_MODEL
from ...h3.weights.detection import COMFY_FOLDERS, PART_FOLDERS, kind_of, may_be
from ...h3.weights.downloads import PUBLISHED
from ...h3.weights.embeddings import FOLDER, Embeddings
from ...h3.weights.folders import is_named_like_h3
from ...h3.weights.kinds import WEIGHT_SUFFIXES, Kind
from ...h3.weights.tiny import ensure_tiny
from .storage import own_folder

DEMO = "demo model (a toy, not H3: moving shapes)"
TINY = {
    "tiny test model (random weights: makes noise)": "transformer",
    "tiny Ref2VA test model (random weights: makes noise)": "transformer_ref",
}
HOST_FOLDER = Path(folder_paths.__file__).parent


class Entry(NamedTuple):
    path: Path
    checkpoint: Path | None = None  # the folder that has its fellow parts


def entries(kind: Kind) -> dict[str, Entry]:
    """Lists the weights of one kind by name: single files first, then the parts of checkpoint folders."""
    found: dict[str, Entry] = {}
    for name, path in _files(COMFY_FOLDERS[kind][0]):
        if _is_offered(path, kind, is_named_like_h3(name)):
            found.setdefault(name, Entry(path))
    for root in map(Path, folder_paths.get_folder_paths("diffusers")):
        for part in PART_FOLDERS[kind]:
            for path in sorted([*root.glob(f"*/{part}"), *root.glob(f"*/*/{part}")]):
                if kind_of(path) is kind or is_named_like_h3(str(path.relative_to(root))):
                    found.setdefault(f"diffusers/{path.relative_to(root).as_posix()}", Entry(path, path.parent))
    # The first is a new node's choice, and that should be H3's.
    return dict(sorted(found.items(), key=lambda entry: "h3_image" in entry[0].lower().replace("-", "_")))


def find(kind: Kind, name: str) -> Entry:
    """Finds the weights that a loader's input names. Only listed names count, so none leads outside."""
    if kind is Kind.DIT and name == DEMO:
        return Entry(DEMO_MODEL / "transformer", DEMO_MODEL)
    if kind is Kind.DIT and name in TINY:
        folder = ensure_tiny(own_folder() / "tiny")
        return Entry(folder / TINY[name], folder)
    listed = entries(kind)
    if name not in listed:
        raise H3Error(why_unlisted(kind, name, listed))
    return listed[name]


def why_unlisted(kind: Kind, name: str, listed: Collection[str]) -> str:
    """Words the refusal of a name that is not among the `listed` weights of its kind."""
    return where_to_get(name, kind, listed) or (
        f"{name!r} is not an H3 {kind} in ComfyUI's {COMFY_FOLDERS[kind][0]} or diffusers folder. "
        "Pick one from the list."
    )


def where_to_get(name: str, kind: Kind, listed: Collection[str]) -> str | None:
    """Says where a missing published file is: in a subfolder, or still to be downloaded. None for any other."""
    file = PUBLISHED.get(PureWindowsPath(str(name)).name)  # which takes either slash
    if file is None or file.folder != COMFY_FOLDERS[kind][0]:
        return None
    for other in listed:
        if PureWindowsPath(other).name == file.name:
            return f"{name} is missing, but the list has {other}. Pick that."
    return f"{file.name} is missing. Put it in models/{file.folder}, from {file.url}"


def embeddings() -> Embeddings:
    return Embeddings(tuple(map(Path, folder_paths.get_folder_paths(FOLDER))))


def tokenizers() -> dict[str, Path]:
    return {
        f"{folder}/{Path(name).parent.as_posix()}": path.parent
        for folder in ("text_encoders", "diffusers")
        for name, path in _files(folder, ("vocab.json", "tokenizer.json"))
    }


def _files(folder: str, endings: tuple[str, ...] = WEIGHT_SUFFIXES) -> Iterator[tuple[str, Path]]:
    """Yields the name and path of each file in a ComfyUI model folder. ComfyUI's own list leaves out GGUF."""
    for root in folder_paths.get_folder_paths(folder):
        names, _ = folder_paths.recursive_search(root, excluded_dir_names=[".git", ".cache"])
        for name in sorted(names):
            if name.lower().endswith(endings) and not Path(name).name.startswith("."):
                yield name, Path(root, name)


def _is_offered(path: Path, kind: Kind, has_h3s_name: bool) -> bool:
    try:
        status = path.stat()
    except OSError:
        return has_h3s_name
    return _remembered_offer(path, kind, has_h3s_name, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=1 << 15)  # the host asks for these lists several times in every prompt
def _remembered_offer(path: Path, kind: Kind, has_h3s_name: bool, size: int, modified: int) -> bool:
    """Says whether H3 Loader offers a weight file in its list.

    A file that may be H3's and cannot be used is offered too, so that picking it says why.
    """
    if has_h3s_name:
        return kind_of(path) in (kind, None)
    if not may_be(path, kind):
        return False
    told = kind_of(path)
    return told is kind or (told is None and path.suffix.lower() == ".gguf")
