"""How a clip is sampled: the user's options, a model's recipe, and the settings that they make together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from ..base.files import AnyPath
from ..base.options import Options, numbers, option, options_of
from ..base.reporting import H3Error, Note, no_notes
from .grids import LEAST_DENOISE, Grid, check_grid, closed, describe_grid, from_level
from .solvers import EULER, SOLVERS

DEFAULT_STEPS = 20
MAX_STEPS = 1000
MAX_SEED = 2**64 - 1
DEFAULT_SPACING = "model"
_COSINE_SHIFT = 2 / 3  # the model's shifts of 12 and 3 then act as 8 and 2

MIN_SHIFT, MAX_SHIFT = 0.01, 100.0
DENOISE = {"range": (LEAST_DENOISE, 1), "title": "denoise strength"}  # of each task's `denoise` option

EXACT, INT8, SPARSE = ATTENTIONS = "exact", "int8", "sparse"
DENSE = "dense"  # exact attention even where `EXACT` is the model's own: FastH3's, or what its file names
VSA = "vsa"  # that attention, in a clip's settings
HINTED = "from_file"  # the attention that the model's file names for each block, in a clip's settings
AUTO, MERGED = "auto", "merged"
DRAFT, FAST = PRESETS = "draft", "fast"
NO_UPSCALER = "none"


class Sigmas(NamedTuple):
    """The video's and the audio's noise level: 1 is pure noise, 0 is clean. The DiT's timestep is 1 − σ."""

    video: float
    audio: float


class Shifts(NamedTuple):
    video: float = 12.0
    audio: float = 3.0

    def __str__(self) -> str:
        return f"{self.video:g} / {self.audio:g}"


@dataclass(frozen=True)
class Recipe:
    """The sampling that a model with its LoRAs was made for. The default is H3's own."""

    name: str = field(default="H3", compare=False)  # as it reads within a sentence
    steps: int = DEFAULT_STEPS
    grid: Grid | None = None  # None for even steps
    shifts: Shifts = field(default_factory=Shifts)
    solver: str = EULER
    other_grids: tuple[Grid, ...] = ()  # that its author gives for other numbers of steps
    rounds_keyframes: bool = False  # to bfloat16, as Pika's own code does with their latents

    def __str__(self) -> str:
        kind = "steps" if self.solver == EULER else f"{self.solver} steps"
        levels = "" if self.grid is None else f" at sigmas {describe_grid(self.grid)}"
        return f"{self.steps} {kind}{levels} with shifts {self.shifts}"

    @property
    def is_few_step(self) -> bool:
        return self.steps < DEFAULT_STEPS

    @property
    def is_finishing(self) -> bool:
        """Whether these sampling settings only refine an existing clip, as the open 2K stage does."""
        return self.grid is not None and self.grid[0] < 1

    def describe(self) -> dict[str, Any]:
        """Returns a model's default sampling settings as JSON values, less a usual grid or solver."""
        values: dict[str, Any] = {"steps": self.steps, "shifts": list(self.shifts)}
        if self.grid is not None:
            values["sigmas"] = list(self.grid)
        if self.solver != EULER:
            values["solver"] = self.solver
        return values

    def check_over(self, earlier: "Recipe") -> None:
        """Refuses to stack a LoRA for refining with other few-step weights, since it includes such a LoRA."""
        if self.is_few_step and earlier.is_few_step and (self.is_finishing or earlier.is_finishing):
            finishing, other = (self, earlier) if self.is_finishing else (earlier, self)
            raise H3Error(
                f"The LoRA of {finishing.name} includes a turbo LoRA, so it cannot be stacked with "
                f"{other.name}. Use it alone on the base model, to refine a draft that was made before."
            )


# H3-Image has an output head for each of these steps. The levels are final, so nothing shifts them.
PICTURE_GRID = (1.0, 0.9675236940383911, 0.8875485062599182, 0.75, 0.5327739119529724, 0.23200887441635132, 0.0)
PICTURE_RECIPE = Recipe("H3-Image", len(PICTURE_GRID) - 1, PICTURE_GRID, Shifts(1.0, 1.0))


def check_steps(steps: int) -> None:
    if not 1 <= steps <= MAX_STEPS:
        raise H3Error(f"{steps} steps is out of range: use 1 to {MAX_STEPS}; {DEFAULT_STEPS} is usual.")


def check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise H3Error(f"A seed of {seed} is out of range: use 0 to {MAX_SEED}.")


def check_sigmas(levels: Sequence[float]) -> None:
    check_grid(levels)
    check_steps(len(closed(levels)) - 1)


def check_shifts(shifts: Sequence[float]) -> None:
    if len(shifts) != len(Shifts._fields):
        raise H3Error(
            f"shifts takes two numbers, the video's and the audio's, such as 12 3. It has {len(shifts)}."
        )
    for stream, shift in zip(Shifts._fields, shifts, strict=True):
        if not MIN_SHIFT <= shift <= MAX_SHIFT:
            raise H3Error(f"The {stream} shift is {shift:g}: use {MIN_SHIFT:g} to {MAX_SHIFT:g}.")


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
    return _shifted_grid([denoise * SPACINGS[spacing](step / steps) for step in range(steps + 1)], shifts)


def _shifted_grid(grid: Sequence[float], shifts: Shifts) -> list[Sigmas]:
    return [Sigmas(*(shifted(level, shift) for shift in shifts)) for level in grid]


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
        AUTO,
        "auto is a few-step LoRA's own, or else euler, the reference's; adams aims at the same clip in fewer "
        "steps; renoise adds fresh noise at each step, as ComfyUI's lcm does",
        choices=(AUTO, *SOLVERS),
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
        AUTO,
        "auto is a preset's, or else exact; int8 is faster and sparse the fastest, and both are approximate "
        "and for GPUs; FastH3 runs its own sparse attention unless this is dense or int8",
        choices=(AUTO, *ATTENTIONS, DENSE),
    )
    lora_mode: str = option(
        AUTO,
        "LoRAs merged into int8 weights are faster; auto merges them when the attention is int8 or sparse",
        choices=(AUTO, EXACT, MERGED),
        title="LoRA mode",
    )
    sigmas: Sequence[float] | str | None = option(
        None,
        "each step's noise level before the shifts, such as 1,0.75,0.5,0.25,0, in place of steps and spacing; "
        "by default a few-step LoRA's own",
        kind=tuple,
        metavar="Q,Q,...",
        check=check_sigmas,
    )
    shifts: Sequence[float] | str | None = option(
        None,
        "how far the video's and the audio's steps lean towards noise, such as 12 3; by default the model's or "
        "a few-step LoRA's own",
        kind=tuple,
        metavar="VIDEO AUDIO",
        check=check_shifts,
    )
    low_res_steps: int | None = option(
        None,
        "how many of the first steps run at half the sides, such as 6 of 8, which is approximate and much "
        "faster; by default a preset's, or else none",
        range=(0, MAX_STEPS),
        title="low_res_steps",
    )
    upscaler: AnyPath = option(
        AUTO,
        "the latent upscaler that enlarges a clip: auto is the one in latent_upscale_models, and none goes "
        "through pixels",
        kind=str,
        metavar="F",
        decides=False,  # its name is recorded where it is used
    )

    @property
    def given_grid(self) -> Grid | None:
        """The noise levels that the user gave as `sigmas`, completed with the final 0."""
        return None if self.sigmas is None else closed(numbers("sigmas", self.sigmas))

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
    solver: str = option(EULER, "how each step moves", choices=SOLVERS)
    sigmas: Grid | None = option(
        None, "the whole grid, if `spacing` does not give it", kind=tuple, check=check_sigmas
    )
    attention: str = option(EXACT, "how the rows read each other", choices=(*ATTENTIONS, DENSE))
    preset: str | None = option(None, "the preset that chose some of these", choices=PRESETS)
    shifts: Shifts = option(Shifts(), "the video's and the audio's", kind=tuple, check=check_shifts)
    denoise: float = option(
        1.0, "1 makes a new clip, or means 0.2 after H3 Refine; less keeps the latent's picture", **DENOISE
    )
    rounds_keyframes: bool = False  # the recipe's alone, so it is no option

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shifts", Shifts(*self.shifts))
        object.__setattr__(self, "low_res_steps", self.low_res_steps or None)
        if self.low_res_steps is not None and self.low_res_steps >= self.steps:
            raise H3Error(
                f"low_res_steps is {self.low_res_steps}, which leaves none of the {self.steps} steps for the "
                f"full size. Use {self.steps * 3 // 4}, or fewer."
            )
        if self.sigmas is None:
            return
        if self.steps != len(self.sigmas) - 1:
            raise H3Error(
                f"steps is {self.steps}, but the sigmas {describe_grid(self.sigmas)} make "
                f"{len(self.sigmas) - 1}. Give only one of the two."
            )
        if self.denoise != self.sigmas[0]:
            raise H3Error(
                f"denoise is {self.denoise:g}, but sigmas start at {self.sigmas[0]:g}, which is the strength. "
                "Give only one of the two."
            )
        if self.spacing != DEFAULT_SPACING:
            raise H3Error("sigmas and spacing both say where the steps fall. Give only one of the two.")

    @classmethod
    def of(
        cls, options: Mapping[str, Any], recipe: Recipe, note: Note = no_notes, usual_denoise: float = 1.0
    ) -> "SamplerSettings":
        """Builds the settings from a user's options, and takes what they leave open from the model's recipe.

        A `denoise` of 1 or None is open: a grid that starts lower sets it, or else the task's `usual_denoise`.
        """
        asked = SamplingOptions.among(options)
        denoise = 1.0
        if options.get("denoise") is not None:
            denoise = options_of(cls)["denoise"].checked(options["denoise"])
        grids = _whole_grids(asked, recipe)
        if denoise == 1 and not (grids and grids[0][0] < 1):
            denoise = usual_denoise
        if denoise < 1 and (asked.sigmas is None or grids[0][0] == 1):
            grids = [from_level(grid, denoise) for grid in grids]

        grid = grids[0] if grids else None
        if grid is not None and asked.sigmas is None:
            fitting = [each for each in grids if asked.steps in (None, len(each) - 1)]
            grid = fitting[0] if fitting and asked.spacing == DEFAULT_SPACING else None
        if grids and denoise == 1:
            denoise = (grid or grids[0])[0]
        filled = {
            "steps": asked.steps or (recipe.steps if grid is None else len(grid) - 1),
            "sigmas": grid,
            "attention": EXACT if asked.attention == AUTO else asked.attention,
            "denoise": denoise,
            "shifts": asked.shifts or recipe.shifts,
            "solver": recipe.solver if asked.solver == AUTO else asked.solver,
            "rounds_keyframes": recipe.rounds_keyframes,
        }
        settings = cls.among({**options, **filled})
        for line in _departures(settings, recipe, asked):
            note(line)
        return settings

    def check_from_noise(self, recipe: Recipe) -> None:
        """Refuses sampling settings that refine an existing clip, when there is no clip to refine."""
        if self.denoise == 1:
            return
        if recipe.is_finishing:
            raise H3Error(
                f"The LoRA of {recipe.name} only finishes a clip, and this one is empty. Make a draft without "
                "it, and give that to H3 Refine (h3 refine)."
            )
        cause = "A denoise" if self.sigmas is None else "A denoise, or a first level in sigmas,"
        raise H3Error(
            f"{cause} of {self.denoise:g} keeps part of the latent, but this one is empty. Set it to 1."
        )

    def schedule(self) -> list[Sigmas]:
        if self.sigmas is not None:
            return _shifted_grid(self.sigmas, self.shifts)
        return sigma_schedule(self.steps, self.shifts, self.spacing, self.denoise)

    def of_pass(self, number: int) -> "SamplerSettings":
        """Returns the settings of a render's later pass, with its own seed: the same noise would repeat."""
        return replace(self, seed=(self.seed + number) % (MAX_SEED + 1))

    def record(self) -> dict[str, Any]:
        """Returns the sampling settings that decide a clip as JSON values, the way its files hold them."""
        deciding = [name for name, declared in options_of(type(self)).items() if declared.decides]
        values = {name: getattr(self, name) for name in deciding if getattr(self, name) is not None}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _whole_grids(asked: SamplingOptions, recipe: Recipe) -> list[Grid]:
    """Returns the noise schedules that a run may use, the usual one first: the user's, or else the model's."""
    if asked.given_grid is not None:
        return [asked.given_grid]
    return [] if recipe.grid is None else [recipe.grid, *recipe.other_grids]


def _departures(settings: SamplerSettings, recipe: Recipe, asked: SamplingOptions) -> Iterator[str]:
    """Yields a note for each way in which a run departs from the model's solver or the given noise levels."""
    if recipe.solver not in (EULER, settings.solver):
        yield (
            f"The solver is {settings.solver}, as asked, but {recipe.name} was made for {recipe.solver}. Set "
            f"solver to {AUTO}."
        )
    if settings.sigmas is None and recipe.grid is not None:
        yield (
            f"These {settings.steps} steps have the {settings.spacing} spacing, and not the sigmas that "
            f"{recipe.name} was made for. Leave steps and spacing at their defaults to get those."
        )
    if settings.sigmas is not None and settings.sigmas not in _whole_grids(asked, recipe):
        yield f"With a denoise of {settings.denoise:g}, the sigmas are {describe_grid(settings.sigmas)}."
