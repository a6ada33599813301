"""The state that training changes, which is the LoRA and its optimiser, and the checkpoint that holds it.

A checkpoint is one safetensors file with JSON in its metadata, so that it is whole or absent.
"""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base.identity import (
    content_identity,
    digest,
    digest_with_types,
    file_identity,
    media_identity,
    path_identity,
)
from ..base.reporting import H3Error, Note
from ..base.writing import OWN_STATE, whole_file
from ..models.dit.block import MATRICES
from ..weights.lora.adapter import Update
from ..weights.lora.stack import Base
from ..weights.tensor_files import TensorFiles, as_safetensors, open_file
from .plan import derive_seed
from .settings import LoraSettings

_ADAM_EPSILON = 1e-12  # real gradients are near 4e-9, which the usual 1e-8 would swamp
_WEIGHT_DECAY = 1e-4
_MAX_GRADIENT_NORM = 1.0

REWARD_FORMAT, FINETUNING_FORMAT = "h3pack.training", "h3pack.finetuning"
_KINDS = {REWARD_FORMAT: "reward training (h3 train)", FINETUNING_FORMAT: "fine-tuning (h3 finetune)"}
VERSION = "2"
_STORED_DIGESTS = "whole", "data"
_AFRESH = "To start afresh, name another output folder (run_name on the canvas)."

# What a run is, by the names that the user knows, as JSON values.
Identity = dict[str, Any]
# The metrics of each finished iteration.
History = list[dict[str, float]]


class Learner:
    """The LoRA in training, and its optimiser. It allocates all at once, so the rest can go to the model."""

    def __init__(self, dit: nn.Module, settings: LoraSettings, device: torch.device) -> None:
        """Creates a fresh LoRA, which changes nothing yet. Only the shapes of `dit` are read."""
        self.adapter: dict[str, Update] = {}
        self.weights: dict[str, Tensor] = {}
        for layer, (outputs, inputs) in Base.of(dit).shapes.items():
            if layer.startswith("blocks.") and layer.endswith(MATRICES):
                generator = torch.Generator("cpu").manual_seed(derive_seed(settings.seed, layer))
                down = (2 * torch.rand(settings.rank, inputs, generator=generator) - 1) / math.sqrt(inputs)
                down, up = (t.to(device).requires_grad_() for t in (down, torch.zeros(outputs, settings.rank)))
                self.adapter[layer] = Update(down, up, settings.LORA_SCALE)
                self.weights |= {f"{layer}.down": down, f"{layer}.up": up}
        self._optimiser = torch.optim.AdamW(
            self.weights.values(), settings.learning_rate, eps=_ADAM_EPSILON, weight_decay=_WEIGHT_DECAY
        )
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._optimiser.state[weight] = {"step": torch.tensor(0.0), **moments}

    def gradients(self) -> list[Tensor]:
        """Returns the LoRA's gradients: its own tensors, not copies."""
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def step(self) -> float:
        """Takes an optimiser step with the gradients gathered so far, and returns their norm."""
        norm = nn.utils.clip_grad_norm_(self.weights.values(), _MAX_GRADIENT_NORM).item()
        if not math.isfinite(norm):
            raise H3Error(
                "The LoRA's gradient is NaN or infinite, so training stopped before applying it. "
                "Lower the learning rate."
            )
        self._optimiser.step()
        self._optimiser.zero_grad(set_to_none=False)
        return norm

    def state(self) -> dict[str, Tensor]:
        """Returns the LoRA's weights and optimiser state, for a checkpoint: its own tensors, not copies."""
        tensors = {}
        for name, weight in self.weights.items():
            tensors[name] = weight.detach()
            tensors |= {f"{name}.{kind}": value for kind, value in self._optimiser.state[weight].items()}
        return tensors

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])


def file_identities(inputs: dict[str, object]) -> Identity:
    """Hashes a training run's input files, so that a resumed run can tell whether they changed.

    `data` hashes samples of their bytes, and the dataset's `whole` all of them. Version 1 had `content` for
    `data`, or only `digest`, with their place and time.
    """
    identities = {}
    for name, value in inputs.items():
        data = _hashed(value, content_identity)
        placed = digest_with_types(_hashed(value, file_identity))
        identities[name] = {"data": digest(data), "content": digest_with_types(data), "digest": placed}
        if name == "dataset":
            identities[name] = {"whole": digest(_hashed(value, media_identity)), **identities[name]}
    return identities


def _hashed(value: object, of_file: Callable[[Path], str]) -> object:
    """Replaces each path in nested lists and tuples with the digest of its file or folder."""
    if isinstance(value, list | tuple):
        items = [_hashed(item, of_file) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return path_identity(value, of_file) if isinstance(value, Path) else value


def save_checkpoint(
    path: Path, format: str, learner: Learner, identity: Identity, history: History, is_finished: bool
) -> None:
    tensors = learner.state()
    stored = dict(identity)
    for name, value in identity.items():
        if isinstance(value, dict):
            stored[name] = {method: value[method] for method in _STORED_DIGESTS if method in value}
    run = json.dumps({"identity": stored, "history": history})
    metadata = {"format": format, "format_version": VERSION, "run": run, "checksum": digest(run, tensors)}
    with whole_file(path, OWN_STATE) as file:
        file.write(as_safetensors(tensors, metadata | {"finished": json.dumps(is_finished)}))


def was_finished(path: Path) -> bool:
    """Says whether a checkpoint's run had reached its last iteration. One that does not tell may have."""
    return open_file(path).metadata.get("finished") != "false"


def check_checkpoint(path: Path, format: str, identity: Identity, allow_changes: bool) -> None:
    """Refuses the checkpoint of another run from its header alone."""
    stored, changes, has_other_rank = _open(path, format), "", False
    with suppress(ValueError, LookupError, TypeError, StopIteration):  # damage, which the checksum will show
        changes = _changes(stored, identity)
        has_other_rank = bool(_changes(stored, {"rank": identity["rank"]}))
    if has_other_rank:
        raise _another_shape(path, changes)
    if changes and not allow_changes:
        raise _another_run(path, changes)


def restore_checkpoint(
    path: Path, format: str, learner: Learner, identity: Identity, allow_changes: bool, note: Note
) -> History:
    stored = _open(path, format)
    tensors = stored.read_all()
    if stored.metadata.get("checksum") != digest(stored.metadata.get("run"), tensors):
        raise H3Error(f"The checkpoint {path} is damaged: its checksum is wrong. Restore a copy. {_AFRESH}")

    changes = _changes(stored, identity)
    if {n: t.shape for n, t in tensors.items()} != {n: t.shape for n, t in learner.state().items()}:
        raise _another_shape(path, changes)
    if changes and not allow_changes:
        raise _another_run(path, changes)
    if changes:
        note(f"Going on although {changes}.")
    learner.restore(tensors)
    return json.loads(stored.metadata["run"])["history"]


def _open(path: Path, format: str) -> TensorFiles:
    try:
        stored = open_file(path)
    except H3Error:
        raise H3Error(
            f"The checkpoint {path} is damaged or cannot be read. Restore a copy. {_AFRESH}"
        ) from None
    found = stored.metadata.get("format"), stored.metadata.get("format_version")
    if found[0] in _KINDS and found[0] != format:
        raise H3Error(f"{path.parent} holds a run of {_KINDS[found[0]]}. {_AFRESH}")
    if found not in ((format, "1"), (format, VERSION)):
        raise H3Error(
            f"{path} has format {found[0]}, version {found[1]}, and this H3 Pack reads {format}, version "
            f"{VERSION}. Update the pack. {_AFRESH}"
        )
    return stored


def _another_shape(path: Path, changes: str) -> H3Error:
    return H3Error(f"{path.parent} holds a LoRA of another shape: {changes}. {_AFRESH}")


def _another_run(path: Path, changes: str) -> H3Error:
    return H3Error(
        f"{path.parent} holds another run: {changes}. {_AFRESH} To go on from it all the same, set "
        "allow_changes (--allow-changes on the command line)."
    )


def _changes(stored: TensorFiles, identity: Identity) -> str:
    was = identity | json.loads(stored.metadata["run"])["identity"]  # a setting that came later is no change
    return ", ".join(filter(None, (_change(name, was[name], now) for name, now in identity.items())))


def _change(name: str, was: Any, now: Any) -> str | None:
    title = name.replace("_", " ")
    if not isinstance(now, dict):
        return None if was == now else f"{title} was {was} and is now {now}"
    method = next(method for method in now if method in was)  # the best that the checkpoint has
    if was[method] == now[method]:
        return None
    return f"the {title} changed or moved" if method == "digest" else f"the {title} changed"
