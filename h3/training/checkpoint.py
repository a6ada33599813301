"""Saving and restoring a training run's checkpoint.

It is one safetensors file with JSON in its metadata, so that it is whole or absent.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..base.errors import H3Error
from ..base.files import whole_file
from ..base.identity import content_identity, digest, path_identity
from ..base.progress import Note
from ..weights.tensor_files import as_safetensors, open_file
from .learner import Learner

REWARD_FORMAT, FINETUNING_FORMAT = "h3pack.training", "h3pack.finetuning"
_KINDS = {REWARD_FORMAT: "reward training (h3 train)", FINETUNING_FORMAT: "fine-tuning (h3 finetune)"}
VERSION = "1"

# What a run is, by the names that the user knows, as JSON values.
Identity = dict[str, Any]
# The metrics of each finished iteration.
History = list[dict[str, float]]
# Gives a file's or a folder's digest.
OfPath = Callable[[Path], str]


def file_identities(describe: Callable[[OfPath], dict[str, object]]) -> Identity:
    """Hashes a training run's input files, so that a resumed run can tell whether they changed.

    `content` hashes only their bytes. `digest`, which the first release stored, also hashes place and time.
    """
    placed, contents = describe(path_identity), describe(partial(path_identity, of_file=content_identity))
    return {name: {"digest": digest(placed[name]), "content": digest(contents[name])} for name in placed}


def save_checkpoint(path: Path, format: str, learner: Learner, identity: Identity, history: History) -> None:
    tensors = learner.state()
    run = json.dumps({"identity": identity, "history": history})
    metadata = {"format": format, "format_version": VERSION, "run": run, "checksum": digest(run, tensors)}
    with whole_file(path) as file:
        file.write(as_safetensors(tensors, metadata))


def restore_checkpoint(
    path: Path, format: str, learner: Learner, identity: Identity, allow_changes: bool, note: Note
) -> History:
    afresh = "To start afresh, name another output folder (run_name on the canvas)."
    try:
        stored = open_file(path)
    except H3Error:
        raise H3Error(f"The checkpoint {path} is damaged or cannot be read. Restore a copy. {afresh}") from None
    found = stored.metadata.get("format"), stored.metadata.get("format_version")
    if found[0] in _KINDS and found[0] != format:
        raise H3Error(f"{path.parent} holds a run of {_KINDS[found[0]]}. {afresh}")
    if found != (format, VERSION):
        raise H3Error(
            f"{path} has format {found[0]}, version {found[1]}, and this H3 Pack reads {format}, version "
            f"{VERSION}. Update the pack. {afresh}"
        )
    tensors = stored.read_all()
    if stored.metadata.get("checksum") != digest(stored.metadata.get("run"), tensors):
        raise H3Error(f"The checkpoint {path} is damaged: its checksum is wrong. Restore a copy. {afresh}")

    run = json.loads(stored.metadata["run"])
    was = identity | run["identity"]  # a setting that came later is no change
    changes = ", ".join(filter(None, (_change(name, was[name], now) for name, now in identity.items())))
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


def _change(name: str, was: Any, now: Any) -> str | None:
    title = name.replace("_", " ")
    if not isinstance(now, dict):
        return None if was == now else f"{title} was {was} and is now {now}"
    if "content" in was:
        return None if was["content"] == now["content"] else f"the {title} changed"
    return None if was["digest"] == now["digest"] else f"the {title} changed or moved"
