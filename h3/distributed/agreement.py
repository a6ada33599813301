"""Keeping the ranks alike: what they must share is either checked, or taken from the first rank."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ..base.errors import H3Error
from ..base.identity import content_identity, digest, pack_identity
from ..diffusion.sampling import State
from ..weights.tensor_files import unreadable
from .ranks import Ranks


def check_alike(ranks: Ranks, values: Mapping[str, object], files: Mapping[str, Iterable[Path]]) -> None:
    """Refuses ranks whose values or file contents differ. The keys are the names that the user knows."""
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


def first_state(ranks: Ranks, state: State) -> State:
    """Returns the first rank's sampling state on every rank, so that all go on from the same step."""
    return state if ranks.count == 1 else State.from_tensors(ranks.from_first(state.to_tensors()))


def _content(path: Path) -> str:
    """Returns a digest of a file's size and evenly spread samples, or of those of a folder's safetensors."""
    if path.is_dir():
        return digest([_content(inner) for inner in sorted(path.glob("*.safetensors"))])
    try:
        return content_identity(path)
    except OSError as error:
        raise unreadable(path, error) from None
