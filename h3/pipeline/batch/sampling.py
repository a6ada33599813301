"""Runs a batch's long stages: encodes all its prompts, then all its media, and then denoises all its clips.

What lies between them waits on disk, so no network has to make way for another, and memory stays flat.
"""

import secrets
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ...base.errors import H3Error
from ...base.identity import digest
from ...base.progress import Reporter
from ...diffusion.latents import Condition
from ...media.film import Film, Segment
from ...models.dit.network import Text
from ...request.redo import Redo
from ..clip import Clip
from ..context import Context
from ..encode.media import encode_shot
from ..encode.prompts import encode_text, encoding_prompts
from ..render import Render, denoise
from ..store import Store
from ..vaes import frame_encoder, sound_encoder
from .items import Item
from .ledger import KeptClip
from .session import Session, film_with, stand_in

_Encode = Callable[[Item, Context, Render], object]


class Sampler:
    """A batch's sampler, for the `items` whose latents are not kept. In a film they come in playing order."""

    def __init__(self, session: Session, items: Sequence[Item]) -> None:
        self._session, self._ledger, self._items = session, session.ledger, items
        self._store = Store(session.ledger.scratch, session.reporter.note, sys.maxsize)
        self._new: dict[Item, KeptClip] = {}
        self._held: dict[
            Item, tuple[KeptClip, int]
        ] = {}  # the old take whose end stays, and for how many frames
        end = ""
        for item, following in zip(items, [*items[1:], None], strict=False):
            end = self._plan(item, end if item.overlap else "", following).end
        if not session.target.is_film:
            self._items = sorted(self._new, key=lambda item: item.order)

    def encode_all(self) -> None:
        def encode_media(item: Item, context: Context, render: Render) -> None:
            with context.releasing_memory("Encoding"):
                self._media(item, context, render)

        if self._new:
            self._read_prompts()
        self._prepare([item for item in self._new if item.has_media], encode_media, "Encoding the media of")

    def denoise_all(self) -> None:
        failed: set[Item] = set()  # the items that follow one that has no latents
        following = dict(zip(self._items, self._items[1:], strict=False))

        def step(item: Item, previous: Clip | None) -> Clip:
            try:
                with self._session.surviving(item):
                    if item not in self._new:
                        return self._session.call(item, partial(from_take, self._session, item), previous)
                    if item.overlap and item in failed:
                        raise H3Error("it goes on from the clip before, which failed.")
                    if item.error is None:
                        self._announce("Sampling", item, self._new)
                        return self._session.call(item, partial(self._sample, item), previous)
                return self._session.call(item, stand_in, previous)
            finally:
                if item.error and item in following:
                    failed.add(following[item])

        self._run(step)

    def _plan(self, item: Item, after: str, following: Item | None) -> KeptClip:
        kept = self._ledger.take(item.take_key)
        if kept is not None and kept.after == after:
            return kept
        take = KeptClip(item.take_key, after, secrets.token_hex(8))
        if following is not None and (old := self._old_end(item, following)):
            take, self._held[item] = take._replace(end=old.end), (old, following.overlap)
        self._new[item] = take
        return take

    def _old_end(self, item: Item, following: Item) -> KeptClip | None:
        """Finds the old take that the next clip goes on from. Keeping its end spares remaking the next clip."""
        can_hold = "last_frame" not in item.keywords and item.overlap + following.overlap < item.frames
        if not (can_hold and following.overlap and (next_take := self._ledger.take(following.take_key))):
            return None
        others = {other.take_key for other in self._items if other is not item}
        spare = (take for take in self._ledger.takes_ending(next_take.after) if take.key not in others)
        return next((take for take in spare if self._ledger.load(take).frames > item.overlap), None)

    def _run(self, step: Callable[[Item, Clip | None], Clip]) -> None:
        if self._new:
            with self._session.components.keeping_networks():
                self._session.walk(self._items, step)

    def _announce(self, work: str, item: Item, among: Collection[Item]) -> None:
        number = [each for each in self._items if each in among].index(item) + 1
        self._session.log(f"{work} clip {number} of {len(among)} ({item.row.location}).")

    def _prepare(self, items: Collection[Item], encode: _Encode, work: str) -> None:
        """Runs an encoding step for each item, leaving the result in the store for the same call to find."""

        def make(item: Item, context: Context, render: Render) -> Film:
            if item in wanted and item.error is None:
                self._announce(work, item, wanted)
                with self._session.surviving(item):
                    check_unchanged(self._session, item, context, render)
                    encode(item, context, render)
            return stand_in(context, render)

        if wanted := set(items):
            self._run(lambda item, previous: self._session.call(item, partial(make, item), previous))

    def _read_prompts(self) -> None:
        """Encodes the new clips' prompts through a queue, so that many share one read of the text encoder."""
        session, components = self._session, self._session.components
        queued: set[str] = set()

        def enqueue(item: Item, own: Context, render: Render) -> None:
            key = session.identities.request(own, render, item.keywords)
            if key not in queued and self._store.read(key) is None:
                shown = render.text_encoder.processor.process(render.prompt, render.shot.shown())
                queue.add(shown, partial(keep, key), own.note, partial(session.surviving, item))
                queued.add(key)

        def keep(key: str, text: Text) -> None:
            self._store.write(key, text._asdict())

        with (
            components.working(Reporter(session.tell), goes_on=True) as context,
            context.releasing_memory("Encoding"),
            encoding_prompts(context, components.text_encoder()) as queue,
        ):
            self._prepare(self._new, enqueue, "Reading the prompt of")

    def _text(self, item: Item, context: Context, render: Render) -> Text:
        key = self._session.identities.request(context, render, item.keywords)
        if (stored := self._store.read(key)) is None:
            stored = encode_text(context, render.text_encoder, render.prompt, render.shot)._asdict()
            self._store.write(key, stored)
        return Text(**stored)

    def _media(self, item: Item, context: Context, render: Render) -> tuple[list[Condition], Film]:
        video_vae = digest(render.video_vae.weights.identity, context.device.type)  # a card encodes in float16
        frames = self._stored(frame_encoder(context, render.video_vae), video_vae)
        sound = self._stored(sound_encoder(context, render.audio_vae), render.audio_vae.weights.identity)
        return encode_shot(render.shot, frames, sound)

    def _stored(self, encode: Callable[[Tensor], Tensor], vae: str) -> Callable[[Tensor], Tensor]:
        def encode_once(media: Tensor) -> Tensor:
            if (stored := self._store.read(key := digest(vae, media))) is None:
                self._store.write(key, stored := {"latent": encode(media)})
            return stored["latent"]

        return encode_once

    def _sample(self, item: Item, context: Context, render: Render) -> Film:
        check_unchanged(self._session, item, context, render)
        shot, index = render.shot, -1
        if item in self._held:
            render, index = self._with_held_end(item, context, render)
        film = denoise(context, render, self._text(item, context, render), *self._media(item, context, render))
        latents, settings = film.segments[index].latents, film.clip_settings[index]
        self._ledger.keep(self._new[item], Film((Segment(latents),), settings=settings))
        item.status = "made"
        return film_with(shot, latents, settings)

    def _with_held_end(self, item: Item, context: Context, render: Render) -> tuple[Render, int]:
        """Turns a render into a redo of the old take that keeps its end. Also returns the clip's index."""
        (old, frames), shot = self._held[item], render.shot
        *before, own = stand_in(context, render).segments
        old_segment = replace(own, latents=self._ledger.load(old).latents)
        film = Film((*before, old_segment, replace(own, overlap=frames)), shot.soundtrack)
        context.note(f"Its last {frames} frames stay as they were, since the next clip goes on from them.")
        shot = replace(shot, previous=None, redo=Redo(film, len(before)))
        return replace(render, shot=shot), len(before)


def from_take(session: Session, item: Item, context: Context, render: Render) -> Film:
    """Returns the film with a clip's kept latents in place of sampling them. It serves as a `Make`."""
    check_unchanged(session, item, context, render)
    if (take := session.ledger.take(item.take_key)) is None:
        raise H3Error("its latents were removed while the batch ran.")
    kept = session.ledger.load(take)
    return film_with(render.shot, kept.latents, kept.settings)


def check_unchanged(session: Session, item: Item, context: Context, render: Render) -> None:
    """Refuses a clip whose inputs changed while the batch ran, since it would be recorded under a wrong key."""
    if session.identities.latents(context, render, item.keywords) != item.key:
        raise H3Error("a file that it reads, or the film before it, changed while the batch ran.")
