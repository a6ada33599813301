"""The presets, each of which settles the options for speed that a user left open.

Their numbers are those that users and authors report on H3's own weights. docs/drafts.md names the sources.
"""

import math
from dataclasses import replace

from ..diffusion.schedule import (
    AUTO,
    DRAFT,
    EXACT,
    FAST,
    MERGED,
    Recipe,
    SamplerSettings,
    SamplingOptions,
    shifted,
)

DEFAULT_REFINING = 0.2
_FEWEST_FINISHING_STEPS = 3
_DRAFT_STEPS, _DRAFT_SOLVER = 11, "adams"  # without a few-step LoRA
_FULL_SIZE_FROM, _FEWEST_FULL_SIZE_STEPS = 0.25, 2  # the last two of eight steps


def finishing(sampler: SamplerSettings, asked: SamplingOptions, recipe: Recipe) -> SamplerSettings:
    """Cuts a refinement's number of steps to its share of the model's usual number, unless the user set it."""
    if asked.steps is not None or sampler.sigmas is not None:
        return sampler
    share = math.ceil(round(recipe.steps * sampler.denoise, 6))
    return replace(sampler, steps=min(recipe.steps, max(_FEWEST_FINISHING_STEPS, share)))


def with_preset(
    preset: str,
    sampler: SamplerSettings,
    asked: SamplingOptions,
    recipe: Recipe,
    attention: str,
    can_start_small: bool,
) -> SamplerSettings:
    """Fills the sampling settings that the user left open from a speed preset.

    `attention` is the fastest there is.
    """
    sampler = replace(sampler, preset=preset)
    if asked.attention == AUTO:
        sampler = replace(sampler, attention=attention)
    has_usual_steps = asked.steps is None and sampler.sigmas is None and sampler.denoise == 1
    if preset == DRAFT and has_usual_steps and asked.solver in (AUTO, _DRAFT_SOLVER) and not recipe.is_few_step:
        sampler = replace(sampler, steps=_DRAFT_STEPS, solver=_DRAFT_SOLVER)
    if preset == FAST and asked.low_res_steps is None and can_start_small:
        last = shifted(_FULL_SIZE_FROM, sampler.shifts.video) + 1e-6
        small = sum(sigmas.video > last for sigmas in sampler.schedule())
        sampler = replace(sampler, low_res_steps=max(0, min(small, sampler.steps - _FEWEST_FULL_SIZE_STEPS)))
    return sampler


def describe_preset(sampler: SamplerSettings, canvas: object, has_loras: bool) -> str:
    """Returns the line that says what a preset chose, together with what the user had chosen."""
    steps = f"{sampler.steps} {sampler.solver} steps"
    if sampler.low_res_steps:
        steps += f", the first {sampler.low_res_steps} at low resolution"
    parts = [str(canvas), steps, f"{sampler.attention} attention"]
    if has_loras:
        parts.append(f"LoRAs {MERGED if sampler.wants_merging else EXACT}")
    return f"The {sampler.preset} preset: {'; '.join(parts)}. Any of these can be set by itself."
