"""Decodes a film's latents with our own VAEs, and saves the result as a file."""

from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image

from ..base.files import whole_file
from ..diffusion.geometry import STILL_FRAMES
from ..media.settings_tags import settings_tags
from ..weights.parts import AudioVaePart, VideoVaePart
from .context import Context
from .decoder_attention import was_approximate
from .decoding import film_sound
from .delivery import deliver
from .health.report import HealthReport
from .outputs import Delivery, is_still
from .parallel_decoding import parallel_decoder
from .playback import Playback
from .vaes import sound_decoder, window_decoder


@torch.no_grad()
def save_film_as(
    context: Context,
    played: Playback,
    video_vae: VideoVaePart,
    open_audio_vae: Callable[[], AudioVaePart],
    path: Path,
    delivery: Delivery,
) -> HealthReport | None:
    """Decodes a film into a file, and returns its health. Unless it is a still, other ranks `help_decode`."""
    film, format = played.film, delivery.format_of(path)
    decode = window_decoder(context, video_vae, was_approximate(film))
    if is_still(path):
        if played.num_frames > STILL_FRAMES:
            context.note(
                f"The PNG is the first of {played.num_frames} frames. A name like f_%05d.png gives all."
            )
        (pixels,) = played.frames(decode, context.note, stop=1)
        with whole_file(path) as file:
            Image.fromarray(pixels).save(file, "PNG")
        return None
    sound = film_sound(sound_decoder(context, open_audio_vae()), film, context.note) if format.sound else None
    if context.ranks.count > 1:
        if format.picture:
            played.match_colours(decode, context.note)  # first, since its windows are not shared out
        decode = parallel_decoder(context.ranks, decode, film, played.num_frames if format.picture else 0)
    return deliver(
        path,
        format,
        played,
        decode,
        sound,
        crf=delivery.crf,
        tags=settings_tags(played.settings),
        progress=context.watch("Decoding"),
        note=context.note,
    )
