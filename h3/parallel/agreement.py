"""What all ranks must have alike: it is either taken from the first, or checked."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoints.tensor_files import unreadable
from ..errors import H3Error
from ..job import Job
from ..keeping.identity import content_identity, digest, pack_identity
from ..latents import Condition, Latents
from ..models.dit import Text
from ..recipe import Recipe
from ..sampling import State
from .ranks import Ranks

_CONDITION_FIELDS = "video", "audio", "frame"


def check_alike(ranks: Ranks, values: Mapping[str, object], files: Mapping[str, Iterable[Path]]) -> None:
    """Both by the name that the user knows. Files may lie anywhere, and bear any date."""
    if ranks.count == 1:
        return
    contents = {name: [_content(path) for path in paths] for name, paths in files.items()}
    own = {"H3 Pack": pack_identity(), **values, **contents}
    first, *others = ranks.gather({name: digest(value) for name, value in own.items()})
    for rank, theirs in enumerate(others, start=1):
        if different := [name for name in first if theirs.get(name) != first[name]]:
            raise H3Error(
                f"Ranks 0 and {rank} differ in their {' and '.join(different)}. Give every machine the same "
                "command, the same files and the same version of H3 Pack."
            )


def send_job(ranks: Ranks, job: Job) -> None:
    if ranks.count == 1:
        return
    tensors = {**job.text._asdict(), **job.given._asdict()}
    tensors |= {"hold_sound": torch.tensor(job.hold_sound), "conditions": torch.tensor(len(job.conditions))}
    for index, condition in enumerate(job.conditions):
        for name in _CONDITION_FIELDS:
            if (value := getattr(condition, name)) is not None:
                tensors[f"{index}.{name}"] = torch.as_tensor(value)
    ranks.from_first(tensors)


def receive_job(ranks: Ranks, recipe: Recipe) -> Job:
    sent = ranks.from_first({})
    conditions = []
    for index in range(int(sent["conditions"])):
        video, audio, frame = (sent.get(f"{index}.{name}") for name in _CONDITION_FIELDS)
        conditions.append(Condition(video, audio, None if frame is None else int(frame)))
    text, given = Text(sent["states"], sent["tags"]), Latents(sent["video"], sent["audio"])
    return Job(recipe, text, conditions, given, bool(sent["hold_sound"]))


def first_state(ranks: Ranks, state: State | None) -> State | None:
    """The step that the first rank has reached."""
    if ranks.count == 1:
        return state
    tensors: dict[str, Tensor] = ranks.from_first({} if state is None else state.to_tensors())
    return State.from_tensors(tensors) if tensors else None


def _content(path: Path) -> str:
    """Of a file, its size and evenly spread samples."""
    if path.is_dir():
        return digest([_content(inner) for inner in sorted(path.glob("*.safetensors"))])
    try:
        return content_identity(path)
    except OSError as error:
        raise unreadable(path, error) from None
