"""The weights in the host's model folders, under the names that the loader offers."""

from pathlib import Path

import folder_paths

from ...h3.checkpoints.tiny import ensure_tiny
from ...h3.errors import H3Error

TINY = "tiny test model (random weights: makes noise)"


def checkpoint_folders() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for root in map(Path, folder_paths.get_folder_paths("diffusers")):
        for part in sorted([*root.glob("*/transformer"), *root.glob("*/*/transformer")]):
            found.setdefault(part.parent.relative_to(root).as_posix(), part.parent)
    return found


def find_checkpoint(name: str) -> Path:
    if name == TINY:
        return ensure_tiny(Path(folder_paths.get_system_user_directory("h3pack")) / "tiny")
    if name not in (folders := checkpoint_folders()):
        raise H3Error(f"{name!r} is not in ComfyUI's models/diffusers folder. Pick a model from the list.")
    return folders[name]
