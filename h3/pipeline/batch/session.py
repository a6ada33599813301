"""What a batch's stages share: calling `generate` for one item, and surviving its failure."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ...base.errors import H3Error
from ...base.progress import Event, Reporter
from ...diffusion.latents import Latents
from ...media.film import Film, Segment, settings_of_clips
from ...request.shot import Shot
from ..clip import Clip
from ..components import Components
from ..context import Context
from ..render import Render
from .identities import Identities
from .items import Item, Target
from .ledger import Ledger

# Takes the place of a render's encoding and denoising.
Make = Callable[[Context, Render], Film]


@dataclass
class Session:
    generate: Callable[..., Clip]
    components: Components
    reporter: Reporter
    target: Target
    ledger: Ledger
    identities: Identities = field(default_factory=Identities)
    _stopped_by: BaseException | None = None

    def call(self, item: Item, make: Make, previous: Clip | None = None, is_quiet: bool = False) -> Clip:
        """Has `generate` read and check a batch item's request as usual, with `make` doing the render."""
        self.components.stop_if_cancelled()

        def listen(event: Event) -> None:
            if event.kind == "note":
                if event.text in item.said:
                    return
                item.said.add(event.text)
                item.notes.append(event.text)
                event = event._replace(text=f"{item.row.location}: {event.text}")
            if not is_quiet:
                self.tell(event)

        return self.generate(**item.keywords, previous=previous, callback=listen, _make=make)

    def walk(self, items: Sequence[Item], step: Callable[[Item, Clip | None], Clip]) -> Clip | None:
        """Runs `step` on each item in turn, with the film so far if there is one. Failed items are skipped."""
        film = None
        for item in items:
            with self.surviving(item):
                clip = step(item, film)
                film = clip if self.target.is_film else None
                del clip
        return film

    @contextmanager
    def surviving(self, item: Item) -> Iterator[None]:
        """Records an error in the block as the item's failure, so that the batch goes on.

        A cancel, an interrupt and whatever the callback raises still stop the batch.
        """
        try:
            yield
        except (ValueError, RuntimeError, OSError, MemoryError) as error:
            if error is self._stopped_by:
                raise
            cause = str(error) if isinstance(error, H3Error) else f"{type(error).__name__}: {error}"
            if item.key and item.error is None:  # before that, it is one of the list's faults
                self.tell(Event("log", f"{item.row.location} failed, and the batch goes on. {cause}"))
            item.error = item.error or self._without_scratch(cause)

    def tell(self, event: Event) -> None:
        try:
            self.reporter(event._replace(text=self._without_scratch(event.text)))
        except Exception as error:
            self._stopped_by = error
            raise

    def log(self, line: str) -> None:
        self.tell(Event("log", line))

    def _without_scratch(self, text: str) -> str:
        return text.replace(str(self.ledger.scratch), str(self.target.folder))


def film_with(shot: Shot, latents: Latents, settings: dict[str, Any]) -> Film:
    """Returns the film so far with this shot added as its last clip, which has these latents."""
    before = shot.previous.film if shot.previous else None
    segments, records = (before.segments, before.clip_settings) if before else ((), [])
    segment = Segment(latents, shot.overlap)
    return Film((*segments, segment), shot.soundtrack, settings_of_clips([*records, settings]))


def stand_in(context: Context, render: Render) -> Film:
    """Returns the film with a placeholder clip that takes no memory, for later rows to follow. A `Make`."""
    shape = render.shot.shape
    latents = Latents(*(torch.ones(1).expand(size) for size in (shape.video_latent, shape.audio_latent)))
    return film_with(render.shot, latents, {})
