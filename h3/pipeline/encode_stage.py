"""Encodes the prompt with Qwen, and the shot's media with the VAEs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch

from ..base.identity import digest
from ..base.memory import SPARE_BYTES, free_bytes, release_memory
from ..base.progress import Progress
from ..diffusion.latents import Condition
from ..media.film import Film
from ..models.dit import Text
from ..models.kept_weights import KeptWeights
from ..request.qwen_inputs import QwenInputs
from ..request.shot import Shot
from ..weights.parts import AudioVaePart, TextEncoderPart, VideoVaePart
from .context import Context
from .encoding import encode_shot
from .prompt_cache import cached_text
from .prompt_queue import PromptQueue, fit_together
from .vaes import frame_encoder, sound_encoder


@torch.no_grad()
def encode_text(context: Context, part: TextEncoderPart, prompt: str, shot: Shot) -> Text:
    shown = part.processor.process(prompt, shot.shown())
    encoder = None if context.store is None else _identity(context, part)

    def encode() -> Text:
        kept = None
        if context.networks is not None:
            context.networks.make_room(
                part.encoder.working_bytes(len(shown.ids), context.device, context.dtype)
            )
            kept = context.networks.text_weights
        progress = context.watch("Reading the prompt")
        return Text(part.encoder.encode(shown, context.device, context.dtype, progress, kept), shown.tags)

    return cached_text(context.store, encoder, shown, encode, context.note)


@contextmanager
def encoding_prompts(
    context: Context, part: TextEncoderPart, progress: Progress | None = None
) -> Iterator[PromptQueue[QwenInputs]]:
    """Gives a queue that encodes any number of prompts. All have been encoded when the block ends."""
    encoder = _GroupEncoder(context, part)
    progress = progress or context.watch("Reading the prompt")
    queue = PromptQueue(encoder, _identity(context, part), context.store, progress)
    try:
        yield queue
        queue.finish()
    finally:
        encoder.between_groups.release()


def _identity(context: Context, part: TextEncoderPart) -> str:
    return digest(part.weights.identity, context.dtype, context.device.type)


class _GroupEncoder:
    """An adapter through which a queue of prompts runs our own text encoder on a group at a time."""

    def __init__(self, context: Context, part: TextEncoderPart) -> None:
        self._context, self._encoder = context, part.encoder
        limit = math.inf
        if context.ram_budget is not None:
            limit = context.ram_budget // context.ranks.info.local_world_size
        self.between_groups = KeptWeights(lambda: limit)

    def fits(self, group: Sequence[QwenInputs]) -> bool:
        return fit_together(self._encoder, group, self._context.device, self._context.dtype, self._room)

    def encode(self, group: Sequence[QwenInputs], progress: Progress, is_last: bool) -> list[Text]:
        device, dtype, networks = self._context.device, self._context.dtype, self._context.networks
        kept = None
        if networks is None:
            release_memory(device)
        else:
            networks.make_room(self._encoder.group_bytes(group, device, dtype))
            kept = networks.text_weights
        if kept is None and (self.between_groups.nbytes or not is_last):
            kept = self.between_groups
        states = self._encoder.encode_group(group, device, dtype, progress, kept)
        return [Text(own, shown.tags) for own, shown in zip(states, group, strict=True)]

    @cached_property
    def _room(self) -> int:
        """The bytes that encoding may use: the device's free memory, and what idle networks would give up."""
        context = self._context
        release_memory(context.device)
        movable = 0 if context.networks is None else context.networks.all_resident_bytes()
        return context.per_rank(free_bytes(context.device)) + movable - SPARE_BYTES


@torch.no_grad()
def encode_clip(
    context: Context, video_vae: VideoVaePart, audio_vae: AudioVaePart, shot: Shot
) -> tuple[list[Condition], Film]:
    """Encodes a shot's media with our VAEs, and returns its conditions and the film to be sampled."""
    encoders = frame_encoder(context, video_vae), sound_encoder(context, audio_vae)
    return encode_shot(shot, *encoders, context.watch("Encoding the media"))
