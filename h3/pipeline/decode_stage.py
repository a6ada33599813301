"""From latents to a file."""

from pathlib import Path

import torch
from PIL import Image

from ..base.files import whole_file
from ..media.film import Film
from ..media.mp4 import DEFAULT_CRF
from ..weights.parts import AudioVaePart, VideoVaePart
from .context import Context
from .decoding import film_sound, film_still, to_levels
from .film_video import write_video
from .health.report import HealthReport
from .parallel_decoding import parallel_decoder
from .vaes import sound_decoder, window_decoder


@torch.no_grad()
def save_video(
    context: Context,
    film: Film,
    video_vae: VideoVaePart,
    audio_vae: AudioVaePart,
    path: Path,
    crf: int = DEFAULT_CRF,
) -> HealthReport:
    """Decodes the film into an MP4, and gives its health. Any other ranks must be in `help_decode`."""
    sound = film_sound(sound_decoder(context, audio_vae), film, context.note)
    decode = window_decoder(context, video_vae)
    if context.ranks.count > 1:
        decode = parallel_decoder(context.ranks, decode, film)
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
            suffix=path.suffix.lower(),
        )


@torch.no_grad()
def save_still(context: Context, film: Film, video_vae: VideoVaePart, path: Path) -> None:
    frame = film_still(window_decoder(context, video_vae), film, note=context.note)
    with whole_file(path) as file:
        Image.fromarray(to_levels(frame).numpy()).save(file, "PNG")
