"""The clips that a batch's list asks for, each with its keywords and its file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...base.identity import digest
from ...base.options import options_of
from ...base.reporting import H3Error
from ...diffusion.geometry import DEFAULT_FRAMES, STILL_FRAMES, ClipShape
from ...diffusion.schedule import SamplerSettings
from ...media.formats import FileFormat
from ...media.writer import is_numbered
from ...request.request import SUFFIXES, Delivery, NewRequest
from ...request.shot_list import NO_PROMPT, ListedShot, clip_name
from ..deliver.outputs import is_still
from ..placements.seams import Seams
from .identities import Keys

Status = Literal["made", "rewritten", "unchanged", "failed"]
_LIKE_A_FILE = re.compile(r"\.(?:avi|gif|m4[av]|mp3|jpe?g|webp|wmv|mpe?g|ogg|ogv|flv|csv|txt|jsonl?|h3latent)")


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
    suffix: str  # of the clips in a folder
    latents: Path | None

    @classmethod
    def of(cls, path: Path, title: str, format: str | None, latents: Path | None) -> "Target":
        own, asked = "" if path.is_dir() else path.suffix.lower(), f".{str(format).lower().lstrip('.')}"
        if format is not None and asked not in SUFFIXES:
            raise H3Error(f"There is no format called {format!r}: use {', '.join(s[1:] for s in SUFFIXES)}.")
        if own == ".png" or is_numbered(path) or _LIKE_A_FILE.fullmatch(own):
            raise H3Error(
                f"A batch cannot go into {path}. Name a folder for its clips, or one film such as film.mp4. "
                "For stills, name a folder and give --format png."
            )
        if own in SUFFIXES and format is not None and asked != own:
            raise H3Error(f"The film {path} cannot be a {asked}. Its extension picks its format.")
        suffix = ".mp4" if format is None else asked
        return cls(path.absolute(), own in SUFFIXES, title, suffix, latents and latents.absolute())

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


def items_of(row: ListedShot, number: int, shared: Mapping[str, Any], target: Target) -> Iterator[Item]:
    """Yields the clips that one row of a batch asks for, one for each of the row's seeds."""
    keywords = row.over(shared)
    if not keywords.keys() & {"prompt", "prompt_file"}:
        raise H3Error(NO_PROMPT)
    delivery = Delivery.among(keywords)
    own, seeds = keywords.pop("output", ""), keywords.pop("seeds", None) or [keywords.get("seed", 0)]
    has_length = bool(keywords.keys() & {"num_frames", "seconds"})
    if target.is_film:
        if misplaced := [name for name in options_of(Delivery) if name in row.keywords]:
            raise H3Error(f"{misplaced[0]} cannot differ between the clips of a film. Give its flag instead.")
        if len(seeds) > 1:
            raise H3Error("a film takes one seed for each clip. To compare seeds, make a folder of clips.")
        if row.keywords.get("cut") and row.keywords.get("overlap"):
            raise H3Error("it has both a cut and an overlap. Remove one.")
        keywords.setdefault("cut", not keywords.get("overlap"))
        keywords = {name: value for name, value in keywords.items() if name != "overlap" or value}
        # Left open, the first clip would be as long as the whole soundtrack.
        length = {} if has_length else {"num_frames": DEFAULT_FRAMES}
        yield Item(
            row, NewRequest.among(keywords | length | {"seed": seeds[0]}), delivery, target.path, target.latents
        )
        return
    if keywords.pop("overlap", 0) or not keywords.pop("cut", True):
        raise H3Error(
            "it goes on from the clip before, which only a film can. Give -o a name such as film.mp4."
        )
    suffix = Path(own).suffix if Path(own).suffix.lower() in SUFFIXES else ""
    if _LIKE_A_FILE.fullmatch(Path(own).suffix.lower()):
        raise H3Error(f"output is {own!r}. End it in {', '.join(SUFFIXES)}, or in nothing.")
    own, has_several = own.removesuffix(suffix), len(seeds) > 1
    sheet = target.path / f"{clip_name(target.title, number, own, None)}_seeds.png" if has_several else None
    for seed in seeds:
        name = clip_name(target.title, number, own, seed if has_several else None)
        output = target.path / f"{name}{suffix or target.suffix}"
        length = {"num_frames": STILL_FRAMES} if is_still(output) and not has_length else {}
        latents = target.latents and target.latents / f"{name}.h3latent"
        yield Item(row, NewRequest.among(keywords | length | {"seed": seed}), delivery, output, latents, sheet)
