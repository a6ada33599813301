"""The state of a batch, which all its stages share: its destination, its clips and what has become of each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...base.identity import digest
from ...base.options import options_of
from ...base.reporting import Event, H3Error, Reporter
from ...base.writing import RESULT_IS_IN
from ...diffusion.geometry import DEFAULT_FRAMES, PICTURE_FRAMES, STILL_FRAMES, ClipShape
from ...diffusion.schedule import SamplerSettings
from ...media.formats import TIMELINE, FileFormat
from ...media.numbered import has_number
from ...request.request import CLIP_SUFFIXES, SUFFIXES, Delivery, NewRequest
from ...request.shot import Shot
from ...request.shot_list import NO_PROMPT, ListedShot, clip_name
from ..components import Components
from ..context import Context
from ..deliver.outputs import is_still
from ..placements.seams import Seams
from ..render import Render, prepare
from .identities import Identities, Keys
from .ledger import Ledger

Status = Literal["made", "rewritten", "unchanged", "failed"]
_LIKE_A_FILE = re.compile(r"\.(?:avi|gif|m4[av]|mp3|wmv|mpe?g|ogg|ogv|flv|csv|txt|jsonl?|h3latent)")
_ONLY_A_FILM = "A timeline is for a whole film, and not for each clip. Give -o a name such as film.otio."


class BatchClip(NamedTuple):
    """What became of one row of a batch, or of one of its seeds."""

    line: int  # in the list's file, or counted from 1 in a Python list
    output: Path  # its own file, or the film
    # "made" was sampled. "rewritten" was decoded again from its kept latents.
    status: Status
    seed: int
    prompt: str
    error: str | None
    notes: list[str]


@dataclass(frozen=True)
class Target:
    """The destination of a batch: a folder of clips, or one film's file."""

    path: Path
    is_film: bool
    title: str  # of the list
    suffix: str  # of the clips in a folder, if a format was asked for
    latents: Path | None
    has_pictures: bool = False  # its rows are H3-Image's

    @classmethod
    def of(
        cls, path: Path, title: str, format: str | None, latents: Path | None, has_pictures: bool = False
    ) -> "Target":
        own, asked = "" if path.is_dir() else path.suffix.lower(), f".{str(format).lower().lstrip('.')}"
        if asked == TIMELINE.suffix and own != asked:
            raise H3Error(_ONLY_A_FILM)
        if format is not None and asked not in SUFFIXES:
            names = ", ".join(suffix[1:] for suffix in CLIP_SUFFIXES)
            raise H3Error(f"There is no format called {format!r}: use {names}.")
        if (own and is_still(path)) or (own in SUFFIXES and has_number(path)) or _LIKE_A_FILE.fullmatch(own):
            raise H3Error(
                f"A batch cannot go into {path}. Name a folder for its clips, or one film such as film.mp4. "
                "For stills, name a folder and give --format png."
            )
        if own in SUFFIXES and format is not None and asked != own:
            raise H3Error(f"The film {path} cannot be a {asked}. Its extension picks its format.")
        if own in SUFFIXES and latents and str(latents.resolve()).casefold() == str(path.resolve()).casefold():
            raise H3Error(f"The film and its latents cannot both be {path}. Name a .h3latent for the latents.")
        if own in SUFFIXES and has_pictures:
            raise H3Error(f"H3-Image makes pictures, which cannot go into the film {path}. Name a folder.")
        suffix = "" if format is None else asked
        return cls(
            path.absolute(), own in SUFFIXES, title, suffix, latents and latents.absolute(), has_pictures
        )

    @property
    def folder(self) -> Path:
        return self.path.parent if self.is_film else self.path


@dataclass(eq=False)
class Item:
    """One clip of a batch, and all that the stages have learned of it. It holds no media and no latents."""

    row: ListedShot
    request: NewRequest
    delivery: Delivery
    output: Path
    latents: Path | None = None  # where the user wants them
    sheet: Path | None = None  # the contact sheet that it is on
    # The check of the list fills these in.
    prompt: str = ""
    shape: ClipShape = field(init=False)
    seams: Seams = field(init=False)
    sampler: SamplerSettings = field(init=False)
    record: dict[str, Any] = field(default_factory=dict)  # of its task, media and weights, for its settings
    has_media: bool = False  # for the VAEs to encode
    order: tuple[Any, ...] = ()  # clips that sort together run on the same loaded DiT
    checked_as: Keys | None = None  # by which a later stage knows that its inputs are still the same
    model_key: str = ""
    text_key: str = ""
    latents_key: str = ""  # in the record
    file_key: str = ""
    status: Status = "unchanged"
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    said: set[str] = field(default_factory=set)  # each stage reads the request again, and has the same notes

    @property
    def format(self) -> FileFormat:
        return self.delivery.format_of(self.output)

    @property
    def files(self) -> list[Path]:
        """The clip's output file, and its latents file if the user wants one."""
        return [self.output] if self.latents is None else [self.output, self.latents]

    def key_of(self, path: Path) -> str:
        """Returns the digest under which the ledger records this clip's output file or its latents file."""
        return digest(self.file_key, path == self.latents)

    def result(self) -> BatchClip:
        status = "failed" if self.error else self.status
        return BatchClip(
            self.row.line, self.output, status, self.request.seed, self.prompt, self.error, self.notes
        )


@dataclass
class Batch:
    """One run of a batch: its clips in the list's order, its model, its destination and its record."""

    components: Components
    reporter: Reporter
    target: Target
    ledger: Ledger
    identities: Identities
    items: Sequence[Item] = ()
    _numbers: dict[str, dict[Item, int]] = field(default_factory=dict)  # of the clips begun, for each stage
    _stopped_by: BaseException | None = None

    def prepared(self, wanted: Sequence[Item], is_quiet: bool = False) -> Iterator[tuple[Item, Render]]:
        """Prepares the wanted clips one at a time, since a whole list's media would not fit in memory.

        In a film, each follows the last one before it that could be prepared.
        """
        before: Shot | None = None
        is_chained, to_yield = self.target.is_film and bool(wanted), set(wanted)
        for item in self.items if is_chained else wanted:
            render = None
            with self.working_on(item, is_quiet) as context:
                render = prepare(self.components, context, item.request, before)
                if item.checked_as is not None and item.checked_as != self.keys(item, render):
                    raise H3Error("a file that it reads, or the film before it, changed while the batch ran.")
            if render is not None and is_chained:
                before = render.shot
            if render is not None and item in to_yield and item.error is None:
                yield item, render

    def keys(self, item: Item, render: Render) -> Keys:
        return self.identities.keys(render, item.delivery, item.format.name)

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

    def announce(self, work: str, item: Item, among: Sequence[Item]) -> None:
        """Logs that a stage begins its work on a clip, with the clip's number among those of that stage."""
        numbers = self._numbers.setdefault(work, {})
        number = numbers.setdefault(item, len(numbers) + 1)
        self.reporter_of(item).log(f"{work} clip {number} of {len(among)} ({item.row.location}).")

    def tell(self, event: Event) -> None:
        try:
            self.reporter(event._replace(text=self._without_scratch(event.text)))
        except Exception as error:
            self._stopped_by = error
            raise

    def _without_scratch(self, text: str) -> str:
        """Rewrites an error message to name the output file, and not its temporary file.

        A message that says where that file is stays as it is.
        """
        if RESULT_IS_IN in text:
            return text
        return text.replace(str(self.ledger.scratch), str(self.target.folder))


def items_of(row: ListedShot, number: int, shared: Mapping[str, Any], target: Target) -> Iterator[Item]:
    """Yields the clips that one row of a batch asks for, one for each of the row's seeds."""
    keywords = row.over(shared)
    if not keywords.keys() & {"prompt", "prompt_file"}:
        raise H3Error(NO_PROMPT)
    delivery = Delivery.among(keywords)
    own, seeds = keywords.pop("output", ""), keywords.pop("seeds", None) or [keywords.get("seed", 0)]
    has_length = bool(keywords.keys() & {"num_frames", "seconds"})
    if target.is_film:
        if "trim_to" in row.keywords:  # the row's is its own length, and the flag is the film's
            if "exact_seconds" in row.keywords:
                raise H3Error("trim_to and exact_seconds both set its length in the film. Give one.")
            keywords["exact_seconds"], delivery = row.keywords["trim_to"], Delivery.among(shared)
        if misplaced := [name for name in options_of(Delivery) if name in row.keywords and name != "trim_to"]:
            raise H3Error(f"{misplaced[0]} cannot differ between the clips of a film. Give its flag instead.")
        if len(seeds) > 1:
            raise H3Error("a film takes one seed for each clip. To compare seeds, make a folder of clips.")
        if row.keywords.get("cut") and row.keywords.get("overlap"):
            raise H3Error("it has both a cut and an overlap. Remove one.")
        keywords.setdefault("cut", not keywords.get("overlap"))
        keywords = {name: value for name, value in keywords.items() if name != "overlap" or value}
        # Left open, the first clip would be as long as the whole soundtrack.
        length = {} if has_length or "exact_seconds" in keywords else {"num_frames": DEFAULT_FRAMES}
        yield Item(
            row, NewRequest.among(keywords | length | {"seed": seeds[0]}), delivery, target.path, target.latents
        )
        return
    if keywords.pop("overlap", 0) or not keywords.pop("cut", True):
        raise H3Error(
            "it goes on from the clip before, which only a film can. Give -o a name such as film.mp4."
        )
    suffix = Path(own).suffix if Path(own).suffix.lower() in SUFFIXES else ""
    if suffix.lower() == TIMELINE.suffix:
        raise H3Error(_ONLY_A_FILM)
    if _LIKE_A_FILE.fullmatch(Path(own).suffix.lower()):
        raise H3Error(f"output is {own!r}. End it in {', '.join(CLIP_SUFFIXES)}, or in nothing.")
    own, has_several = own.removesuffix(suffix), len(seeds) > 1
    sheet = target.path / f"{clip_name(target.title, number, own, None)}_seeds.png" if has_several else None
    is_picture = keywords.get("num_frames") == PICTURE_FRAMES if has_length else target.has_pictures
    suffix = suffix or target.suffix or (".png" if is_picture else ".mp4")
    for seed in seeds:
        name = clip_name(target.title, number, own, seed if has_several else None)
        output = target.path / f"{name}{suffix}"
        length = {}
        if not has_length and (is_picture or is_still(output)):
            length = {"num_frames": PICTURE_FRAMES if is_picture else STILL_FRAMES}
        latents = target.latents and target.latents / f"{name}.h3latent"
        yield Item(row, NewRequest.among(keywords | length | {"seed": seed}), delivery, output, latents, sheet)
