"""Telling H3's two DiTs, FL2VA and Ref2VA, apart.

They have the same tensors, and the wrong one draws a grid over the picture.
"""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import torch
from torch import Tensor

from ..base.reporting import H3Error
from .header_limits import parse_json


class Partition(Enum):
    FL2VA = "fl2va"
    REF2VA = "ref2va"

    def __str__(self) -> str:
        return "FL2VA" if self is Partition.FL2VA else "Ref2VA"

    @classmethod
    def serving(cls, has_references: bool) -> "Partition":
        return cls.REF2VA if has_references else cls.FL2VA


# SHA-256 of the bytes of the released pruned files' adaln_t_table.
TABLE_HASHES = {
    "ac8727cdec52137c73878d004de5bd2a0e19227e8311e29ab3b68f328310e34e": Partition.FL2VA,
    "c02a6c11888297688c1e6278185ea1f947023acfc69f9003bbcdcec9a229a8e7": Partition.REF2VA,
}
_DIFFUSERS_FOLDERS = {"transformer": Partition.FL2VA, "transformer_ref": Partition.REF2VA}
_FAST_H3_NAMES = {r"fasth3.*omni": Partition.REF2VA, r"fasth3(?!.*(omni|ref)).*(v2|preview)": Partition.FL2VA}


@dataclass(frozen=True)
class PartitionSigns:
    model: str  # what messages call the weights
    signs: tuple[tuple[str, Partition], ...] = ()  # where each was found, and what it says; the surest first
    needs_references: bool = True  # if it is Ref2VA. FastH3 OmniRef also works without

    @property
    def known(self) -> Partition | None:
        """Which variant the model is, FL2VA or Ref2VA, or None where there is no sign or two disagree."""
        said = {partition for _, partition in self.signs}
        return said.pop() if len(said) == 1 else None

    def __str__(self) -> str:
        return ", ".join(f"its {source} says {partition}" for source, partition in self.signs)


def tell_partition(
    path: Path | None = None, table: Tensor | None = None, metadata: Mapping[str, str] | None = None
) -> PartitionSigns:
    """Gathers the signs of whether a DiT is FL2VA or Ref2VA from its path, `adaln_t_table` and metadata."""
    signs = []
    of_folder = _of_folder(path.absolute()) if path is not None and path.is_dir() else None
    if of_folder:
        signs.append(("folder", of_folder))
    if table is not None and not table.is_meta:
        digest = hashlib.sha256(table.detach().to("cpu", torch.float32).numpy().tobytes()).hexdigest()
        if digest in TABLE_HASHES:
            signs.append(("time table", TABLE_HASHES[digest]))
    if metadata and metadata.get("source") == "transformer_ref":
        signs.append(("metadata", Partition.REF2VA))
    if path is None:
        return PartitionSigns("This model", tuple(signs))
    release = fast_h3_by_name(path)
    signs += [("name", each) for each in Partition if each.value in path.name.lower() or each is release]
    return PartitionSigns(str(path), tuple(signs), needs_references=release is not Partition.REF2VA)


def fast_h3_by_name(path: Path) -> Partition | None:
    """Returns the partition of a file named as a FastH3 release, whose names say neither FL2VA nor Ref2VA."""
    return next((part for name, part in _FAST_H3_NAMES.items() if re.search(name, path.name.lower())), None)


def check_partition(signs: PartitionSigns, has_references: bool, allow_hybrid: bool = False) -> list[str]:
    """Refuses a model known to be the wrong variant, FL2VA or Ref2VA, for the shot.

    Returns notes for the user.
    """
    needed = Partition.serving(has_references)
    if signs.known is needed:
        return []
    need = f"a shot {'with' if has_references else 'without'} references needs {needed}"
    if signs.known is None:
        reason = signs if signs.signs else "nothing in it tells"
        return [f"{signs.model} may be FL2VA or Ref2VA ({reason}); {need}. The wrong one gives a grid pattern."]
    if signs.known is Partition.REF2VA and not signs.needs_references:
        return [f"{signs.model} was made for references. It works without, but FastH3 v2 does that better."]
    problem = f"{signs.model} is {signs.known} ({signs}), but {need}."
    if allow_hybrid:
        return [f"{problem} Using it as a hybrid, as asked."]
    raise H3Error(
        f"{problem} Load the {needed} weights. If these are a hybrid that serves both, set allow_hybrid "
        "(--allow-hybrid on the command line)."
    )


def _of_folder(folder: Path) -> Partition | None:
    # Only the original layout has this entry, and a partial download may lack the file.
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = parse_json((folder.parent / "model_index.json").read_bytes())
        return Partition(index["_minimax_h3"]["partition"])
    parent = folder.parent.name.lower()
    is_alone = not (folder.parent / "transformer_ref").exists()
    if folder.name == "transformer" and is_alone and Partition.REF2VA.value in parent:
        # The original layout calls both DiTs `transformer`, and so do copies of one that were published alone.
        return Partition.REF2VA if parent == Partition.REF2VA.value else None
    return _DIFFUSERS_FOLDERS.get(folder.name)
