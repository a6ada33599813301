"""What `generate` and `extend` share: their flags, and the stages from a request to a file."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..files import user_path
from ..parallel.place import Place, check_heads
from ..recipe import Recipe, render_settings
from ..request.shot import Shot
from .console import Console
from .keeping import add_keeping_flags, open_store
from .loras import add_lora_flags, lora_files, open_loras
from .model import add_hybrid_flag, add_model_flags, gigabytes, open_context, open_model, picked_files
from .output import add_output_flags, check_output_flags, is_still, write_output
from .parser import Result
from .ranks import Work, add_devices_flag, run_on_ranks
from .recipe import add_recipe_flags, read_recipe
from .request import add_request_flags, request_files
from .speed import add_speed_flags, read_speed

if TYPE_CHECKING:
    from ..checkpoints.folders import CheckpointFolder
    from ..checkpoints.parts import DiTPart, VideoVaePart
    from ..job import Job
    from ..latents import Latents
    from ..lora.stack import LoraStack
    from ..parallel.ranks import Ranks
    from ..stages.context import Context


# Gives the prompt and the shot.
ReadRequest = Callable[[Console], tuple[str, Shot]]


class _Sampler(NamedTuple):
    """What every rank opens."""

    context: "Context"
    checkpoint: "CheckpointFolder"
    dit: "DiTPart"
    video_vae: "VideoVaePart"
    loras: "LoraStack"
    recipe: Recipe


def add_render_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_devices_flag(parser)
    add_lora_flags(parser)
    add_output_flags(parser)
    add_request_flags(parser)
    add_recipe_flags(parser)
    add_speed_flags(parser)
    add_hybrid_flag(parser)
    add_keeping_flags(parser)
    add = parser.add_argument
    add("--save-latents", type=user_path, metavar="F", help="also save the latents, to decode or extend later")
    add(
        "--low-memory",
        action="store_true",
        help="slower, in the least memory; on by itself when memory runs out",
    )


def render(options: Namespace, console: Console, read: ReadRequest, inputs: Sequence[Path] = ()) -> Result:
    """`inputs` are the files that `read` needs beyond those of the flags."""
    return run_on_ranks(options, console, partial(prepare_render, options, read, inputs))


def prepare_render(
    options: Namespace, read: ReadRequest, inputs: Sequence[Path], place: Place, console: Console
) -> Work:
    """Only the first rank reads the request, keeps work and writes. The others need just the weights."""
    read_recipe(options, Recipe())
    if place.rank:
        return partial(_assist, options, _open_sampler(options, place, console))
    taken = [*inputs, *request_files(options), *picked_files(options).values(), *lora_files(options)]
    check_output_flags(options, options.save_latents, taken)
    prompt, shot = read(console)
    sampler = _open_sampler(options, place, console)

    from ..checkpoints.parts import check_fit
    from ..job import Job
    from ..latent_file import save_film
    from ..parallel.agreement import send_job
    from ..stages.encode import encode_clip, encode_text

    checkpoint, dit, loras, recipe = sampler.checkpoint, sampler.dit, sampler.loras, sampler.recipe
    video_vae, audio_vae = sampler.video_vae, checkpoint.audio_vae()
    text_encoder = checkpoint.text_encoder()
    check_fit(dit, text_encoder)
    store = open_store(options, console)

    def work(ranks: "Ranks") -> Result:
        context = replace(_shared_context(options, sampler, ranks), store=store)
        with context.draining("Encoding"):
            text = encode_text(context, text_encoder, prompt, shot)
            conditions, film = encode_clip(context, video_vae, audio_vae, shot)
        job = Job(recipe, text, conditions, film.latents, film.soundtrack is not None)
        send_job(ranks, job)
        latents, speed = _sample(options, context, sampler, job)
        names = [[lora.choice.path.name, lora.choice.strength] for lora in loras.loras]
        film = film.with_latents(latents, render_settings(prompt, recipe, dit.weights.path, names, speed))
        if options.save_latents is not None:
            save_film(film, options.save_latents)
        result = write_output(options, context, film, video_vae, audio_vae, console)
        return result | {"latents": options.save_latents and str(options.save_latents)}

    return work


def _assist(options: Namespace, sampler: _Sampler, ranks: "Ranks") -> Result:
    from ..parallel.agreement import receive_job
    from ..stages.save import help_save_video

    context = _shared_context(options, sampler, ranks)
    _sample(options, context, sampler, receive_job(ranks, sampler.recipe))
    if not is_still(options.output):
        help_save_video(context, sampler.video_vae)
    return {}


def _sample(
    options: Namespace, context: "Context", sampler: _Sampler, job: "Job"
) -> tuple["Latents", dict[str, Any]]:
    """With the faster ways that it took, for the clip's settings."""
    from ..stages.sample import plan, sample

    paths = plan(context, sampler.dit, job, sampler.loras, read_speed(options))
    return sample(context, sampler.dit, job, sampler.loras, paths), paths.settings


def _open_sampler(options: Namespace, place: Place, console: Console) -> _Sampler:
    checkpoint = open_model(options)  # first, since a mistyped folder need not wait for torch

    from ..checkpoints.partition import check_partition

    ram = gigabytes("--weight-ram", options.weight_ram)
    context = replace(open_context(options, console, place), low_memory=options.low_memory, ram_budget=ram)
    has_references = any(flag.frame is None for flag in options.media)
    dit = checkpoint.dit(has_references)
    check_heads(dit.config.block.heads, place.ranks)
    for line in check_partition(dit.partition, has_references, options.allow_hybrid):
        console.note(line)
    loras = open_loras(options, dit.config, console)
    turbo = loras.turbo
    recipe = read_recipe(
        options, Recipe(turbo.steps, shifts=turbo.shifts) if turbo else Recipe(shifts=dit.shifts)
    )
    return _Sampler(context, checkpoint, dit, checkpoint.video_vae(), loras, recipe)


def _shared_context(options: Namespace, sampler: _Sampler, ranks: "Ranks") -> "Context":
    from ..parallel.agreement import check_alike
    from ..parallel.joining import use_device

    values = {
        "sampling settings": sampler.recipe,
        "--attention and --lora-mode": read_speed(options),
        "precision": sampler.context.dtype,
        "kind of output": is_still(options.output),
        "--low-memory": options.low_memory,
        "LoRA settings": ([strength for _, strength in options.lora], options.lora_skip_adaln),
        "--qkv-order": options.qkv_order,
    }
    files = {
        "diffusion model": sampler.dit.weights.files.paths,
        "video VAE": sampler.video_vae.weights.files.paths,
        "LoRAs": lora_files(options),
    }
    check_alike(ranks, values, files)
    use_device(ranks, sampler.context.device)
    return replace(sampler.context, ranks=ranks)
