"""The host's folders: where renders resume from, and where latents files come from and go to."""

import os
from pathlib import Path, PureWindowsPath

import folder_paths
from comfy.cli_args import args

from ...h3.base.errors import H3Error
from ...h3.base.progress import Note
from ...h3.pipeline.store import Store

LATENTS_SUFFIX = ".h3latent"


def own_folder() -> Path:
    """The pack's lasting folder. The host empties its temporary one when it starts."""
    return Path(folder_paths.get_system_user_directory("h3pack"))


def open_store(note: Note) -> Store:
    return Store(own_folder() / "kept", note)


def wants_metadata() -> bool:
    """Whether saved files may carry the prompt and settings."""
    return not args.disable_metadata


def check_prefix(prefix: str) -> None:
    as_path = PureWindowsPath(prefix)  # the stricter reading, so that a workflow acts alike everywhere
    if (
        not as_path.name
        or as_path.anchor
        or ".." in as_path.parts
        or any(c in '<>:"|?*' or c < " " for c in prefix)
    ):
        raise H3Error(
            f"The filename_prefix {prefix!r} is not a name in the output folder. Use one like latents/H3."
        )


def new_latents_file(prefix: str, width: int, height: int) -> Path:
    check_prefix(prefix)
    try:
        folder, name, counter, *_ = folder_paths.get_save_image_path(
            prefix, folder_paths.get_output_directory(), width, height
        )
    except OSError as error:
        raise H3Error(f"Cannot write to {prefix!r} in ComfyUI's output folder: {error.strerror}.") from None
    return Path(folder) / f"{name}_{counter:05}_{LATENTS_SUFFIX}"


def latents_name(path: Path) -> str:
    """What `latents_files` calls this file of the output folder."""
    return f"output/{path.relative_to(folder_paths.get_output_directory()).as_posix()}"


def latents_files() -> dict[str, Path]:
    roots = {"input": folder_paths.get_input_directory(), "output": folder_paths.get_output_directory()}
    paths = (
        (kind, root, Path(folder, name))
        for kind, root in roots.items()
        for folder, _, names in os.walk(root)
        for name in names
        if name.lower().endswith((LATENTS_SUFFIX, ".safetensors"))  # before any `Path`: outputs can be many
    )
    return dict(sorted((f"{kind}/{path.relative_to(root).as_posix()}", path) for kind, root, path in paths))


def find_latents(name: str) -> Path:
    if name not in (files := latents_files()):
        raise H3Error(
            f"{name!r} is not a latents file in ComfyUI's input or output folder. Pick one from the list."
        )
    return files[name]
