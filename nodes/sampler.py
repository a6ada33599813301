from functools import partial
from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.base.progress import Note
from ..h3.diffusion.geometry import CELL, ClipShape
from ..h3.diffusion.latents import Masks
from ..h3.diffusion.sampler_settings import MIN_DENOISE, SamplerSettings, render_settings
from ..h3.diffusion.schedule import DEFAULT_STEPS, MAX_SEED, MAX_STEPS, SPACINGS, Shifts
from ..h3.diffusion.solvers import SOLVERS
from ..h3.media.film import Film
from ..h3.pipeline.sample.denoiser import Denoiser, Unfinished
from ..h3.pipeline.sample.fast_paths import choose_fast_paths, distillation_notes, usual_steps
from ..h3.pipeline.sample.passes import ClipPasses, Passes, Take, passes_for
from ..h3.pipeline.speed import ATTENTION_CHOICES, LORA_MODES, MERGED, Speed
from ..h3.request.refinement import check_strength
from ..h3.weights.folders import peek_partition
from ..h3.weights.partition import Partition, check_partition
from .host import data, graph
from .host.model_facts import (
    has_controlnet,
    has_merged_patches,
    loras_of,
    partition_of,
    setup_of,
    shifts_of,
    source_file,
    step_heads,
    turbo_steps,
)
from .host.sampling import HostEngine, approximations, check_masks, check_model, show_on_node
from .host.storage import open_store
from .host.watching import log, releasing_memory
from .schema import RARE, Notes, next_missing, output, schema

_NEVER_ENCODED = "The shot's media were never encoded. Put H3 Conditioning between Text Encode and here."


class Sampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackSampler",
            display_name="H3 Sampler",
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
                    tooltip=f"Model forwards. 0 is a turbo LoRA's or FastH3's count, or else {DEFAULT_STEPS}.",
                ),
                io.Float.Input(
                    "denoise",
                    default=1,
                    min=MIN_DENOISE,
                    max=1,
                    step=0.01,
                    optional=True,
                    tooltip="1 makes a new clip. Less keeps the latent's picture, as after H3 Refine.",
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
                io.Boolean.Input(
                    "resume",
                    default=True,
                    **RARE,
                    tooltip="Keep each step on disk, so that a cancelled or crashed render goes on.",
                ),
                io.Boolean.Input(
                    "low_memory",
                    default=False,
                    **RARE,
                    tooltip="Slower, in less GPU memory. Switches itself on when memory runs out.",
                ),
                io.Boolean.Input(
                    "allow_hybrid",
                    default=False,
                    **RARE,
                    tooltip="Allow FL2VA weights with references, or Ref2VA without. Only for hybrid models.",
                ),
                io.Combo.Input(
                    "attention",
                    list(ATTENTION_CHOICES),
                    optional=True,
                    tooltip="int8 is faster and sparse the fastest. Both are approximate, and for GPUs. "
                    "FastH3 runs its own sparse attention, unless this is dense or int8.",
                ),
                io.Combo.Input(
                    "lora_mode",
                    list(LORA_MODES),
                    **RARE,
                    tooltip="Merging LoRAs into int8 weights is faster. auto does, unless attention is exact.",
                ),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
            outputs=[
                io.Latent.Output(
                    "samples", tooltip="The finished picture and sound, for H3 Decode, H3 Extend or H3 Refine."
                )
            ],
        )

    @classmethod
    def check_lazy_status(
        cls, model: Any, positive: data.Conditioning | None, latent: data.Latent | None, **settings: Any
    ) -> list[str]:
        _sampler_settings(settings, DEFAULT_STEPS, Shifts())
        Speed.among(settings)
        # From the graph and the file's header, so that a wrong model costs no run of the text encoder.
        has_references = graph.has_references(cls.hidden) if positive is None else None
        if has_references is not None and (path := graph.model_file(cls.hidden)) is not None:
            check_partition(peek_partition(path), has_references, settings.get("allow_hybrid", False))
        return next_missing(positive=positive, latent=latent, model=model)

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: data.Conditioning,
        latent: data.Latent,
        resume: bool = True,
        low_memory: bool = False,
        allow_hybrid: bool = False,
        **settings: Any,
    ) -> io.NodeOutput:
        check_model(model)
        film, notes = data.to_film(latent), Notes()
        _check_pair(positive, latent, film, notes.append)
        clips, partition = data.clips_of(positive), partition_of(model)
        is_controlled = partition.known is Partition.REF2VA and has_controlnet(model)
        for each in [clip.positive for clip in clips] or [positive]:
            has_references = any(condition.frame is None for condition in data.conditions_of(each))
            for line in check_partition(partition, has_references or is_controlled, allow_hybrid):
                notes.append(line)

        setup, heads = setup_of(model), step_heads(model)
        automatic_steps = turbo_steps(model) or usual_steps(setup.fast_h3, heads)
        sampler = _sampler_settings(settings, automatic_steps, shifts_of(model))
        _check_denoise(sampler.denoise, bool(latent.get(data.REFINING)), bool(film.latents.video.any()))
        passes = _passes(positive, latent, film, sampler, notes.append)
        approximate = approximations(model, notes.append)
        store = open_store(notes.append) if resume else None
        unfinished = Unfinished(store, sampler.seed, partial(_say_now, cls.hidden, notes)) if store else None
        for job in passes:
            check_masks(model, job.masks)
            for line in distillation_notes(setup.fast_h3, heads, job):
                notes.append(line)
            paths = choose_fast_paths(Speed.among(settings), job, setup, notes.append)
            engine = HostEngine(model, clips[passes.done].positive if clips else positive, notes.append, paths)
            note = partial(_about_clip, passes, notes) if clips else notes.append
            with releasing_memory("Sampling"):
                passes.finish(Denoiser(engine, store, note, low_memory, unfinished=unfinished).run(job))
        if unfinished is not None:
            unfinished.end()
        prompt = data.extras_of(positive).get(data.PROMPT)
        speed = engine.paths.settings | ({"lora_mode": MERGED} if has_merged_patches(model) else {})
        made_with = render_settings(prompt, sampler, source_file(model), loras_of(model), speed | approximate)
        notes[:] = dict.fromkeys(notes)  # each pass gives its own
        return output(data.to_latent(passes.film(made_with)), notes=notes)


def _passes(
    positive: data.Conditioning, latent: data.Latent, film: Film, sampler: SamplerSettings, note: Note
) -> Passes:
    if clips := data.clips_of(positive):
        return ClipPasses(film, [clip.take for clip in clips], sampler, log)
    shot, text, conditions = data.shot_of(positive), data.text_of(positive), data.conditions_of(positive)
    if shot is None or data.plan_of(positive) is None:
        masks = _masks(latent, film, bool(latent.get(data.REFINING)), note)
        return ClipPasses(film, [Take(len(film.segments) - 1, None, text, conditions, masks)], sampler, log)
    if shot.redo is not None:
        shot.redo.review(data.extras_of(positive).get(data.PROMPT), sampler, shot.shape.frames, note)
    return passes_for(shot, film, sampler, text, conditions, log)


def _say_now(hidden: Any, notes: Notes, line: str) -> None:
    """Shows a note on the node at once. Other notes appear when it ends, which is too late to act on."""
    notes.append(line)
    show_on_node(hidden.unique_id, line)


def _about_clip(passes: Passes, notes: Notes, line: str) -> None:
    notes.append(f"Shot {passes.done + 1}: {line}")


def _masks(latent: data.Latent, film: Film, is_refining: bool, note: Note) -> Masks:
    given = data.masks_of(latent, film.latents)
    masks = given.widened()
    if masks.video is not None and not film.latents.video.any():
        raise H3Error("The noise mask keeps part of the picture, but the latent is empty. Remove the mask.")
    if given.video is not None:
        before, after = (
            1 if mask is None else float((mask > 0).float().mean()) for mask in (given.video, masks.video)
        )
        note(
            f"The noise mask covers {before:.0%} of the picture, and {after:.0%} in whole rows of 32×32 pixels."
        )
    if is_refining or film.soundtrack is not None:
        if given.audio is not None and given.audio.any():
            note("The sound is kept whole, as a soundtrack or for H3 Refine, so its noise mask is not used.")
        return masks._replace(audio=Masks.holding_sound(film.latents).audio)
    return masks


def _check_denoise(denoise: float, is_refining: bool, has_picture: bool) -> None:
    if is_refining:
        check_strength(denoise)
    if denoise < 1 and not has_picture:
        raise H3Error(f"A denoise of {denoise:g} keeps part of the latent, but this one is empty. Set it to 1.")


def _sampler_settings(settings: dict[str, Any], automatic_steps: int, shifts: Shifts) -> SamplerSettings:
    return SamplerSettings.from_json(
        {**settings, "steps": settings["steps"] or automatic_steps, "shifts": shifts}
    )


def _check_pair(positive: data.Conditioning, latent: data.Latent, film: Film, note: Note) -> None:
    plan, shot = data.plan_of(positive), data.shot_of(positive)
    if plan is not data.planned_in(latent):
        raise H3Error(
            "An edit, a redone clip or a film of several shots needs its own conditioning and latent. Take "
            "both from one H3 Conditioning or H3 Refine."
        )
    if plan is not None:
        if data.ENCODED not in data.extras_of(positive):
            raise H3Error(_NEVER_ENCODED)
        if latent.get("noise_mask") is not None:
            raise H3Error("This latent has masks of its own. Remove the noise mask, and give it to H3 Edit.")
        return
    _check_conditioning(positive, film.latents.clip_shape())
    if shot is not None and shot.previous is not None and film.frames != shot.film_frames:
        note(
            f"Warning: H3 Extend makes {shot.film_frames} frames, but the latent is not from its H3 "
            f"Conditioning, so that latent's last clip is replaced and the result has {film.frames}. Connect "
            "the earlier film only to H3 Extend, and take the latent from H3 Conditioning."
        )


def _check_conditioning(positive: data.Conditioning, shape: ClipShape) -> None:
    shot = data.shot_of(positive)
    if shot is not None and shot.needs_encoding:
        if data.ENCODED not in data.extras_of(positive):
            raise H3Error(_NEVER_ENCODED)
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
