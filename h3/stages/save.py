"""From latents to a file."""

from pathlib import Path

import torch
from PIL import Image

from ..checkpoints.parts import AudioVaePart, VideoVaePart
from ..decoding import DecodeSound, DecodeWindow, film_sound, film_still, to_levels
from ..devices import release_memory
from ..files import whole_file
from ..film import Film
from ..film_video import write_video
from ..health.report import HealthReport
from ..media.mp4 import DEFAULT_CRF
from ..parallel.windows import help_decode, shared_decoder
from .context import Context


@torch.no_grad()
def save_video(
    context: Context,
    film: Film,
    video_vae: VideoVaePart,
    audio_vae: AudioVaePart,
    path: Path,
    crf: int = DEFAULT_CRF,
) -> HealthReport:
    """Any other ranks are to be in `help_save_video`."""
    sound = film_sound(sound_decoder(context, audio_vae), film, context.note)
    decode = window_decoder(context, video_vae)
    if context.ranks.count > 1:
        decode = shared_decoder(context.ranks, decode, film)
    with whole_file(path) as file:
        return write_video(
            file,
            film,
            decode,
            sound,
            crf=crf,
            settings=film.settings,
            progress=context.watch("Decoding"),
            note=context.note,
        )


@torch.no_grad()
def help_save_video(context: Context, video_vae: VideoVaePart) -> None:
    help_decode(context.ranks, window_decoder(context, video_vae))


@torch.no_grad()
def save_still(context: Context, film: Film, video_vae: VideoVaePart, path: Path) -> None:
    frame = film_still(window_decoder(context, video_vae), film, note=context.note)
    with whole_file(path) as file:
        Image.fromarray(to_levels(frame).numpy()).save(file, "PNG")


def sound_decoder(context: Context, part: AudioVaePart) -> DecodeSound:
    release_memory(context.device)
    vae = part.load(context.device, without="encoder")
    return lambda latent: vae.decode(latent.to(context.device))


def window_decoder(context: Context, part: VideoVaePart) -> DecodeWindow:
    release_memory(context.device)
    vae = part.load(context.device, without="encoder")
    return lambda latent: vae.decode_window(latent.to(context.device))
