"""A request that has been read and checked against its files, and the steps from there to a film."""

from dataclasses import dataclass
from typing import NamedTuple

from ..base.arguments import whole
from ..diffusion.latents import Condition
from ..diffusion.sampler_settings import SamplerSettings, render_settings
from ..media.film import Film
from ..models.dit.network import Text
from ..request.shot import Shot
from ..weights.lora.stack import LoraStack
from ..weights.partition import check_partition
from ..weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart, check_fit
from .components import Components
from .context import Context
from .encode.prompts import encode_clip, encode_text
from .parallel_render import send_job
from .sample.fast_paths import usual_sampling
from .sample.local_engine import plan, sample
from .sample.passes import Passes, passes_for
from .speed import Speed


class Sampling(NamedTuple):
    """The sampling options as the caller gave them. The model settles the rest."""

    steps: int | None
    seed: int
    solver: str
    spacing: str
    denoise: float


@dataclass(frozen=True, eq=False)
class Render:
    prompt: str
    shot: Shot
    sampler: SamplerSettings
    speed: Speed
    dit: DiTPart
    loras: LoraStack
    text_encoder: TextEncoderPart
    video_vae: VideoVaePart
    audio_vae: AudioVaePart


def check_render(
    components: Components,
    context: Context,
    prompt: str,
    shot: Shot,
    speed: Speed,
    sampling: Sampling,
    allow_hybrid: bool,
) -> Render:
    """Opens and checks the model's parts that a shot needs, loading none, and returns the render to make."""
    dit = components.dit(has_references=bool(shot.references))
    doubts = check_partition(dit.partition, bool(shot.references), allow_hybrid)
    loras, vaes = components.loras(dit), (components.video_vae(), components.audio_vae())
    check_fit(dit, text_encoder := components.text_encoder())
    if shot.encodes_pictures:
        vaes[0].config.check_encoder()
    for line in *doubts, *loras.notes(), *loras.partition_notes(dit.partition):
        context.note(line)
    usual_steps, shifts = usual_sampling(dit, loras)
    steps, seed, solver, spacing, strength = sampling
    steps = usual_steps if steps is None else whole("steps", steps)
    sampler = SamplerSettings(steps, whole("seed", seed), shifts, solver, spacing, strength)
    if shot.redo is not None:
        shot.redo.review(prompt, sampler, shot.shape.frames, context.note)
    return Render(prompt, shot, sampler, speed, dit, loras, text_encoder, *vaes)


def make(context: Context, render: Render) -> Film:
    """Encodes the prompt with Qwen and the media with the VAEs, and then denoises."""
    with context.releasing_memory("Encoding"):
        text = encode_text(context, render.text_encoder, render.prompt, render.shot)
        conditions, film = encode_clip(context, render.video_vae, render.audio_vae, render.shot)
    return denoise(context, render, text, conditions, film)


def denoise(context: Context, render: Render, text: Text, conditions: list[Condition], film: Film) -> Film:
    """Denoises a render's picture and sound together: in one pass, or in one for each window of an edit."""
    passes = passes_for(render.shot, film, render.sampler, text, conditions, context.log)
    return run_passes(context, render, passes)


def run_passes(context: Context, render: Render, passes: Passes) -> Film:
    dit, loras = render.dit, render.loras
    for job in passes:
        send_job(context.ranks, job, passes.is_last)
        fast_paths = plan(context, dit, job, loras, render.speed)
        passes.finish(sample(context, dit, job, loras, fast_paths))
    names = [[lora.choice.path.name, lora.choice.strength] for lora in loras.loras]
    path = dit.weights.path
    return passes.film(render_settings(render.prompt, render.sampler, path, names, fast_paths.settings))
