"""A ComfyUI `models` folder and the folders that its extra_model_paths.yaml adds, found without ComfyUI."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import yaml

from ..base.errors import H3Error
from .detection import COMFY_FOLDERS, identify, kind_in, kind_of, may_be
from .kinds import WEIGHT_SUFFIXES, Kind, files_below
from .tensor_files import read_header, unreadable

_EXTRA_PATHS = "extra_model_paths.yaml"
_MOST_SUSPECTS, _MOST_PROBLEMS = 50, 3


def search_folders(models: Path, names: Sequence[str]) -> list[Path]:
    """Lists the model folders of these names in ComfyUI's order, so a name means the same file as there."""
    folders = [models / name for name in names]
    for name, folder, is_default in _extra_folders(extra_paths_file(models)):
        if name in names:
            folders.insert(0 if is_default else len(folders), folder)
    return folders


def extra_paths_file(models: Path) -> Path:
    return Path(os.path.normpath(models.absolute() / "..")) / _EXTRA_PATHS


def listed_files(models: Path, kind: Kind) -> dict[str, Path]:
    """Lists the weight files in ComfyUI's folders for this kind of model, by the names that ComfyUI shows."""
    return files_below(search_folders(models, COMFY_FOLDERS[kind]), WEIGHT_SUFFIXES)


def find_files(models: Path, kind: Kind) -> dict[str, Path]:
    """Finds H3's files of this kind in ComfyUI's folders. With none, it says what the likeliest files are."""
    files = listed_files(models, kind)
    likely = {name: path for name, path in files.items() if may_be(path, kind)}
    if found := {name: path for name, path in likely.items() if kind_of(path) is kind}:
        return found
    suspects = sorted(files, key=lambda name: (name not in likely, not is_named_like_h3(name)))
    problems = filter(None, (_problem(files[name]) for name in suspects[:_MOST_SUSPECTS]))
    folders = ", ".join(str(folder) for folder in search_folders(models, COMFY_FOLDERS[kind]))
    advice = list(islice(problems, _MOST_PROBLEMS)) or ["Download one."]
    raise H3Error(" ".join([f"There is no H3 {kind} in {folders}.", *advice]))


def is_named_like_h3(name: str) -> bool:
    return "h3" in name.lower()


def _problem(path: Path) -> str | None:
    """Says why a file that the user may take for one of H3's networks is not one, if that is known."""
    try:
        files = read_header(path)
    except H3Error as error:
        return str(error)
    if not is_named_like_h3(path.name) or kind_in(files):
        return None
    stranger = identify(files)
    return f"{path} is {stranger.what}. {stranger.way}" if stranger else None


def _extra_folders(config: Path) -> Iterator[tuple[str, Path, bool]]:
    """Yields each folder in extra_model_paths.yaml, with its kind's name and whether it comes first."""
    if not config.exists():
        return
    try:
        for entries in filter(None, (yaml.safe_load(config.read_bytes()) or {}).values()):
            base = config.parent / Path(os.path.expandvars(entries.pop("base_path", None) or "")).expanduser()
            is_default = bool(entries.pop("is_default", False))
            for name, lines in entries.items():
                yield from ((name, base / line, is_default) for line in (lines or "").splitlines() if line)
    except OSError as error:
        raise unreadable(config, error) from None
    except (yaml.YAMLError, AttributeError, TypeError, RuntimeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise H3Error(
            f"Cannot read {config}{where}: it should be UTF-8 YAML, like {_EXTRA_PATHS}.example. Mend it."
        ) from None
