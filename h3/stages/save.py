"""From latents to a file."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..checkpoints.parts import AudioVaePart, VideoVaePart
from ..decoding import DecodeWindow, film_frames, film_sound, film_still, to_levels
from ..devices import release_memory
from ..files import whole_file
from ..film import Film
from ..media.mp4 import DEFAULT_CRF, write_mp4
from .context import Context


@torch.no_grad()
def save_video(
    context: Context,
    film: Film,
    video_vae: VideoVaePart,
    audio_vae: AudioVaePart,
    path: Path,
    crf: int = DEFAULT_CRF,
) -> None:
    sound = decode_sound(context, film, audio_vae)
    frames = film_frames(window_decoder(context, video_vae), film, progress=context.watch("Decoding"))
    with whole_file(path) as file:
        write_mp4(file, film.canvas, (to_levels(frame).numpy() for frame in frames), sound.numpy(), crf)


@torch.no_grad()
def save_still(context: Context, film: Film, video_vae: VideoVaePart, path: Path) -> None:
    frame = film_still(window_decoder(context, video_vae), film)
    with whole_file(path) as file:
        Image.fromarray(to_levels(frame).numpy()).save(file, "PNG")


def decode_sound(context: Context, film: Film, part: AudioVaePart) -> Tensor:
    release_memory(context.device)
    vae = part.load(context.device)
    return film_sound(lambda latent: vae.decode(latent.to(context.device)), film, context.note)


def window_decoder(context: Context, part: VideoVaePart) -> DecodeWindow:
    release_memory(context.device)
    vae = part.load(context.device)
    return lambda latent: vae.decode_window(latent.to(context.device))
