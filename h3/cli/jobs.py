"""The commands that run networks, once their flags are known to be good."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch

from ..checkpoints.folders import CheckpointFolder
from ..checkpoints.parts import VideoVaePart, check_fit
from ..devices import choose_device, compute_dtype
from ..film import Film, Segment
from ..geometry import FPS, STILL_FRAMES
from ..latent_file import load_film, save_film
from ..rendering import Renderer
from ..shot import Shot
from .console import Console

Result = dict[str, Any]


def generate(options: Namespace, prompt: str, shot: Shot, console: Console) -> Result:
    renderer = _renderer(options, console)
    checkpoint = CheckpointFolder(options.model)
    dit, video_vae = checkpoint.dit(), checkpoint.video_vae()
    save = _saver(options, checkpoint, video_vae, renderer, console)
    text_encoder = checkpoint.text_encoder()
    check_fit(dit, text_encoder)
    for line in shot.notes:
        console.note(line)

    text = renderer.encode_text(text_encoder, prompt, shot)
    conditions = renderer.encode_media(video_vae, shot)
    latents = renderer.sample(dit, text, conditions, shot.shape, options.steps, options.seed)
    settings = {"prompt": prompt, "seed": options.seed, "steps": options.steps, "shifts": list(dit.shifts)}
    film = Film((Segment(latents),), settings=settings)
    if options.save_latents is not None:
        save_film(film, options.save_latents)
    return save(film) | {"latents": options.save_latents and str(options.save_latents)}


def decode(options: Namespace, console: Console) -> Result:
    film = load_film(options.latents)
    checkpoint = CheckpointFolder(options.model)
    return _saver(options, checkpoint, checkpoint.video_vae(), _renderer(options, console), console)(film)


def _renderer(options: Namespace, console: Console) -> Renderer:
    device = choose_device(options.device)
    dtype = getattr(torch, options.dtype) if getattr(options, "dtype", None) else compute_dtype(device)
    return Renderer(device, dtype, console.watch, console.note)


def _saver(
    options: Namespace,
    checkpoint: CheckpointFolder,
    video_vae: VideoVaePart,
    renderer: Renderer,
    console: Console,
) -> Callable[[Film], Result]:
    """Opens all that saving needs now, so that a damaged VAE is found before sampling."""
    audio_vae = None if options.output.suffix.lower() == ".png" else checkpoint.audio_vae()

    def save(film: Film) -> Result:
        if audio_vae is None:
            if film.frames > STILL_FRAMES:
                console.note(f"The PNG is the first of {film.frames} frames.")
            renderer.save_still(film, video_vae, options.output)
        else:
            renderer.save_video(film, video_vae, audio_vae, options.output, options.crf)
        notes = list(console.notes)
        console.note(f"Wrote {options.output}.")
        size = {"width": film.canvas.width, "height": film.canvas.height, "frames": film.frames}
        return {
            **film.settings,
            "output": str(options.output),
            **size,
            "seconds": film.frames / FPS,
            "notes": notes,
        }

    return save
