"""A ComfyUI `models` folder and the folders that its extra_model_paths.yaml adds, found without ComfyUI."""

import os
from collections.abc import Iterator
from pathlib import Path

import yaml

from ..base.errors import H3Error
from .detection import COMFY_FOLDERS, kind_of
from .kinds import WEIGHT_SUFFIXES, Kind
from .tensor_files import read_header, unreadable

_EXTRA_PATHS = "extra_model_paths.yaml"


def search_folders(models: Path, kind: Kind) -> list[Path]:
    """The folders for this kind, in ComfyUI's order, so that a name means the same file here as there."""
    folders = [models / name for name in COMFY_FOLDERS[kind]]
    for name, folder, is_default in _extra_folders(
        Path(os.path.normpath(models.absolute() / "..")) / _EXTRA_PATHS
    ):
        if name in COMFY_FOLDERS[kind]:
            folders.insert(0 if is_default else len(folders), folder)
    return folders


def listed_files(models: Path, kind: Kind) -> dict[str, Path]:
    """All that might be weights where this kind is kept, by the name that ComfyUI shows."""
    files: dict[str, Path] = {}
    seen = set()
    for folder in search_folders(models, kind):
        for parent, subfolders, names in os.walk(folder, followlinks=True):
            if (real := Path(parent).resolve()) in seen:  # a folder listed twice, or a loop of links
                subfolders.clear()
                continue
            seen.add(real)
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                if path.suffix.lower() in WEIGHT_SUFFIXES:
                    files.setdefault(path.relative_to(folder).as_posix(), path)
    return dict(sorted(files.items()))


def find_files(models: Path, kind: Kind) -> dict[str, Path]:
    """H3's files of this kind. If there is none, the refusal says which files could not be read."""
    files = listed_files(models, kind)
    if found := {name: path for name, path in files.items() if kind_of(path) is kind}:
        return found
    problems = []
    for path in sorted(files.values(), key=lambda path: "h3" not in path.name.lower()):
        try:
            read_header(path)
        except H3Error as error:
            problems.append(str(error))
    folders = ", ".join(str(folder) for folder in search_folders(models, kind))
    raise H3Error(" ".join([f"There is no H3 {kind} in {folders}.", *(problems[:3] or ["Download one."])]))


def _extra_folders(config: Path) -> Iterator[tuple[str, Path, bool]]:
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
