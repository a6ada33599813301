"""Decoders that cost nothing and whose output is known, for tests of what happens after decoding."""

from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F

from comfyui_h3.h3.base.reporting import no_progress
from comfyui_h3.h3.diffusion.geometry import CELL, SAMPLES_PER_LATENT, latent_at
from comfyui_h3.h3.media.formats import DEFAULT_CRF, settings_tags
from comfyui_h3.h3.pipeline.deliver.delivery import export
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.h3.request.request import Delivery

_LATENT_OF_FRAME = [latent_at(frame) for frame in range(22)]


def draw(latent):
    """A window's first three channels as smooth colours."""
    colours = 0.5 + 0.1 * latent[0, :3, _LATENT_OF_FRAME].transpose(0, 1)
    return F.interpolate(colours, scale_factor=CELL, mode="bilinear").permute(0, 2, 3, 1)


def play(latent):
    """A tone on each side, whose phase is the latent's own."""
    time = torch.arange(latent.shape[-1] * SAMPLES_PER_LATENT) / 32_000
    return 0.4 * torch.sin(2 * torch.pi * torch.tensor([[110], [170]]) * time + 9 * latent[0, 0, :, :1])


def delivered(film, path, decode=draw, codec=None, crf=DEFAULT_CRF, **playing):
    """Writes the film as `Clip.save` does, and gives the notes."""
    delivery, notes = Delivery(codec=codec, **playing), []
    played = Playback.of(film, delivery)
    format = delivery.format_over(Path(path), played.footage)
    keywords = {"crf": crf, "tags": settings_tags(played.settings), "progress": no_progress}
    export(path, format, played, decode, lambda: play, **keywords, note=notes.append)
    return "\n".join(notes)


def pictures_in(path, format="rgb24"):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format=format) for frame in file.decode(video=0)])


def sound_in(path):
    """[channels, samples] as floats, and their rate."""
    with av.open(path) as file:
        floats = av.AudioResampler("fltp")
        pieces = [piece.to_ndarray() for frame in file.decode(audio=0) for piece in floats.resample(frame)]
        return np.concatenate(pieces, axis=1), file.streams.audio[0].codec_context.rate
