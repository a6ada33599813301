"""The prompt through Qwen, and the shot's media through the VAEs."""

import torch

from ..base.identity import digest
from ..diffusion.latents import Condition
from ..media.film import Film
from ..models.dit import Text
from ..request.shot import Shot
from ..weights.parts import AudioVaePart, TextEncoderPart, VideoVaePart
from .context import Context
from .encoding import encode_shot
from .prompt_cache import cached_text
from .vaes import frame_encoder, sound_encoder


@torch.no_grad()
def encode_text(context: Context, part: TextEncoderPart, prompt: str, shot: Shot) -> Text:
    shown = part.processor.process(prompt, shot.shown())
    encoder = (
        None if context.store is None else digest(part.weights.identity, context.dtype, context.device.type)
    )

    def encode() -> Text:
        if context.networks is not None:
            context.networks.make_room(
                part.encoder.working_bytes(len(shown.ids), context.device, context.dtype)
            )
        progress = context.watch("Reading the prompt")
        return Text(part.encoder.encode(shown, context.device, context.dtype, progress), shown.tags)

    return cached_text(context.store, encoder, shown, encode, context.note)


@torch.no_grad()
def encode_clip(
    context: Context, video_vae: VideoVaePart, audio_vae: AudioVaePart, shot: Shot
) -> tuple[list[Condition], Film]:
    """The shot's conditions, and the film whose last segment is to be sampled."""
    encoders = frame_encoder(context, video_vae), sound_encoder(context, audio_vae)
    return encode_shot(shot, *encoders, context.watch("Encoding the media"))
