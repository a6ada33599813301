"""The pack's files in ComfyUI's folders: saved steps to resume from, latents files and outputs' names."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from itertools import count
from pathlib import Path, PureWindowsPath

import folder_paths
from comfy.cli_args import args

from ...h3.base.identity import file_stamp, path_identity
from ...h3.base.reporting import H3Error, Note
from ...h3.pipeline.deliver.latent_file import holds_latents
from ...h3.pipeline.store import Store

LATENTS_SUFFIX = ".h3latent"
_USUAL_NAME = "H3"
_DATE = re.compile("%date:([^%]*)%")
_DATE_PART = re.compile("yyyy|yy|MM?|dd?|hh?|mm?|ss?")


def own_folder() -> Path:
    """Returns the pack's lasting folder in ComfyUI, whose temporary one is emptied at each start."""
    return Path(folder_paths.get_system_user_directory("h3pack"))


def open_store(note: Note) -> Store:
    return Store(own_folder() / "kept", note)


def wants_metadata() -> bool:
    """Says whether saved files may carry the prompt and settings."""
    return not args.disable_metadata


def with_date(prefix: str) -> str:
    """Fills in %date:yyyy-MM-dd% in a file name. The frontend does that only for ComfyUI's own save nodes."""
    now = datetime.now()
    values = dict(zip("yMdhms", now.timetuple(), strict=False))

    def filled(part: re.Match[str]) -> str:
        value = values[part[0][0]]
        return str(value % 100 if part[0] == "yy" else value).zfill(len(part[0]))

    return _DATE.sub(lambda date: _DATE_PART.sub(filled, date[1]), prefix)


def check_prefix(prefix: str) -> None:
    name = with_date(prefix)
    as_path = PureWindowsPath(name)  # the stricter reading, alike everywhere
    has_bad_character = any(c in '<>:"|?*' or c < " " for c in name)
    if not as_path.name or as_path.anchor or ".." in as_path.parts or has_bad_character:
        raise H3Error(
            f"The filename_prefix {prefix!r} is not a name in the output folder. Use one like latents/H3."
        )


@contextmanager
def new_output_file(prefix: str, width: int, height: int, suffix: str) -> Iterator[Path]:
    """Reserves a name in ComfyUI's output folder with an empty file, numbered as stock save nodes do it."""
    check_prefix(prefix)
    named = with_date(prefix).replace("\\", "/")  # as on Windows, so that a workflow does the same everywhere
    if named.rpartition("/")[2] in ("", "."):  # only a folder
        named += f"/{_USUAL_NAME}"
    try:
        folder, name, counter, *_ = folder_paths.get_save_image_path(
            named, folder_paths.get_output_directory(), width, height
        )
        # ComfyUI's counter misses names that the drive takes for the same, and another server's next file.
        for number in count(counter):
            path = Path(folder) / f"{name}_{number:05}_{suffix}"
            if not path.with_suffix("").exists():  # the folder for numbered frames
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)
                    break
    except OSError as error:
        raise H3Error(f"Cannot write to {prefix!r} in ComfyUI's output folder: {error.strerror}.") from None
    try:
        yield path
    finally:
        with suppress(OSError):
            if not path.stat().st_size:
                path.unlink()


def output_name(path: Path) -> str:
    """Returns the name, output/…, by which notes and `latents_files` call a file of the output folder."""
    return f"output/{path.relative_to(folder_paths.get_output_directory()).as_posix()}"


def as_output(file: Path) -> dict[str, str]:
    """Describes a file of the output folder as the canvas needs it, to show or play it."""
    subfolder = file.parent.relative_to(Path(folder_paths.get_output_directory()).absolute())
    return {"filename": file.name, "subfolder": subfolder.as_posix(), "type": "output"}


def latents_files() -> dict[str, Path]:
    roots = {"input": folder_paths.get_input_directory(), "output": folder_paths.get_output_directory()}
    found = {}
    for kind, root in roots.items():
        for folder, _, names in os.walk(root):
            # Before any `Path` is made, since outputs can be many.
            likely = (name for name in names if name.lower().endswith((LATENTS_SUFFIX, ".safetensors")))
            for path in filter(_is_listed, (Path(folder, name) for name in likely)):
                found[f"{kind}/{path.relative_to(root).as_posix()}"] = path
    return dict(sorted(found.items()))


def _is_listed(path: Path) -> bool:
    """Says whether to list a file as latents. A damaged .h3latent is listed, so that loading it says why."""
    return path.suffix.lower() == LATENTS_SUFFIX or _holds_latents(path, path_identity(path, file_stamp))


@lru_cache(maxsize=4096)
def _holds_latents(path: Path, stamp: str) -> bool:
    return holds_latents(path)


def find_latents(name: str) -> Path:
    if name not in (files := latents_files()):
        raise H3Error(
            f"{name!r} is not a latents file in ComfyUI's input or output folder. Pick one from the list."
        )
    return files[name]
