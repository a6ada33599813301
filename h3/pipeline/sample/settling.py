"""Settles how a shot is sampled, from the user's options, the model's recipe and any preset."""

from collections.abc import Mapping
from typing import Any

from ...base.reporting import H3Error, Note
from ...diffusion.schedule import (
    AUTO,
    FAST,
    INT8,
    NO_UPSCALER,
    PICTURE_RECIPE,
    SPARSE,
    Recipe,
    SamplerSettings,
    SamplingOptions,
)
from ...request.presets import DEFAULT_REFINING, describe_preset, finishing, with_preset
from ...request.shot import Shot
from ...weights.upscaler import WHERE_TO_GET
from .fast_paths import FEWEST_SPARSE_ROWS


def wants_upscaler(options: Mapping[str, Any], shot: Shot) -> bool:
    """Says whether sampling a shot may enlarge a latent, so that the upscaler is worth looking for."""
    if shot.shape.is_picture:
        return False
    return bool(options.get("low_res_steps")) or (shot.preset == FAST and options.get("low_res_steps") is None)


def check_picture_sampling(options: Mapping[str, Any]) -> None:
    """Refuses sampling settings that change H3-Image's fixed steps, each of which has its own output layer."""
    asked, own = (SamplerSettings.of(each, PICTURE_RECIPE) for each in (options, {}))
    for name in "denoise", "spacing", "solver", "shifts", "steps", "sigmas":
        if getattr(asked, name) != getattr(own, name):
            raise H3Error(
                f"H3-Image has {own.steps} fixed steps, with an output head for each, and this request "
                f"changes their {'number' if name == 'steps' else name}. Leave steps, sigmas, spacing, shifts, "
                "solver and denoise at their defaults."
            )


def settle(
    options: Mapping[str, Any], recipe: Recipe, shot: Shot, has_upscaler: bool, has_loras: bool, note: Note
) -> SamplerSettings:
    """Returns the settings for a render's last shot, and refuses those that it cannot be sampled with."""
    asked, refines = SamplingOptions.among(options), shot.placement.REFINES
    shot.placement.check_recipe(recipe)
    if shot.shape.is_picture:
        check_picture_sampling(options)
    sampler = SamplerSettings.of(options, recipe, note, DEFAULT_REFINING if refines else 1)
    if refines:
        sampler = finishing(sampler, asked, recipe)
        steps = "1 step" if sampler.steps == 1 else f"{sampler.steps} steps"
        note(f"The finish takes {steps} at a denoise of {sampler.denoise:.2g}.")
    elif recipe.is_finishing and sampler.denoise < 1:
        note(
            f"The LoRA of {recipe.name} only finishes a clip, so this render keeps much of the old picture, at "
            f"a denoise of {sampler.denoise:.2g}. H3 Refine (h3 refine) runs it as it was trained."
        )
    obstacle = _low_res_obstacle(shot, sampler)
    if sampler.low_res_steps and obstacle:
        raise H3Error(f"low_res_steps cannot be used here: {obstacle}. Remove it.")
    if shot.preset is not None:
        fastest = SPARSE if shot.shape.rows >= FEWEST_SPARSE_ROWS else INT8
        sampler = with_preset(shot.preset, sampler, asked, recipe, fastest, has_upscaler and not obstacle)
        note(describe_preset(sampler, shot.shape.canvas, has_loras))
        if not recipe.is_few_step:
            note("A few-step LoRA would be faster still.")
    is_missed = not has_upscaler and asked.upscaler == AUTO and not obstacle
    if is_missed and sampler.low_res_steps:
        note(f"The clip is enlarged through pixels, which is slower than the latent upscaler. {WHERE_TO_GET}")
    elif is_missed and wants_upscaler(options, shot):
        note(f"With the latent upscaler, most steps would run at a quarter of the area. {WHERE_TO_GET}")
    if asked.upscaler not in (AUTO, NO_UPSCALER) and not sampler.low_res_steps and not refines:
        note("upscaler is not used: no step runs at low resolution. Set low_res_steps.")
    return sampler


def _low_res_obstacle(shot: Shot, sampler: SamplerSettings) -> str | None:
    """Returns the reason why a shot cannot take its first steps at low resolution, or None."""
    if shot.shape.is_picture:
        return "H3-Image was made for one size throughout"
    if not shot.placement.makes_whole_picture or sampler.denoise < 1:
        return "it is for a picture that is made anew, and this one keeps some of another"
    if shot.shape.canvas.halved() == shot.shape.canvas:
        return f"no canvas is smaller than {shot.shape.canvas}"
    return None
