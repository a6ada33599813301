"""How a clip is sampled: the user's options, a run's settings, and the noise levels of its steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from ..base.options import Options, option, options_of
from ..base.reporting import H3Error
from .solvers import DEFAULT_SOLVER, SOLVERS

DEFAULT_STEPS = 20
MAX_STEPS = 1000
MAX_SEED = 2**64 - 1
DEFAULT_SPACING = "model"
_COSINE_SHIFT = 2 / 3  # the model's shifts of 12 and 3 then act as 8 and 2

MIN_SHIFT, MAX_SHIFT = 0.01, 100.0
DENOISE = {"range": (0.01, 1), "title": "denoise strength"}  # of each task's `denoise` option

EXACT, INT8, SPARSE = ATTENTIONS = "exact", "int8", "sparse"
DENSE = "dense"  # exact attention even where `EXACT` is the model's own: FastH3's, or what its file names
VSA = "vsa"  # that attention, in a clip's settings
HINTED = "from_file"  # the attention that the model's file names for each block, in a clip's settings
AUTO, MERGED = "auto", "merged"


class Sigmas(NamedTuple):
    """The video's and the audio's noise level: 1 is pure noise, 0 is clean. The DiT's timestep is 1 − σ."""

    video: float
    audio: float


class Shifts(NamedTuple):
    video: float = 12.0
    audio: float = 3.0


def check_steps(steps: int) -> None:
    if not 1 <= steps <= MAX_STEPS:
        raise H3Error(f"{steps} steps is out of range: use 1 to {MAX_STEPS}; {DEFAULT_STEPS} is usual.")


def check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise H3Error(f"A seed of {seed} is out of range: use 0 to {MAX_SEED}.")


def shifted(level: float, shift: float) -> float:
    return 1.0 if level == 1 else shift * level / (shift * level + 1 - level)  # rounding would miss pure noise


def _cosine(done: float) -> float:
    return shifted((1 + math.cos(math.pi * done)) / 2, _COSINE_SHIFT)


# From the fraction of the steps done to the fraction of the way left, before the streams' shifts.
# Both streams take the same fraction, so any spacing keeps to the pairs of levels the model was trained on.
SPACINGS: dict[str, Callable[[float], float]] = {DEFAULT_SPACING: lambda done: 1 - done, "cosine": _cosine}


def sigma_schedule(
    steps: int, shifts: Shifts, spacing: str = DEFAULT_SPACING, denoise: float = 1.0
) -> list[Sigmas]:
    """Returns the `steps` + 1 noise levels of a sampling run, over the last `denoise` of the way."""
    check_steps(steps)
    remaining = [denoise * SPACINGS[spacing](step / steps) for step in range(steps + 1)]
    return [Sigmas(*(shifted(level, shift) for shift in shifts)) for level in remaining]


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """The options of every task that samples, and of H3 Sampler.

    Add a new one at the end, since workflows hold values by their place. A job reads it from its `sampler`.
    """

    seed: int = option(
        0,
        "picks the noise, alike on the canvas, on the command line and in Python",
        range=(0, MAX_SEED),
        check=check_seed,
    )
    steps: int | None = option(
        None,
        f"model forwards: by default a turbo LoRA's or FastH3's own number, else {DEFAULT_STEPS}",
        range=(1, MAX_STEPS),
        check=check_steps,
    )
    solver: str = option(
        DEFAULT_SOLVER,
        "euler is the reference's, and adams aims at the same clip in fewer steps",
        choices=SOLVERS,
    )
    spacing: str = option(
        DEFAULT_SPACING,
        "where the steps fall: keep model with a turbo LoRA; cosine suits adams",
        choices=SPACINGS,
    )
    low_memory: bool = option(
        False, "slower, in the least memory; on by itself when memory runs out", decides=False
    )
    allow_hybrid: bool = option(False, "use FL2VA weights with references, or Ref2VA without", decides=False)
    attention: str = option(
        EXACT,
        "int8 is faster and sparse the fastest, and both are approximate and for GPUs; FastH3 runs its own "
        "sparse attention unless this is dense or int8",
        choices=(*ATTENTIONS, DENSE),
    )
    lora_mode: str = option(
        AUTO,
        "LoRAs merged into int8 weights are faster; auto merges them when the attention is int8 or sparse",
        choices=(AUTO, EXACT, MERGED),
        title="LoRA mode",
    )

    @property
    def is_approximate(self) -> bool:
        return self.attention in (INT8, SPARSE)

    @property
    def wants_merging(self) -> bool:
        """Whether to merge the LoRAs into the weights. `auto` keeps an exact render exact."""
        return self.lora_mode == MERGED or (self.lora_mode == AUTO and self.is_approximate)


@dataclass(frozen=True)
class SamplerSettings(SamplingOptions):
    """The settings of one sampling run: the options, with what they left to the model filled in."""

    steps: int = option(DEFAULT_STEPS, "model forwards, whatever `denoise` is", check=check_steps)
    _: KW_ONLY
    shifts: Shifts = field(default_factory=Shifts)
    denoise: float = option(
        1.0, "1 makes a new clip; less keeps the latent's picture, as after H3 Refine", **DENOISE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shifts", Shifts(*map(float, self.shifts)))
        for stream, shift in self.shifts._asdict().items():
            if not MIN_SHIFT <= shift <= MAX_SHIFT:
                raise H3Error(f"The {stream} shift is {shift:g}: use {MIN_SHIFT:g} to {MAX_SHIFT:g}.")

    @classmethod
    def of(cls, options: Mapping[str, Any], usual_steps: int, shifts: Shifts) -> "SamplerSettings":
        """Builds the settings from a user's options, and from the steps and shifts that suit the model."""
        return cls.among({**options, "steps": options.get("steps") or usual_steps, "shifts": shifts})

    def schedule(self) -> list[Sigmas]:
        return sigma_schedule(self.steps, self.shifts, self.spacing, self.denoise)

    def of_pass(self, number: int) -> "SamplerSettings":
        """Returns the settings of a render's later pass, with its own seed: the same noise would repeat."""
        return replace(self, seed=(self.seed + number) % (MAX_SEED + 1))

    def record(self) -> dict[str, Any]:
        """Returns the sampling settings that decide a clip as JSON values, the way its files hold them."""
        deciding = [name for name, declared in options_of(type(self)).items() if declared.decides]
        return {name: getattr(self, name) for name in deciding} | {"shifts": list(self.shifts)}
