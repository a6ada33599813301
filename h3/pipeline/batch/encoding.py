"""Runs a batch's first long stages: encodes all its prompts, and then all its media.

The results wait on disk, so no network has to make way for another, and memory stays flat.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ...base.identity import digest
from ...base.reporting import H3Error, Reporter
from ...diffusion.latents import Latents, Masks, conditions_from_tensors, conditions_to_tensors
from ...models.dit.network import Text
from ..encode.media import encode_conditions, unsampled, with_small_pictures
from ..encode.prompts import encoding_prompts
from ..sample.denoiser import Job
from ..store import Store
from ..vaes import own_vaes
from .items import Batch, Item


class Encodings:
    """The encoded prompts and media of a batch's clips, in its scratch folder."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._store = (
            batch,
            Store(batch.ledger.encoded, batch.reporter.note, sys.maxsize),
        )

    def read_prompts(self, items: Sequence[Item]) -> None:
        """Encodes the clips' prompts through a queue, so that many share one read of the text encoder."""
        batch, first_with = self._batch, {item.text_key: item for item in reversed(items)}
        firsts = [item for item in items if first_with[item.text_key] is item]

        def keep(key: str, text: Text) -> None:
            self._store.write(key, text._asdict())

        with (
            batch.components.working(Reporter(batch.tell, batch.reporter.cancel)) as context,
            context.releasing_memory("Encoding"),
            encoding_prompts(context, batch.components.text_encoder()) as queue,
        ):
            for item, render in batch.prepared(firsts):
                batch.announce("Reading the prompt of", item, firsts)
                with batch.working_on(item) as own:
                    media = render.shot.shown(), render.shot.shown_labels()
                    shown = render.text_encoder.processor.process(render.prompt, *media)
                    queue.add(shown, partial(keep, item.text_key), own.note, partial(batch.surviving, item))
        for item in items:
            if error := first_with[item.text_key].error:
                batch.fail(item, error)

    def encode_media(self, items: Sequence[Item]) -> None:
        batch, with_media = self._batch, [item for item in items if item.has_media]
        with batch.components.keeping_networks():
            for item, render in batch.prepared(with_media):
                batch.announce("Encoding the media of", item, with_media)
                with batch.working_on(item) as context, context.releasing_memory("Encoding"):
                    vaes = own_vaes(context, render.video_vae, render.audio_vae)
                    frames = partial(self._once, vaes.encode_frames, render.vae_identities[0])
                    sound = partial(self._once, vaes.encode_sound, render.vae_identities[1])
                    if self._store.read(_media_key(item)) is None:
                        conditions = encode_conditions(render.shot, frames, sound)
                        if item.sampler.low_res_steps:
                            conditions = with_small_pictures(render.shot, conditions, frames)
                        self._store.write(_media_key(item), conditions_to_tensors(conditions))
                    if item.seams.has_soundtrack:
                        self._store.write(item.latents_key, {"audio": unsampled(render.shot, sound).audio})

    def job(self, item: Item) -> Job:
        """Builds the sampling job for a batch's clip from its encoded inputs, before any join to another."""
        conditions, given, masks = [], Latents.empty(item.shape), Masks()
        if item.has_media:
            conditions = conditions_from_tensors(self._read(_media_key(item)))
        if item.seams.has_soundtrack:
            given = given._replace(**self._read(item.latents_key))
            masks = item.seams.holding_soundtrack(item.shape)
        return Job(item.sampler, Text(**self._read(item.text_key)), conditions, given, masks)

    def _once(self, encode: Callable[[Tensor], Tensor], vae: str, media: Tensor) -> Tensor:
        """Encodes media with a VAE, or reuses the result if an earlier row of the batch had the same."""
        key = digest(vae, media)
        stored = self._store.read(key)
        if stored is None:
            stored = {"latent": encode(media)}
            self._store.write(key, stored)
        return stored["latent"]

    def _read(self, key: str) -> dict[str, Tensor]:
        stored = self._store.read(key)
        if stored is None:
            raise H3Error("its encoded prompt or media could not be kept. Make room on the output's drive.")
        return stored


def _media_key(item: Item) -> str:
    return f"media {item.text_key} {'in both sizes' if item.sampler.low_res_steps else ''}"
