"""The two steps from a request to a film: `prepare` checks everything, and `make` does the work."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from ..diffusion.schedule import SamplerSettings
from ..distributed.rank_info import check_heads
from ..media.film import Film
from ..request.request import TaskRequest
from ..request.shot import Prompted, Shot
from ..weights.lora.stack import LoraStack
from ..weights.partition import check_partition
from ..weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart, check_fit
from .components import Components
from .context import Context
from .encode.prompts import encode_texts
from .parallel import crew_of, job_message, lending_device, read_sampled
from .placements.media_record import record_media
from .placements.new import Task
from .reading import read_shots
from .sample.denoiser import Job, Sampled
from .sample.fast_paths import recipe_of
from .sample.local_engine import sample_job
from .sample.passes import Plan, Take, encode_shots, run_passes
from .sample.preview import fit_colours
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
    audio_vae: AudioVaePart

    @property
    def prompt(self) -> str:
        return self.shots[-1].prompt

    @property
    def shot(self) -> Shot:
        return self.shots[-1].shot


def prepare(
    components: Components, context: Context, request: TaskRequest, before: Shot | None = None
) -> Render:
    """Reads a request's media and checks the model's files from their headers, so a mistake costs no wait.

    `before` is a shot to follow that is still to be sampled, as in a batch's film.
    """
    shots = read_shots(request, context.note, before)
    prompt, shot = shots[-1]
    dit = components.dit(has_references=bool(shot.references))
    doubts = check_partition(dit.partition, bool(shot.references), request.allow_hybrid)
    loras, video_vae, audio_vae = components.loras(dit), components.video_vae(), components.audio_vae()
    text_encoder = components.text_encoder()
    check_fit(dit, text_encoder)
    if any(each.shot.encodes_pictures for each in shots):
        video_vae.config.check_encoder()
    for line in *doubts, *loras.notes(), *loras.partition_notes(dit.partition):
        context.note(line)
    recipe = recipe_of(dit, loras)
    sampler = SamplerSettings.of(request.changed(), recipe, context.note, getattr(request, "denoise", 1))
    if not hasattr(request, "denoise"):
        sampler.check_from_noise(recipe)
    shot.placement.review(shot, prompt, sampler, context.note)
    return Render(request, shots, sampler, dit, loras, text_encoder, video_vae, audio_vae)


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
            return sample_job(context, render.dit, render.loras, job)
        messages = [job_message(components, context, job)] * team.count
        return read_sampled(team.run(messages, context.tell, context.stop_if_cancelled)[0])

    with nullcontext() if team is None else lending_device(team, components, context):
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
    film, conditions = encode_shots(shots, own_vaes(context, render.video_vae, render.audio_vae))
    takes = []
    for (prompt, shot), text, own in zip(render.shots, texts, conditions, strict=True):
        takes.append(Take(Task.of(shot), prompt, text, own, media=record_media(shot)))
    return Plan(film, takes)
