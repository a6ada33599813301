"""Per-step heads (Parallel Decoding Distillation): which of a model's output heads a step uses.

Each of n heads gives the velocity over one nth of the unshifted schedule. The mean of those that a step
spans, weighted by their Δσ, therefore carries one Euler step across them all.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .latents import Masks
from .schedule import SamplerSettings, Shifts, shifted
from .solvers import EULER, RENOISE

_USUAL_STEPS = 8  # that every published set of heads was distilled for
_DIGITS = 3  # of a place among the heads: a σ in float32 must choose as one in float64 does


class Stride(NamedTuple):
    """One step of a schedule, from the picture's σ to its next, by which per-step heads are chosen."""

    sigma: float
    next_sigma: float
    shifts: Shifts

    @classmethod
    def at(cls, sigma: float, schedule: Sequence[float], shifts: Shifts) -> "Stride":
        """Returns the schedule's step from the picture's `sigma`. Between two levels, the nearer counts."""
        step = min(range(len(schedule)), key=lambda index: abs(schedule[index] - sigma))
        return cls(sigma, schedule[min(step + 1, len(schedule) - 1)], shifts)

    def head_weights(self, count: int, shift: float) -> dict[int, float]:
        """Returns each per-step head's share of this step, for the stream with this shift. They sum to 1."""
        first, stop = (round(_place(sigma, self.shifts, count)) for sigma in (self.sigma, self.next_sigma))
        first = min(max(first, 0), count - 1)
        falls = {
            head: shifted(1 - head / count, shift) - shifted(1 - (head + 1) / count, shift)
            for head in range(first, max(stop, first + 1))
        }
        return {head: fall / sum(falls.values()) for head, fall in falls.items()}


def steps_for_heads(count: int) -> int:
    """Returns a usual number of steps for a model with `count` per-step heads, so each spans whole heads."""
    return next((steps for steps in range(_USUAL_STEPS, 3, -1) if count % steps == 0), count)


def head_notes(count: int, sampler: SamplerSettings, masks: Masks) -> Iterator[str]:
    """Yields a note for each setting that asks of a model's per-step heads what they were not trained for."""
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
    """Returns how many per-step heads, fractions included, lie before this σ of the picture."""
    return round(count * (1 - shifted(sigma, 1 / shifts.video)), _DIGITS)
