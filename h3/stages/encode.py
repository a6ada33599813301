"""The prompt through Qwen, and the shot's media through the VAEs."""

from functools import cache

import torch

from ..checkpoints.parts import AudioVaePart, TextEncoderPart, VideoVaePart
from ..conditioning import encode_conditions
from ..devices import release_memory
from ..latents import Condition
from ..models.dit import Text
from ..shot import Shot
from .context import Context


@torch.no_grad()
def encode_text(context: Context, part: TextEncoderPart, prompt: str, shot: Shot) -> Text:
    shown = part.presenter.present(prompt, shot.shown())
    states = part.encoder.encode(shown, context.device, context.dtype, context.watch("Reading the prompt"))
    return Text(states, shown.tags)


@torch.no_grad()
def encode_media(
    context: Context, video_vae: VideoVaePart, audio_vae: AudioVaePart, shot: Shot
) -> list[Condition]:
    if not shot.media:
        return []
    device = context.device
    release_memory(device)
    # Each is loaded only if the shot has something for it.
    pictures, sounds = cache(lambda: video_vae.load(device)), cache(lambda: audio_vae.load(device))
    return encode_conditions(
        shot,
        lambda frames: pictures().encode(frames, device),
        lambda samples: sounds().encode(samples.to(device)).cpu(),
        context.watch("Encoding the media"),
    )
