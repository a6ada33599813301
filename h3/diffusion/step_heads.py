"""Chooses among the output layers that some few-step models have for each step ("per-step heads").

The method is Parallel Decoding Distillation.

Each of n heads gives the velocity over one nth of the unshifted schedule. The mean of those that a step
spans, weighted by their Δσ, therefore carries one Euler step across them all.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .latents import Masks
from .schedule import PICTURE_GRID, SamplerSettings, Shifts, shifted
from .solvers import EULER, RENOISE

_USUAL_STEPS = 8  # that every published set of heads was distilled for
_DIGITS = 3  # of a place among the heads: a σ in float32 must choose as one in float64 does


class Stride(NamedTuple):
    """One step of sampling, as the video's noise level before it and after it.

    It picks among the output layers that some few-step models have for each step.
    """

    sigma: float
    next_sigma: float
    shifts: Shifts

    @classmethod
    def at(cls, sigma: float, schedule: Sequence[float], shifts: Shifts) -> "Stride":
        """Finds the sampling step that starts at the picture's noise level `sigma`, or at the nearest level."""
        step = min(range(len(schedule)), key=lambda index: abs(schedule[index] - sigma))
        return cls(sigma, schedule[min(step + 1, len(schedule) - 1)], shifts)

    def head_weights(self, count: int, shift: float) -> dict[int, float]:
        """Returns the weights that blend a few-step model's per-step output layers for this sampling step.

        They are for the stream with this shift, and sum to 1.
        """
        first, stop = (round(_place(sigma, self.shifts, count)) for sigma in (self.sigma, self.next_sigma))
        first = min(max(first, 0), count - 1)
        falls = {
            head: shifted(1 - head / count, shift) - shifted(1 - (head + 1) / count, shift)
            for head in range(first, max(stop, first + 1))
        }
        return {head: fall / sum(falls.values()) for head, fall in falls.items()}

    def picture_head_weights(self) -> dict[int, float]:
        """Returns the weights that blend H3-Image's per-step output layers for this sampling step.

        Those layers have noise levels of their own. Each of the model's own steps takes one layer.
        """
        grid = PICTURE_GRID
        first = min(range(len(grid) - 1), key=lambda edge: abs(grid[edge] - self.sigma))
        stop = min(range(first + 1, len(grid)), key=lambda edge: abs(grid[edge] - self.next_sigma))
        return {head: (grid[head] - grid[head + 1]) / (grid[first] - grid[stop]) for head in range(first, stop)}


def steps_for_heads(count: int) -> int:
    """Chooses a default number of sampling steps for a model with `count` output layers, one per noise range.

    Each step then spans a whole number of those layers.
    """
    return next((steps for steps in range(_USUAL_STEPS, 3, -1) if count % steps == 0), count)


def head_notes(count: int, sampler: SamplerSettings, masks: Masks) -> Iterator[str]:
    """Yields a note for each sampler setting that a model with an output layer per step was not trained for."""
    if count == 1:
        return
    if sampler.solver != EULER:
        misuse = "follows far past the step's end" if sampler.solver == RENOISE else "corrects a second time"
        yield (
            f"The model's per-step heads already give each step's mean velocity, which {sampler.solver} "
            f"{misuse}. Set solver to {EULER}."
        )
    if not all(_place(sigmas.video, sampler.shifts, count).is_integer() for sigmas in sampler.schedule()):
        usual = steps_for_heads(count)
        example = f"{usual} steps" if sampler.denoise == 1 else f"1 step for each {1 / usual:g} of denoise"
        yield (
            f"The steps do not fall on the edges of the model's {count} per-step heads, so each takes the "
            f"nearest ones, which is approximate. With the model spacing, {example} would fit."
        )
    if any(mask is not None and bool(((mask > 0) & (mask < 1)).any()) for mask in masks):
        yield (
            "The mask has values between 0 and 1. Those rows are less noisy than the per-step heads expect, "
            "which is approximate. A mask of only 0 and 1 fits."
        )


def _place(sigma: float, shifts: Shifts, count: int) -> float:
    """Locates a noise level among the output layers that some few-step models have for each step, to pick one.

    The result is how many of them, fractions included, lie before this σ of the picture.
    """
    return round(count * (1 - shifted(sigma, 1 / shifts.video)), _DIGITS)
