"""The published turbo LoRAs, and the sampling that each was distilled for.

Nothing inside these files says so, which leaves their names.
"""

import re
from pathlib import Path
from typing import NamedTuple

from ...diffusion.schedule import Shifts

_LIGHTX2V = re.compile(r"(fl2|ref2)va?_(lightx2v_)?turbo_(?P<steps>[1-9][0-9]?)step_v[0-9]")
_LARRYVRH = re.compile(r"minimax_h3_turbo_((?P<steps>[1-9][0-9]?)step|v[0-9]+_step[0-9]+)")
_PER_STEP_HEADS = re.compile(r"(fl2|ref2)va[-_]acc[-_](?P<steps>[1-9][0-9]?)step")  # alibaba-pai's
_LARRYVRH_STEPS = 6  # its author gives 4 to 8
_SHIFTS_768P = Shifts(video=6.0)
_ALPHAS = {
    "fl2v_turbo_4step_v0.1": 8.0,
    "fl2v_turbo_8step_v1.0": 8.0,
    "fl2v_turbo_4step_v1.0_768p": 128.0,
}
# Only the files as published: others' conversions and resizings have the alpha in their weights.
_PUBLISHED = re.compile(r"(minimax_h3_)?(?P<release>.*?)(_bf16)?( ?\([0-9]+\))?")


class Turbo(NamedTuple):
    steps: int
    shifts: Shifts

    def __str__(self) -> str:
        return f"{self.steps} steps with shifts {self.shifts.video:g} / {self.shifts.audio:g}"


def known_turbo(path: Path) -> Turbo | None:
    name = path.stem.lower()
    if found := _LIGHTX2V.search(name):
        return Turbo(int(found["steps"]), _SHIFTS_768P if "_768p" in name else Shifts())
    if found := _LARRYVRH.search(name) or _PER_STEP_HEADS.search(name):
        return Turbo(int(found["steps"] or _LARRYVRH_STEPS), Shifts())
    return None


def published_alpha(path: Path) -> float | None:
    """Returns the known alpha of a published turbo LoRA in the PEFT dialect, which not all of them record."""
    found = _PUBLISHED.fullmatch(path.stem.lower())
    return _ALPHAS.get(found["release"]) if found else None


def disagreement(name: str, turbo: Turbo, earlier: Turbo | None) -> list[str]:
    """Returns a note if a turbo LoRA overrules an earlier one's settings, since the last of a stack decides."""
    if earlier is None or earlier == turbo:
        return []
    return [
        f"Two turbo LoRAs disagree: {name} comes last, so its {turbo} replace the earlier {earlier}. "
        "Both still change the weights, which neither was trained for."
    ]
