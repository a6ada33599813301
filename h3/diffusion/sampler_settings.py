"""The settings of one sampling run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..base.errors import H3Error
from .schedule import (
    DEFAULT_SPACING,
    DEFAULT_STEPS,
    SPACINGS,
    Shifts,
    Sigmas,
    check_seed,
    check_steps,
    sigma_schedule,
)
from .solvers import DEFAULT_SOLVER, SOLVERS

MIN_SHIFT, MAX_SHIFT = 0.01, 100.0
MIN_DENOISE = 0.01


@dataclass(frozen=True)
class SamplerSettings:
    """The settings for sampling a clip, by default the reference's. A turbo LoRA sets `steps` and `shifts`."""

    steps: int = DEFAULT_STEPS  # forwards, whatever `denoise` is
    seed: int = 0
    shifts: Shifts = field(default_factory=Shifts)
    solver: str = DEFAULT_SOLVER
    spacing: str = DEFAULT_SPACING
    denoise: float = 1.0  # the fraction of the schedule to run; below 1 it starts from given latents

    def __post_init__(self) -> None:
        for name, value in ("steps", self.steps), ("seed", self.seed):
            if type(value) is not int:
                raise H3Error(f"The {name} setting is {value!r}; it must be a whole number.")
        check_steps(self.steps)
        check_seed(self.seed)
        for stream, shift in self.shifts._asdict().items():
            _check_range(f"{stream} shift", shift, MIN_SHIFT, MAX_SHIFT)
        check_choice("solver", self.solver, SOLVERS)
        check_choice("spacing", self.spacing, SPACINGS)
        _check_range("denoise strength", self.denoise, MIN_DENOISE, 1)

    def schedule(self) -> list[Sigmas]:
        return sigma_schedule(self.steps, self.shifts, self.spacing, self.denoise)

    def to_json(self) -> dict[str, Any]:
        """Returns the sampler settings as JSON values, the way a clip's files record them."""
        return vars(self) | {"shifts": [float(shift) for shift in self.shifts], "denoise": float(self.denoise)}

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "SamplerSettings":
        """Reads the sampler settings from a clip's record. Whatever that leaves out takes its default."""
        values = {known.name: settings[known.name] for known in fields(cls) if known.name in settings}
        shifts = values.pop("shifts", Shifts())
        if not isinstance(shifts, list | tuple) or len(shifts) != len(Shifts._fields):
            raise H3Error(f"The shifts setting is {shifts!r}; it must be two numbers, for video and audio.")
        return cls(shifts=Shifts(*shifts), **values)


def render_settings(
    prompt: str | None,
    sampler: SamplerSettings,
    model: Path | None,
    loras: Iterable[Sequence[object]],
    speed: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the record of what made a clip, with names and no paths. A LoRA is its name and its strength."""
    weights = {"model": model and model.name, "loras": list(loras)}
    return ({} if prompt is None else {"prompt": prompt}) | sampler.to_json() | weights | dict(speed)


def _check_range(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, int | float) or not low <= value <= high:
        raise H3Error(f"The {name} is {value!r}, which is out of range: use {low:g} to {high:g}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise H3Error(f"There is no {name} called {value!r}: use {' or '.join(choices)}.")
