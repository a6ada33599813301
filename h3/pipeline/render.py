"""The two steps from a request to a film: `prepare` checks everything, and `make` does the work."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from ..base.files import user_path
from ..base.reporting import H3Error
from ..diffusion.geometry import PICTURE_FRAMES
from ..diffusion.schedule import AUTO, DRAFT, NO_UPSCALER, SamplerSettings
from ..distributed.rank_info import check_heads
from ..media.film import Film
from ..request.prompt_form import bare_prompt_notes
from ..request.request import EditRequest, NewRequest, OneShotRequest, RefineRequest, TaskRequest
from ..request.shot import Prompted, Shot
from ..weights import demo
from ..weights.kinds import Kind
from ..weights.lora.stack import LoraStack
from ..weights.partition import check_partition
from ..weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart, check_fit
from ..weights.upscaler import UpscalerPart
from .components import Components
from .context import Context
from .encode.prompts import encode_texts
from .parallel import crew_of, job_message, lending_device, read_sampled
from .placements.finish import Finish
from .placements.new import Task
from .placements.refinement import Refinement
from .placements.video_refinement import VideoRefinement
from .reading import read_refinement, read_shot
from .remake.record import Entry, lora_entry, record_pass, upscaler_entries, weights_entry
from .sample.denoiser import Job, Sampled
from .sample.fast_paths import recipe_of
from .sample.passes import Plan, Take, encode_shots, run_passes
from .sample.preview import fit_colours
from .sample.settling import settle, wants_upscaler
from .sampling import sample_here
from .vaes import frame_encoder, own_vaes


@dataclass(frozen=True, eq=False)
class Render:
    """A request that has been read and checked against its model's files, none of which is loaded yet."""

    request: TaskRequest
    shots: Sequence[Prompted]  # one, or one for each clip of a film to refine
    sampler: SamplerSettings
    dit: DiTPart
    loras: LoraStack
    text_encoder: TextEncoderPart
    video_vae: VideoVaePart
    audio_vae: AudioVaePart | None  # a picture has none
    upscaler: UpscalerPart | None  # for the steps at low resolution

    @property
    def prompt(self) -> str:
        return self.shots[-1].prompt

    @property
    def shot(self) -> Shot:
        return self.shots[-1].shot

    @property
    def vae_identities(self) -> tuple[str, str]:
        """The digests of the video VAE and of the audio VAE, which is empty for a picture."""
        return self.video_vae.weights.identity, self.audio_vae.weights.identity if self.audio_vae else ""

    @property
    def weights(self) -> list[Entry]:
        """The name and the digest of each file of weights that decides the latents."""
        parts: dict[Kind, DiTPart | TextEncoderPart | VideoVaePart | AudioVaePart | None] = {
            Kind.DIT: self.dit,
            Kind.TEXT_ENCODER: self.text_encoder,
            Kind.VIDEO_VAE: self.video_vae,
            Kind.AUDIO_VAE: self.audio_vae,
        }
        entries = [weights_entry(kind, part.weights.path) for kind, part in parts.items() if part is not None]
        entries += upscaler_entries(self.shot, self.upscaler if self.sampler.low_res_steps else None)
        return entries + [lora_entry(lora.choice) for lora in self.loras.loras]

    def record(self, shot: Shot) -> Entry:
        """Returns what one of the shots is to store of its task, its media and its weights."""
        mask = self.request.mask if isinstance(self.request, EditRequest) else None
        return record_pass(shot, self.weights, mask)


def prepare(
    components: Components, context: Context, request: TaskRequest, before: Shot | None = None
) -> Render:
    """Reads a request's media and checks the model's files from their headers, so a mistake costs no wait.

    `before` is a shot to follow that is still to be sampled, as in a batch's film.
    """
    if isinstance(request, NewRequest) and not request.has_length and components.has_only_h3_image:
        request = replace(request, num_frames=PICTURE_FRAMES)
    if isinstance(request, RefineRequest):
        planned = read_refinement(request, partial(_finish, components, request), context.note)
        shots = [Prompted(prompt, replace(shot, preset=request.preset)) for prompt, shot in planned]
    else:
        shots = [read_shot(_sized_for_demo(components, request), context.note, before)]
    prompt, shot = shots[-1]
    is_picture = shot.shape.is_picture
    for has_references in dict.fromkeys(bool(each.shot.references) for each in shots):
        dit = components.dit(has_references, is_picture)
        doubts = [] if is_picture else check_partition(dit.partition, has_references, request.allow_hybrid)
        loras, video_vae = components.loras(dit), components.video_vae(is_picture)
        audio_vae = None if is_picture else components.audio_vae()
        text_encoder = components.text_encoder()
        check_fit(dit, text_encoder)
        for line in *doubts, *loras.notes(), *loras.partition_notes(dit.partition):
            context.note(line)
    if not (is_picture or shot.placement.REFINES or demo.is_demo(text_encoder.weights.path)):
        for line in bare_prompt_notes(prompt):
            context.note(line)
    if components.options.audio_vae is not None and is_picture and components.has_only_h3_image:
        raise H3Error("H3-Image makes no sound, so it takes no audio VAE. Remove audio_vae (--audio-vae).")
    if isinstance(shot.placement, Refinement | VideoRefinement):
        # An older draft has each by its file's name alone.
        names = [name for lora in loras.loras for name in (lora.choice.name, lora.choice.path.name)]
        shot.placement.finish.note_loras(shot.placement.draft_settings, names, context.note)
    options, recipe, upscaler = request.changed(), recipe_of(dit, loras), None
    if wants_upscaler(options, shot) or request.upscaler != AUTO:
        upscaler = components.upscaler(request.upscaler)
    sampler = settle(options, recipe, shot, upscaler is not None, bool(loras.loras), context.note)
    # By its path, so that a rank opens the same file.
    sampler = replace(sampler, upscaler=str(upscaler.weights.path.absolute()) if upscaler else NO_UPSCALER)
    lifts_through_pixels = sampler.low_res_steps and upscaler is None
    if lifts_through_pixels or any(each.shot.encodes_pictures for each in shots):
        video_vae.config.check_encoder()
    if not hasattr(request, "denoise"):
        sampler.check_from_noise(recipe)
    shot.placement.review(shot, prompt, sampler, context.note)
    return Render(request, shots, sampler, dit, loras, text_encoder, video_vae, audio_vae, upscaler)


def _finish(components: Components, request: RefineRequest, has_references: bool) -> Finish:
    dit = components.dit(has_references)
    is_2k = recipe_of(dit, components.loras(dit)).is_finishing
    upscaler = components.upscaler(request.upscaler)
    return Finish(request.width, request.height, request.scale, upscaler, is_2k, request.drop_media)


def _sized_for_demo(components: Components, request: OneShotRequest) -> OneShotRequest:
    """Gives a request with a preset the demo model's own picture sizes, since that model knows no others."""
    if request.preset is None or request.width or request.height or request.megapixels:
        return request
    if not user_path(components.options.model).samefile(demo.DEMO_MODEL):
        return request
    factor = 1 if request.preset == DRAFT else 2
    return replace(request, width=factor * demo.WIDTH, height=factor * demo.HEIGHT)


def make(components: Components, context: Context, render: Render) -> Film:
    """Encodes a render's prompts with Qwen and its media with the VAEs, and then denoises it."""
    team = components.team
    if components.options.devices > 1:
        team = crew_of(components, joined=True)
    if team is not None:
        check_heads(render.dit.config.block.heads, team.count)
    with context.releasing_memory("Encoding"):
        plan = _encode(context, render)
        if render.request.previews:
            context = with_previews(context, render.video_vae)

    def run(number: int, job: Job) -> Sampled:
        if team is None:
            return sample_here(components, context, job)
        messages = [job_message(components, context, job)] * team.count
        return read_sampled(team.run(messages, context.tell, context.stop_if_cancelled)[0])

    with ExitStack() as stack:
        if team is not None:
            stack.enter_context(lending_device(team, components, context))
        elif render.sampler.low_res_steps:  # both sizes take turns at one DiT
            stack.enter_context(components.keeping_networks())
            context = replace(context, networks=components.context.networks)
        return run_passes(plan, render.sampler, run, context.log)


def with_previews(context: Context, video_vae: VideoVaePart) -> Context:
    """Returns a context in which each sampling step's event has a preview, in this VAE's colours."""
    if not video_vae.config.has_encoder:
        context.note("There are no previews, because their colours come from the video VAE's encoder.")
        return context
    return replace(context, preview_colours=fit_colours(frame_encoder(context, video_vae)))


def _encode(context: Context, render: Render) -> Plan:
    texts = encode_texts(context, render.text_encoder, render.shots)
    shots = [each.shot for each in render.shots]
    vaes = own_vaes(context, render.video_vae, render.audio_vae)
    film, conditions = encode_shots(shots, vaes, also_small=bool(render.sampler.low_res_steps))
    takes = []
    for (prompt, shot), text, own in zip(render.shots, texts, conditions, strict=True):
        takes.append(Take(Task.of(shot), prompt, text, own, record=render.record(shot)))
    return Plan(film, takes)
