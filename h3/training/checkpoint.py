"""A run's checkpoint: one safetensors file with JSON in its metadata, so that it is whole or absent."""

import json
from pathlib import Path
from typing import Any

from ..base.errors import H3Error
from ..base.files import whole_file
from ..base.identity import digest
from ..base.progress import Note
from ..weights.tensor_files import as_safetensors, open_file
from .learner import Learner

FORMAT = "h3pack.training"
VERSION = "1"

# What a run is, by the names that the user knows, as JSON values.
Identity = dict[str, Any]
# The metrics of each finished iteration.
History = list[dict[str, float]]


def save_checkpoint(path: Path, learner: Learner, identity: Identity, history: History) -> None:
    tensors = learner.state()
    run = json.dumps({"identity": identity, "history": history})
    metadata = {"format": FORMAT, "format_version": VERSION, "run": run, "checksum": digest(run, tensors)}
    with whole_file(path) as file:
        file.write(as_safetensors(tensors, metadata))


def restore_checkpoint(
    path: Path, learner: Learner, identity: Identity, allow_changes: bool, note: Note
) -> History:
    afresh = "To start afresh, name another output folder."
    try:
        stored = open_file(path)
    except H3Error:
        raise H3Error(f"The checkpoint {path} is damaged or cannot be read. Restore a copy. {afresh}") from None
    found = stored.metadata.get("format"), stored.metadata.get("format_version")
    if found != (FORMAT, VERSION):
        raise H3Error(
            f"{path} has format {found[0]}, version {found[1]}, and this H3 Pack reads {FORMAT}, version "
            f"{VERSION}. Update the pack. {afresh}"
        )
    tensors = stored.read_all()
    if stored.metadata.get("checksum") != digest(stored.metadata.get("run"), tensors):
        raise H3Error(f"The checkpoint {path} is damaged: its checksum is wrong. Restore a copy. {afresh}")

    run = json.loads(stored.metadata["run"])
    was = identity | run["identity"]  # a setting that came later is no change
    changes = ", ".join(_change(name, was[name], now) for name, now in identity.items() if was[name] != now)
    if {n: t.shape for n, t in tensors.items()} != {n: t.shape for n, t in learner.state().items()}:
        raise H3Error(f"{path.parent} holds a LoRA of another shape: {changes}. {afresh}")
    if changes and not allow_changes:
        raise H3Error(
            f"{path.parent} holds another run: {changes}. {afresh} To go on from it all the same, set "
            "allow_changes (--allow-changes on the command line)."
        )
    if changes:
        note(f"Going on although {changes}.")
    learner.restore(tensors)
    return run["history"]


def _change(name: str, was: Any, now: Any) -> str:
    title = name.replace("_", " ")
    return f"the {title} changed or moved" if isinstance(now, dict) else f"{title} was {was} and is now {now}"
