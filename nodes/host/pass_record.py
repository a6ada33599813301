"""Records the files behind ComfyUI's models, so that a clip from the canvas can be made again elsewhere."""

from pathlib import Path
from typing import Any

from ...h3.pipeline.remake.record import Entry, weights_entry
from ...h3.weights.kinds import Kind


def loaded_from(holder: Any) -> Path | None:
    """Returns the file or folder of a CLIP or a VAE, as its patcher would load it again."""
    loading = getattr(getattr(holder, "patcher", None), "cached_patcher_init", None)
    for argument in loading[1] if loading else ():
        if hasattr(argument, "weights"):  # one of our parts
            return argument.weights.path
        path = argument[0] if isinstance(argument, list) and argument else argument
        if isinstance(path, str):
            return Path(path)
    return None


def weights_of(holders: dict[Kind, Any]) -> dict[Kind, Entry]:
    """Records each of these CLIPs and VAEs whose file is known."""
    paths = {kind: loaded_from(holder) for kind, holder in holders.items()}
    return {kind: weights_entry(kind, path) for kind, path in paths.items() if path is not None}
