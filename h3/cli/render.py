"""What `generate` and `extend` share: the sampling flags, and the stages from a request to a file."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import H3Error
from ..recipe import Recipe
from ..schedule import DEFAULT_SPACING, DEFAULT_STEPS, SPACINGS
from ..shot import Shot
from ..solvers import DEFAULT_SOLVER, SOLVERS
from .console import Console
from .loras import add_lora_flags, lora_files, open_loras
from .model import add_model_flags, open_context, open_model, picked_files
from .output import add_output_flags, check_output_flags, open_output
from .parser import Result, user_path
from .request import add_request_flags, request_files

STATE_DIR_VARIABLE = "H3_STATE_DIR"


def add_render_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_lora_flags(parser)
    add_output_flags(parser)
    add_request_flags(parser)
    add = parser.add_argument
    add(
        "--steps",
        type=int,
        metavar="N",
        help=f"model forwards; default: a turbo LoRA's own, else {DEFAULT_STEPS}",
    )
    add("--seed", type=int, default=0, metavar="N", help="default %(default)s")
    add("--solver", choices=list(SOLVERS), default=DEFAULT_SOLVER, help="default %(default)s, the reference's")
    add(
        "--spacing",
        choices=list(SPACINGS),
        default=DEFAULT_SPACING,
        help="where the steps fall; cosine suits adams",
    )
    add("--save-latents", type=user_path, metavar="F", help="also save the latents, to decode or extend later")
    add("--allow-hybrid", action="store_true", help="use FL2VA weights with references, or Ref2VA without")
    add(
        "--low-memory",
        action="store_true",
        help="slower, in the least memory; on by itself when memory runs out",
    )
    keeping = parser.add_mutually_exclusive_group().add_argument
    keeping(
        "--state-dir",
        type=user_path,
        metavar="DIR",
        help="where steps and prompts are kept; default: your cache folder",
    )
    keeping("--no-resume", action="store_true", help="keep nothing on disk, and use nothing that was kept")


def check_render_flags(options: Namespace, inputs: Sequence[Path] = ()) -> None:
    _recipe(options, Recipe())
    if not options.model.exists():
        raise H3Error(f"The model folder {options.model} does not exist. Check the name.")
    read = [*inputs, *request_files(options), *picked_files(options).values(), *lora_files(options)]
    check_output_flags(options, options.save_latents, read)


def render(options: Namespace, prompt: str, shot: Shot, console: Console) -> Result:
    from ..checkpoints.partition import check_partition
    from ..checkpoints.parts import check_fit
    from ..job import Job
    from ..keeping.store import Store
    from ..latent_file import save_film
    from ..stages.encode import encode_clip, encode_text
    from ..stages.sample import sample

    store = None if options.no_resume else Store(options.state_dir or _default_state_dir(), console.note)
    context = replace(open_context(options, console), store=store, low_memory=options.low_memory)
    checkpoint = open_model(options)
    dit = checkpoint.dit(bool(shot.references))
    for line in check_partition(dit.partition, bool(shot.references), options.allow_hybrid):
        console.note(line)
    loras = open_loras(options, dit.config, console)
    video_vae, audio_vae = checkpoint.video_vae(), checkpoint.audio_vae()
    save = open_output(options, context, checkpoint, console)
    text_encoder = checkpoint.text_encoder()
    check_fit(dit, text_encoder)
    turbo = loras.turbo
    recipe = _recipe(options, Recipe(turbo.steps, shifts=turbo.shifts) if turbo else Recipe(shifts=dit.shifts))

    with context.draining("Encoding"):
        text = encode_text(context, text_encoder, prompt, shot)
        conditions, film = encode_clip(context, video_vae, audio_vae, shot)
    latents = sample(
        context, dit, Job(recipe, text, conditions, film.latents, film.soundtrack is not None), loras
    )
    weights = {
        "model": dit.weights.path.name,
        "loras": [[lora.choice.path.name, lora.choice.strength] for lora in loras.loras],
    }
    film = film.with_latents(latents, {"prompt": prompt, **recipe.to_json(), **weights})
    if options.save_latents is not None:
        save_film(film, options.save_latents)
    return save(film) | {"latents": options.save_latents and str(options.save_latents)}


def _recipe(options: Namespace, usual: Recipe) -> Recipe:
    steps = usual.steps if options.steps is None else options.steps
    return replace(usual, steps=steps, seed=options.seed, solver=options.solver, spacing=options.spacing)


def _default_state_dir() -> Path:
    if named := os.environ.get(STATE_DIR_VARIABLE):
        return Path(named)
    variable, usual = {
        "win32": ("LOCALAPPDATA", "AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", ".cache"))
    return Path(os.environ.get(variable) or Path.home() / usual) / "h3pack"
