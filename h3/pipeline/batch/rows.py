"""What a batch's stages share: preparing its rows, reporting on each, and surviving a row's failure."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...base.reporting import Event, H3Error, Reporter
from ...request.shot import Shot
from ..components import Components
from ..context import Context
from ..render import Render, prepare
from .identities import Identities, Keys
from .items import Item, Target
from .ledger import Ledger


@dataclass
class Batch:
    """One run of a batch: its clips in the list's order, its model, its destination and its record."""

    components: Components
    reporter: Reporter
    target: Target
    ledger: Ledger
    items: Sequence[Item] = ()
    identities: Identities = field(default_factory=Identities)
    _stopped_by: BaseException | None = None

    def prepared(self, wanted: Collection[Item], is_quiet: bool = False) -> Iterator[tuple[Item, Render]]:
        """Prepares the wanted clips one at a time, since a whole list's media would not fit in memory.

        In a film, each follows the last one before it that could be prepared.
        """
        before: Shot | None = None
        wanted = set(wanted)
        is_chained = self.target.is_film and bool(wanted)
        for item in self.items:
            if item not in wanted and not is_chained:
                continue
            render = None
            with self.working_on(item, is_quiet) as context:
                render = prepare(self.components, context, item.request, before)
                if item.checked_as is not None and item.checked_as != self.keys(context, item, render):
                    raise H3Error("a file that it reads, or the film before it, changed while the batch ran.")
            if render is not None and is_chained:
                before = render.shot
            if render is not None and item in wanted and item.error is None:
                yield item, render

    def keys(self, context: Context, item: Item, render: Render) -> Keys:
        return self.identities.keys(context, render, item.delivery, item.format.name)

    @contextmanager
    def working_on(self, item: Item, is_quiet: bool = False) -> Iterator[Context]:
        """Gives the context for work on one clip, whose events name its row and whose errors are its own."""
        with self.surviving(item), self.components.working(self.reporter_of(item, is_quiet)) as context:
            yield context

    def reporter_of(self, item: Item, is_quiet: bool = False) -> Reporter:
        """Returns a reporter that keeps a clip's notes, and tells each once with the clip's row and seed."""

        def listen(event: Event) -> None:
            if event.kind == "note":
                if event.text in item.said:
                    return
                item.said.add(event.text)
                item.notes.append(event.text)
                event = event._replace(text=f"{item.row.location}: {event.text}")
            if not is_quiet:
                self.tell(event._replace(row=item.row.line, seed=item.request.seed))

        return Reporter(listen, self.reporter.cancel)

    @contextmanager
    def surviving(self, item: Item) -> Iterator[None]:
        """Records an error in the block as the clip's failure, so that the batch goes on.

        A cancel, an interrupt and whatever the callback raises still stop the batch.
        """
        try:
            yield
        except (ValueError, RuntimeError, OSError, MemoryError) as error:
            if error is self._stopped_by:
                raise
            self.fail(item, str(error) if isinstance(error, H3Error) else f"{type(error).__name__}: {error}")

    def fail(self, item: Item, cause: str) -> None:
        if item.error is None:
            item.error = self._without_scratch(cause)
            if item.checked_as is not None:  # before that, it is one of the list's faults
                self.reporter_of(item).log(f"{item.row.location} failed, and the batch goes on. {cause}")

    def announce(self, work: str, item: Item, numbers: dict[Item, int]) -> None:
        """Logs that a stage begins its work on a clip. `numbers` counts the clips of that stage from 1."""
        self.reporter_of(item).log(f"{work} clip {numbers[item]} of {len(numbers)} ({item.row.location}).")

    def tell(self, event: Event) -> None:
        try:
            self.reporter(event._replace(text=self._without_scratch(event.text)))
        except Exception as error:
            self._stopped_by = error
            raise

    def _without_scratch(self, text: str) -> str:
        return text.replace(str(self.ledger.scratch), str(self.target.folder))


def numbered(items: Collection[Item]) -> dict[Item, int]:
    return {item: number for number, item in enumerate(items, start=1)}
