"""The prompt through Qwen, and the shot's media through the VAEs."""

from functools import cache

import torch

from ..checkpoints.parts import AudioVaePart, TextEncoderPart, VideoVaePart
from ..devices import release_memory
from ..encoding import encode_shot
from ..film import Film
from ..keeping.identity import digest, part_identity
from ..keeping.prompt_cache import cached_text
from ..latents import Condition
from ..models.dit import Text
from ..request.shot import Shot
from .context import Context


@torch.no_grad()
def encode_text(context: Context, part: TextEncoderPart, prompt: str, shot: Shot) -> Text:
    shown = part.presenter.present(prompt, shot.shown())
    encoder = None if context.store is None else digest(part_identity(part), context.dtype, context.device.type)

    def encode() -> Text:
        progress = context.watch("Reading the prompt")
        return Text(part.encoder.encode(shown, context.device, context.dtype, progress), shown.tags)

    return cached_text(context.store, encoder, shown, encode, context.note)


@torch.no_grad()
def encode_clip(
    context: Context, video_vae: VideoVaePart, audio_vae: AudioVaePart, shot: Shot
) -> tuple[list[Condition], Film]:
    """The shot's conditions, and the film whose last segment is to be sampled."""
    device = context.device
    release_memory(device)
    # Each is loaded only if the shot has something for it.
    pictures = cache(lambda: video_vae.load(device, without="decoder"))
    sounds = cache(lambda: audio_vae.load(device, without="decoder"))
    return encode_shot(
        shot,
        lambda frames: pictures().encode(frames, device),
        lambda samples: sounds().encode(samples.to(device)).cpu(),
        context.watch("Encoding the media"),
    )
