from dataclasses import replace
from functools import partial
from typing import Any

from comfy_api.latest import io

from ..h3.base.options import options_of
from ..h3.base.reporting import H3Error, Note
from ..h3.diffusion.geometry import CELL, ClipShape
from ..h3.diffusion.latents import Masks
from ..h3.diffusion.schedule import AUTO, Recipe, SamplerSettings, SamplingOptions
from ..h3.media.film import MEDIA, Film
from ..h3.pipeline.encode.media import Vaes, with_small_pictures
from ..h3.pipeline.encode.resizing import LatentResizer
from ..h3.pipeline.placements.extension import Extension
from ..h3.pipeline.placements.finish import Finish
from ..h3.pipeline.placements.media_record import REFERENCE
from ..h3.pipeline.placements.new import Task
from ..h3.pipeline.placements.refinement import Refinement
from ..h3.pipeline.remake.record import Entry, record_pass, upscaler_entries
from ..h3.pipeline.sample.denoiser import Denoiser, Job, Sampled, Unfinished
from ..h3.pipeline.sample.fast_paths import choose_fast_paths, distillation_notes
from ..h3.pipeline.sample.low_res import sample_low_first
from ..h3.pipeline.sample.passes import Plan, Take, run_passes
from ..h3.pipeline.sample.settling import check_picture_sampling, settle, wants_upscaler
from ..h3.request.shot import Shot
from ..h3.weights.detection import check_family, is_h3_image
from ..h3.weights.folders import peek_partition
from ..h3.weights.partition import Partition, check_partition
from ..h3.weights.upscaler import UpscalerPart
from .host import data, graph
from .host import model_facts as facts
from .host.following import Follower
from .host.lora import recipe_with
from .host.previews import Previews, is_from_canvas
from .host.sampling import HostEngine
from .host.storage import open_store
from .host.upscaling import find_upscaler
from .host.vae import as_vaes
from .host.watching import log, releasing_memory
from .schema import RARE, Notes, next_missing, option_inputs, output, schema
from .trims import check_trims


class Sampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        placed = "seed", "steps", "solver", "spacing", "low_memory", "allow_hybrid", "attention"
        others = [name for name in options_of(SamplingOptions) if name not in placed]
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
                *option_inputs(SamplingOptions, ["seed"], control_after_generate=True),
                *option_inputs(SamplingOptions, ["steps"]),
                *option_inputs(SamplerSettings, ["denoise"], optional=True),
                *option_inputs(SamplingOptions, ["solver", "spacing"], **RARE),
                io.Boolean.Input(
                    "resume",
                    default=True,
                    **RARE,
                    tooltip="Keep each step on disk, so that a cancelled or crashed render goes on.",
                ),
                *option_inputs(SamplingOptions, ["low_memory", "allow_hybrid"], **RARE),
                *option_inputs(SamplingOptions, ["attention"], optional=True),
                *option_inputs(SamplingOptions, others, **RARE),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id, io.Hidden.extra_pnginfo],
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
        SamplerSettings.of(_asked(settings) | {"low_res_steps": None}, Recipe())
        check_trims(cls.hidden, latent)
        # From the graph and the file's header, so that a wrong model costs no run of the text encoder.
        has_references = graph.has_references(cls.hidden) if positive is None else None
        path = None if has_references is None else graph.model_file(cls.hidden)
        is_picture = None if path is None else graph.makes_picture(cls.hidden)
        if path is not None and is_picture is not None:
            check_family(path, is_h3_image(path), is_picture)
            if is_picture and not graph.has_our_loader(cls.hidden):
                raise H3Error(facts.IMAGE_NEEDS_OUR_LOADER)
            if is_picture:
                check_picture_sampling(_asked(settings))
            else:
                check_partition(peek_partition(path), bool(has_references), settings.get("allow_hybrid", False))
        return next_missing(positive=positive, latent=latent, model=model)

    @classmethod
    def execute(
        cls, model: Any, positive: data.Conditioning, latent: data.Latent, resume: bool = True, **settings: Any
    ) -> io.NodeOutput:
        facts.check_model(model)
        film, notes = data.to_film(latent), Notes()
        check_family("The model", facts.is_image(model), film.is_picture)
        _check_pair(positive, latent, film, notes.append)
        setup, heads, partition = facts.setup_of(model), facts.step_heads(model), facts.partition_of(model)
        recipe = recipe_with(model, graph.stock_loras(cls.hidden), notes.append)
        options, shot, vae = _asked(settings), _last_shot(positive, latent, film), _vae_of(positive)
        upscaler = find_upscaler(options.get("upscaler", AUTO), vae) if wants_upscaler(options, shot) else None
        sampler = settle(options, recipe, shot, upscaler is not None, setup.has_loras, notes.append)
        if not film.latents.video.any():
            sampler.check_from_noise(recipe)
        parts, takes = zip(*_takes(positive, latent, film, sampler, notes.append), strict=True)
        takes = tuple(
            take._replace(record=_record(part, film, model, upscaler if sampler.low_res_steps else None))
            for part, take in zip(parts, takes, strict=True)
        )
        vaes = as_vaes(vae, None)
        if sampler.low_res_steps:
            with releasing_memory("Media encoding"):
                takes = tuple(
                    _with_small(*pair, vaes, upscaler is not None) for pair in zip(parts, takes, strict=True)
                )
        is_controlled = partition.known is Partition.REF2VA and facts.has_controlnet(model)
        for take in () if film.is_picture else takes:
            has_references = any(condition.frame is None for condition in take.conditions)
            for line in check_partition(partition, has_references or is_controlled, sampler.allow_hybrid):
                notes.append(line)
        record = facts.record_of(model, notes.append)
        plan, previews = Plan(film, takes), Previews(model, vae, is_from_canvas(cls.hidden), notes.append)
        follower = Follower(model, setup, plan, sampler, previews, notes.append)
        store = open_store(notes.append) if resume else None
        unfinished = Unfinished(store, sampler.seed, notes.append) if store else None

        def run(number: int, job: Job) -> Sampled:
            return sample_low_first(job, partial(sample, number), LatentResizer(vaes, upscaler), notes.append)

        def sample(number: int, job: Job) -> Sampled:
            if film.soundtrack is not None and not facts.takes_masks(model.model):
                job = _holding_all_sound(job, notes.append)
            facts.check_masks(model, job.masks)
            for line in distillation_notes(setup.fast_h3, heads, job):
                notes.append(line)
            paths = choose_fast_paths(job, setup, notes.append)
            engine = HostEngine(model, parts[number], notes.append, paths, follower)
            follower.next_job()
            about = f"Shot {number + 1}: " if len(takes) > 1 else ""
            with releasing_memory("Sampling"):
                denoiser = Denoiser(
                    engine, store, lambda line: notes.append(about + line), unfinished=unfinished
                )
                return Sampled(denoiser.run(job), engine.paths.settings | record)

        film = run_passes(plan, sampler, run, log)
        if unfinished is not None:
            unfinished.end()
        notes[:] = dict.fromkeys(notes)  # each pass gives its own
        return output(data.to_latent(film), notes=notes)


def _asked(settings: dict[str, Any]) -> dict[str, Any]:
    """Turns H3 Sampler's widgets into sampling options. A number cannot be empty, so 0 steps means unset."""
    return settings | {name: settings.get(name) or None for name in ("steps", "low_res_steps")}


def _last_shot(positive: data.Conditioning, latent: data.Latent, film: Film) -> Shot:
    """Returns the shot whose preset and size decide the sampler's settings.

    Another pack's conditioning has no shot, so one is made from the latent.
    """
    parts, carried = data.parts_of(positive), data.film_plan_of(latent)
    if carried.tie is not None:
        presets = {plan.shot.preset for _, plan in parts} - {None}
        if len(presets) > 1:
            raise H3Error("The shots of a film are sampled alike. Give them one preset.")
        return replace(parts[-1][1].shot, preset=next(iter(presets), None))
    shot = parts[0][1].shot if parts else Shot(film.latents.clip_shape())
    if carried.is_refining and not shot.placement.REFINES:
        shot = replace(shot, placement=Refinement(film, Finish()))
    return replace(shot, shape=film.latents.clip_shape())


def _vae_of(positive: data.Conditioning) -> Any:
    plan = data.plan_of(positive)
    return plan and plan.encoder.vae


def _with_small(part: data.Conditioning, take: Take, vaes: Vaes, has_upscaler: bool) -> Take:
    """Adds half-size encodings of a shot's pictures, for the first sampling steps at low resolution."""
    plan = data.plan_of(part)
    if plan is None or plan.encoder.vae is None:
        if not has_upscaler or any(
            each.frame is not None and each.video is not None for each in take.conditions
        ):
            raise H3Error(
                "low_res_steps needs the VAE for keyframes, and wherever there is no latent upscaler. Take "
                "the conditioning from H3 Conditioning."
            )
        return take
    own = with_small_pictures(plan.shot, plan.encoder.conditions, vaes.encode_frames)
    small = {id(each.video): each.small for each in own}
    return take._replace(
        conditions=[replace(each, small=small.get(id(each.video))) for each in take.conditions]
    )


def _takes(
    positive: data.Conditioning, latent: data.Latent, film: Film, sampler: SamplerSettings, note: Note
) -> list[tuple[data.Conditioning, Take]]:
    """Lists the encoded shots that H3 Sampler is to sample, each after its ComfyUI conditioning."""
    plan, carried = data.plan_of(positive), data.film_plan_of(latent)
    if carried.tie is None:  # one clip, whose conditioning and latent may come from any pack
        masks = _masks(latent, film, carried.is_refining, note)
        prompt = None if plan is None else plan.prompt
        text, conditions = data.text_of(positive), data.conditions_of(positive)
        task = Task.of(plan.shot) if plan is not None and carried.is_refining else Task()
        return [(positive, Take(task, prompt, text, conditions, masks))]
    takes = []
    for part, own in data.parts_of(positive):
        own.shot.placement.review(own.shot, own.prompt, sampler, note)
        text, conditions = data.text_of(part), data.conditions_of(part)
        takes.append((part, Take(Task.of(own.shot), own.prompt, text, conditions)))
    return takes


def _record(conditioning: data.Conditioning, film: Film, model: Any, upscaler: UpscalerPart | None) -> Entry:
    """Records a shot's task, weights and media, with any references that another pack's node added."""
    plan, record = data.plan_of(conditioning), dict[str, Any]({MEDIA: []})
    if plan is not None:
        shot = plan.shot
        if plan.tie is None and not shot.needs_encoding:  # which suits another pack's latent of any size
            shot = replace(shot, shape=film.latents.clip_shape())
        weights = [*facts.weights_of(model), *plan.weights.values(), *upscaler_entries(shot, upscaler)]
        record = record_pass(shot, weights)
    own = sum(entry["role"] == REFERENCE for entry in record[MEDIA])
    references = sum(condition.frame is None for condition in data.conditions_of(conditioning))
    record[MEDIA] += [{"role": REFERENCE} for _ in range(references - own)]
    return record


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
            note("The sound is held, as a soundtrack or for H3 Refine, so its noise mask is not used.")
        held = Masks.holding_sound(film.latents) if is_refining else Task().masks(film, len(film.segments) - 1)
        return masks._replace(audio=held.audio)
    return masks


def _holding_all_sound(job: Job, note: Note) -> Job:
    """Keeps all of a clip's sound fixed, for an older ComfyUI model that cannot generate only a part of it."""
    if job.masks.video is not None or job.masks.audio is None or job.masks.holds_only_sound:
        return job
    note(
        "This ComfyUI's own H3 model cannot make sound after a soundtrack, so the rest of the clip is silent. "
        "Load the model with H3 Loader, or update ComfyUI."
    )
    return replace(job, masks=Masks.holding_sound(job.given))


def _check_pair(positive: data.Conditioning, latent: data.Latent, film: Film, note: Note) -> None:
    plan, tie = data.plan_of(positive), data.film_plan_of(latent).tie
    if (plan and plan.tie) is not tie:
        raise H3Error(
            "An edit, a redone clip or a film of several shots needs its own conditioning and latent. Take "
            "both from one H3 Conditioning or H3 Refine."
        )
    if plan is not None and plan.encoded is None and (tie is not None or plan.shot.needs_encoding):
        raise H3Error("The shot's media were never encoded. Put H3 Conditioning between Text Encode and here.")
    if tie is not None:
        if latent.get("noise_mask") is not None:
            raise H3Error("This latent has masks of its own. Remove the noise mask, and give it to H3 Edit.")
        return
    shape = film.latents.clip_shape()
    is_other_kind = plan is not None and plan.shot.shape.is_picture != shape.is_picture
    if plan is not None and (plan.shot.needs_encoding or is_other_kind) and plan.shot.shape != shape:
        raise H3Error(
            f"The shot's media were encoded for {plan.shot.shape}, but the latent is {shape}. "
            "Take both from the same H3 Conditioning."
        )
    _check_keyframes(positive, shape)
    if plan is not None and isinstance(plan.shot.placement, Extension) and film.frames != plan.shot.film_frames:
        note(
            f"Warning: H3 Extend makes {plan.shot.film_frames} frames, but the latent is not from its H3 "
            f"Conditioning, so that latent's last clip is replaced and the result has {film.frames}. Connect "
            "the earlier film only to H3 Extend, and take the latent from H3 Conditioning."
        )


def _check_keyframes(positive: data.Conditioning, shape: ClipShape) -> None:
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
