from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..h3.errors import H3Error
from ..h3.geometry import CELL, ClipShape
from ..h3.latents import Latents
from ..h3.recipe import Recipe
from ..h3.sampling import run_recipe
from ..h3.schedule import DEFAULT_STEPS, MAX_SEED, MAX_STEPS, SPACINGS
from ..h3.solvers import SOLVERS
from .host import data
from .host.sampling import check_model, run_on_model, shifts_of, turbo_steps
from .schema import CATEGORY, RARE, next_missing, output


class Sampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PackSampler",
            display_name="H3 Sampler",
            category=CATEGORY,
            description="Denoises picture and sound together, as the reference does, with any H3 model.",
            inputs=[
                io.Model.Input("model", lazy=True, tooltip="From H3 Loader, or any other loader of H3."),
                io.Conditioning.Input(
                    "positive", lazy=True, tooltip="From H3 Conditioning. H3 has no negative."
                ),
                io.Latent.Input("latent", lazy=True, tooltip="From H3 Conditioning."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=True,
                    tooltip="The same seed gives the same clip, here and on the command line.",
                ),
                io.Int.Input(
                    "steps",
                    default=0,
                    min=0,
                    max=MAX_STEPS,
                    tooltip=f"Model forwards. 0 is automatic: a turbo LoRA's count, or else {DEFAULT_STEPS}.",
                ),
                io.Combo.Input(
                    "solver",
                    list(SOLVERS),
                    **RARE,
                    tooltip="euler is the reference's. adams aims at the same clip in fewer steps.",
                ),
                io.Combo.Input(
                    "spacing",
                    list(SPACINGS),
                    **RARE,
                    tooltip="Where the steps fall. Keep the first with a turbo LoRA; cosine suits adams.",
                ),
            ],
            outputs=[io.Latent.Output("samples")],
        )

    @classmethod
    def check_lazy_status(
        cls,
        model: Any,
        positive: data.Conditioning | None,
        latent: data.Latent | None,
        steps: int,
        **settings: Any,
    ) -> list[str]:
        Recipe(steps or DEFAULT_STEPS, **settings)
        return next_missing(positive=positive, latent=latent, model=model)

    @classmethod
    def execute(
        cls, model: Any, positive: data.Conditioning, latent: data.Latent, steps: int, **settings: Any
    ) -> io.NodeOutput:
        check_model(model)
        if "noise_mask" in latent:
            raise H3Error("The latent has a noise mask, which H3 Sampler does not apply. Remove the mask.")
        film = data.to_film(latent)
        shape = film.latents.clip_shape()
        _check_conditioning(positive, shape)
        recipe = Recipe(steps or turbo_steps(model) or DEFAULT_STEPS, shifts=shifts_of(model), **settings)

        def loop(predict: Any, show: Any) -> Latents:
            return run_recipe(
                recipe, film.latents, data.conditions_of(positive), lambda *_: predict, on_step=show
            )

        latents = run_on_model(model, positive, shape, recipe, loop)
        segments = (*film.segments[:-1], replace(film.segments[-1], latents=latents))
        return output(data.to_latent(replace(film, segments=segments, settings=recipe.to_json())))


def _check_conditioning(positive: data.Conditioning, shape: ClipShape) -> None:
    shot = data.shot_of(positive)
    if shot is not None and shot.keyframes:
        if not data.extras_of(positive).get(data.ENCODED):
            raise H3Error(
                "The shot's media were never encoded. Put H3 Conditioning between Text Encode and here."
            )
        if shot.shape != shape:
            raise H3Error(
                f"The shot's media were encoded for {shot.shape}, but the latent is {shape}. "
                "Take both from the same H3 Conditioning."
            )
    for anchored in data.conditions_of(positive):
        if anchored.frame is None:
            continue
        if anchored.video is not None and anchored.video.shape[-2:] != shape.video_latent[-2:]:
            height, width = (side * CELL for side in anchored.video.shape[-2:])
            raise H3Error(
                f"A keyframe was encoded for {width}×{height}, but the latent is {shape}. Use one size."
            )
        if anchored.frame >= shape.frames:
            raise H3Error(
                f"A keyframe is set at frame {anchored.frame}, but the latent is {shape}. Use one length."
            )


NODES = [Sampler]
