"""The releases of FastH3, and the sampling that ComfyUI's templates give each."""

import re
from pathlib import Path
from typing import NamedTuple

from ..diffusion.schedule import Shifts
from .partition import Partition, PartitionSigns


class FastH3(NamedTuple):
    name: str
    steps: int
    shifts: Shifts
    dense_fraction: float  # of the schedule, before its sparse attention starts

    def __str__(self) -> str:
        video, audio = self.shifts
        return f"{self.name}, made for {self.steps} steps with shifts {video:g} / {audio:g}"


V2 = FastH3("FastH3 v2", 8, Shifts(10.0, 3.0), 0.2)
OMNIREF = FastH3("FastH3 OmniRef", 8, Shifts(), 0.0)
PREVIEW = FastH3("FastH3 Preview", 4, Shifts(), 0.0)
FROM_LORA = PREVIEW._replace(name="FastH3 from a LoRA")  # a base model with the gates that a LoRA brings


def tell_fast_h3(path: Path | None, step_heads: int, partition: PartitionSigns) -> FastH3:
    """Tells which release of FastH3, the sparse-attention model, a checkpoint is.

    Only OmniRef has an output layer for each step, or serves references.
    """
    if step_heads > 1 or partition.known is Partition.REF2VA:
        return OMNIREF
    if path is None:
        return V2
    name = path.absolute().parent.name if path.is_dir() else path.name
    return PREVIEW if re.search(r"(?<![0-9])4[-_]?step", name.lower()) else V2
