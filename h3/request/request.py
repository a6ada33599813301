"""The requests: every option of each kind of task, declared once. They hold no media that were read."""

import math
import os
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from ..base.files import AnyPath, user_path
from ..base.options import Options, argument, option, options_of
from ..base.reporting import Callback, H3Error, Reporter
from ..diffusion.geometry import (
    DEFAULT_FRAMES,
    DEFAULT_OVERLAP,
    MAX_RATIO,
    MAX_SIDE,
    MAX_TRAINED_FRAMES,
    MIN_TRAINED_FRAMES,
    STILL_FRAMES,
    frames_for_seconds,
)
from ..diffusion.schedule import DENOISE, DRAFT, PRESETS, SamplingOptions
from ..media.files import MediaInput
from ..media.footage import Footage
from ..media.footage_formats import format_for
from ..media.formats import DEFAULT_CRF, FORMATS, MAX_CRF, MIN_CRF, TIMELINE, FileFormat, check_crf
from ..media.pictures import Fit
from ..media.series import series_files
from .edit import KEEP_CHOICES
from .media import ReferenceSize
from .presets import DEFAULT_REFINING

SUFFIXES = tuple(dict.fromkeys(format.suffix for format in FORMATS))
CLIP_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix != TIMELINE.suffix)  # of a result in one file
QUIETEST, LOUDEST = -50, -5  # LUFS
_LEAST_SIDE = 16  # of a delivery. HEVC has no smaller picture
EXTENSION_OPTIONS = "overlap", "new_part_only", "cut"
SOUNDTRACK_OPTIONS = "soundtrack", "soundtrack_start", "pad_soundtrack"

Shots = AnyPath | Iterable[str | Mapping[str, Any]]

# These count in a batch's digests through the shot that they give, so that two ways to ask for it are one.
_BY_SHOT: dict[str, Any] = {"decides": False}
_PROMPT = {"metavar": "TEXT", "excludes": "prompt", **_BY_SHOT}


@dataclass(frozen=True, eq=False)
class Trim:
    """A soundtrack, or a reference's or a guide's video or sound, with its first `start` seconds skipped."""

    media: MediaInput
    start: float


@dataclass(frozen=True, kw_only=True)
class Framing(Options):
    """The options for a clip's canvas and length."""

    width: int = option(0, "a multiple of 32; 0 follows the first keyframe, else the aspect ratio", **_BY_SHOT)
    height: int = option(0, "a multiple of 32; 0 follows the first keyframe, else the aspect ratio", **_BY_SHOT)
    aspect_ratio: str = option("16:9", "the shape, without a size or a keyframe", metavar="W:H", **_BY_SHOT)
    megapixels: float = option(0, "the area, without a size; 0 is H3's own 768p, about 1", **_BY_SHOT)
    num_frames: int | None = option(
        None,
        f"17k+5 frames at 24 fps: by default {DEFAULT_FRAMES}, or as many as a soundtrack or a clip to redo "
        f"has; {STILL_FRAMES} makes a still, and 1 a picture with H3-Image",
        flag="--frames",
        excludes="length",
        **_BY_SHOT,
    )
    seconds: float | None = option(
        None, "the length, rounded up to 17k+5 frames", metavar="S", excludes="length", **_BY_SHOT
    )
    allow_untrained_length: bool = option(
        False,
        f"allow lengths outside {MIN_TRAINED_FRAMES} to {MAX_TRAINED_FRAMES} frames, which H3 never learned",
        **_BY_SHOT,
    )

    @property
    def has_length(self) -> bool:
        return self.num_frames is not None or self.seconds is not None

    @property
    def has_aspect_ratio(self) -> bool:
        """Whether an aspect ratio was given. Even a typed 16:9 is another object than the default."""
        return self.aspect_ratio is not Framing.aspect_ratio

    @property
    def frames(self) -> int:
        """The clip's number of frames, as asked for in frames or in seconds, or else the usual."""
        if self.seconds is None:
            return DEFAULT_FRAMES if self.num_frames is None else self.num_frames
        if self.num_frames is not None:
            raise H3Error("num_frames and seconds both set the length. Give one.")
        return frames_for_seconds(self.seconds)


@dataclass(frozen=True, kw_only=True)
class Request(SamplingOptions):
    """What a user asks of one call: the options that all tasks share. Each adds `prompt` and its own."""

    preset: str | None = option(
        None,
        "draft is a quick look at half the sides, to finish with refine; fast makes the clip in about a third "
        "of the work; both are approximate, and choose only what you leave open",
        choices=PRESETS,
    )
    prompt_file: AnyPath | None = option(None, "a text file with the prompt", excludes="prompt", **_BY_SHOT)
    first_frame: MediaInput = option(None, "a picture for the clip to start on")
    last_frame: MediaInput = option(None, "a picture for the clip to end on")
    fit: str = option(
        Fit.AUTO.value,
        "for keyframes and guides of another shape: auto stretches the first keyframe and crops the rest, as "
        "the model does; pad adds black bars",
        choices=[fit.value for fit in Fit],
    )
    references: Sequence[MediaInput] = option(
        (), "pictures, videos and sounds for the prompt to name; `Trim` skips the start of one", kind=list
    )
    reference_size: str = option(
        ReferenceSize.MATCH.value,
        "match: at most the clip's area; max: more detail, slower; official: as MiniMax does",
        choices=[size.value for size in ReferenceSize],
    )
    guides: Sequence[tuple[MediaInput, int]] = option(
        (), "each `(media, frame)`, anchored at that frame; -1 is the last", kind=list
    )
    callback: Callback | None = option(
        None,
        "gets each `Event`, and stops the work by raising; by default they are printed to stderr",
        flag=None,
        decides=False,
    )
    cancel: threading.Event | None = option(
        None,
        "once this `threading.Event` is set, the call and any decoding of its clip raise `Cancelled`",
        flag=None,
        decides=False,
    )
    previews: bool = option(False, "give each sampling step's `Event` a `preview`", flag=None, decides=False)

    def reporter(self) -> Reporter:
        return Reporter.for_caller(self.callback, self.cancel)


@dataclass(frozen=True, kw_only=True)
class ShotRequest(Framing, Request):
    """The options of the tasks that sample one shot, which has a size, a length and a sound of its own."""

    soundtrack: MediaInput = option(
        None,
        "your own sound, which the picture is made against; it sets the length unless you give one",
        **_BY_SHOT,
    )
    previous: MediaInput = option(None, "a clip to go on from, as `extend` does", flag=None, **_BY_SHOT)
    overlap: int = option(DEFAULT_OVERLAP, "in an extension, the 17k+5 frames to go on from", **_BY_SHOT)
    new_part_only: bool = option(False, "in an extension, leave what came before out of the result", **_BY_SHOT)
    cut: bool = option(
        False, "in an extension, start a new shot, with only the film's canvas and soundtrack", **_BY_SHOT
    )
    soundtrack_start: float = option(
        0, "the seconds to skip at the soundtrack's start", metavar="S", **_BY_SHOT
    )
    pad_soundtrack: bool = option(
        False, "follow a short soundtrack with silence; by default the model makes the rest", **_BY_SHOT
    )
    exact_seconds: float | None = option(
        None,
        "how long the shot lasts in the result, without any overlap; by default all its frames are shown",
        metavar="S",
        **_BY_SHOT,
    )


@dataclass(frozen=True)
class Like:
    """A file to start from, with the options that the caller named. They win, even at their defaults."""

    file: AnyPath
    named: frozenset[str] = frozenset()


@dataclass(frozen=True)
class NewRequest(ShotRequest):
    """A request for a new clip."""

    prompt: str | None = option(None, "what is seen and heard", **_PROMPT)
    _: KW_ONLY
    like: AnyPath | Like | None = option(
        None,
        "a file of H3 Pack's to make again from its settings, changed by whatever else you give",
        metavar="FILE",
        decides=False,
    )

    def naming(self, names: Collection[str]) -> "NewRequest":
        if self.like is None or isinstance(self.like, Like):
            return self
        return replace(self, like=Like(self.like, frozenset(names)))


@dataclass(frozen=True)
class ExtendRequest(ShotRequest):
    """A request for a clip that follows a film or a video."""

    previous: MediaInput = argument("saved latents or any video", metavar="LATENTS")
    prompt: str | None = option(None, "what is seen and heard", **_PROMPT)


@dataclass(frozen=True)
class EditRequest(ShotRequest):
    """A request to make a part of a film or a video again."""

    source: MediaInput = argument("a video or saved latents", metavar="SOURCE")
    prompt: str | None = option(None, "what is seen and heard", **_PROMPT)
    _: KW_ONLY
    start: float | None = option(
        None, "the second at which the edit starts, by default 0", flag="--from", metavar="S"
    )
    end: float | None = option(
        None, "the second at which it ends, by default the last", flag="--to", metavar="S"
    )
    outside: bool = option(False, "keep the range, and edit what lies around it")
    mask: MediaInput = option(
        None,
        "white or coloured where the edit is: a picture, a video, a folder of frames or a name like "
        "m_%04d.png; the sound is then kept",
    )
    keep: str | None = option(
        None, "the stream to leave as it is", choices=KEEP_CHOICES, title="stream to keep"
    )
    loop: bool = option(False, "retake across the join of end and start, so that the result loops")
    denoise: float = option(1.0, "the strength: 1 makes the part anew, and 0.1 to 0.3 restyles it", **DENOISE)
    widen: str | None = option(
        None, "a wider or taller shape, such as 16:9, to make around all of the video's pixels", metavar="W:H"
    )


@dataclass(frozen=True)
class BridgeRequest(ShotRequest):
    """A request for a clip that leads from one film or video into another."""

    previous: MediaInput = argument("the first clip: a video or saved latents", metavar="A")
    next: MediaInput = argument("the second clip: a video or saved latents", metavar="B")
    prompt: str | None = option(None, "what is seen and heard between the two", **_PROMPT)
    _: KW_ONLY
    num_frames: int | None = option(
        None,
        f"the 17k+5 frames that the model sees, with both overlaps: by default {DEFAULT_FRAMES}",
        flag="--frames",
        excludes="length",
        **_BY_SHOT,
    )
    seconds: float | None = option(
        None,
        "the length of the new part, which after latents is rounded up to what they allow",
        metavar="S",
        excludes="length",
        **_BY_SHOT,
    )
    overlap: int = option(DEFAULT_OVERLAP, "the 17k+5 frames of each clip that the model sees", **_BY_SHOT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cut or self.new_part_only:
            raise H3Error("A bridge joins its two clips into one. Remove cut and new_part_only.")
        if self.seconds is not None and (self.exact_seconds is not None or self.num_frames is not None):
            raise H3Error("seconds sets the bridge's length. Remove it, or exact_seconds and num_frames.")


@dataclass(frozen=True)
class RedoRequest(ShotRequest):
    """A request to sample one clip of a film again."""

    film: MediaInput = argument("saved latents", metavar="LATENTS")
    clip: int = argument("the clip's number, counted from 1", flag="--clip")
    prompt: str | None = option(None, "what is seen and heard, by default the clip's own prompt", **_PROMPT)
    _: KW_ONLY
    denoise: float = option(1.0, "the strength: 1 makes the clip anew, and less varies it", **DENOISE)
    drop_media: bool = option(
        False, "go on without the references, keyframes or guides that the clip was made with", **_BY_SHOT
    )


@dataclass(frozen=True)
class RefineRequest(Request):
    """A request to enlarge a film or a video, and to sample the last steps again."""

    film: MediaInput = argument("saved latents, a batch's clip or any video", metavar="SOURCE")
    prompt: str | None = option(None, "one prompt for all the clips, in place of each one's own", **_PROMPT)
    _: KW_ONLY
    scale: float | None = option(
        None, "how much longer each side becomes, 1 to 4: by default 1.5, or 2 for a draft", range=(1, 4)
    )
    denoise: float | None = option(
        None, f"how much of the schedule is sampled again, by default {DEFAULT_REFINING}", **DENOISE
    )
    drop_media: bool = option(False, "go on without the references that a clip was made with", **_BY_SHOT)
    width: int = option(0, "in place of scale, a multiple of 32; 0 follows the height", **_BY_SHOT)
    height: int = option(0, "in place of scale, a multiple of 32; 0 follows the width", **_BY_SHOT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset == DRAFT:
            raise H3Error("Refining finishes a draft, and makes none. Remove the preset, or use fast.")
        if self.denoise == 1:
            raise H3Error(
                f"A denoise of 1 would throw away the clip to refine. Set it lower, such as {DEFAULT_REFINING}."
            )


OneShotRequest = NewRequest | ExtendRequest | EditRequest | BridgeRequest | RedoRequest
TaskRequest = OneShotRequest | RefineRequest


def _check_trim(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise H3Error(f"Cannot trim to {seconds} s. Give a length above 0, or none for the whole film.")


def _check_loudness(lufs: float) -> None:
    if not QUIETEST <= lufs <= LOUDEST:
        raise H3Error(
            f"A loudness of {lufs:g} LUFS is out of range: use {QUIETEST} to {LOUDEST}, such as -14 for the "
            "web or -23 for broadcast."
        )


def _parse_size(size: object) -> tuple[int, int]:
    """Reads a width and a height from text such as 1920x1080, or from a pair."""
    text = "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size)
    sides = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×*]\s*([0-9]{1,9})\s*", text)
    if sides is None:
        raise H3Error(f"{size!r:.80} is not a size: write it as width x height, such as 1920x1080.")
    width, height = map(int, sides.groups())
    if not _LEAST_SIDE <= min(width, height) <= max(width, height) <= MAX_SIDE:
        raise H3Error(f"A size of {width}×{height} is out of range: use {_LEAST_SIDE} to {MAX_SIDE} to a side.")
    return width, height


@dataclass(frozen=True, kw_only=True)
class Delivery(Options):
    """The options for saving a clip."""

    crf: int = option(
        DEFAULT_CRF,
        f"the quality of H.264, HEVC and VP9, from {MIN_CRF} (best) to {MAX_CRF}",
        range=(MIN_CRF, MAX_CRF),
        check=check_crf,
    )
    codec: str | None = option(None, "hevc for a 10-bit .mp4; by default the extension decides", metavar="NAME")
    trim_to: float | None = option(
        None,
        "the seconds after which picture and sound both end; by default all is kept",
        metavar="S",
        check=_check_trim,
    )
    match_color: bool = option(False, "take out the drift in colour and contrast along a chain of extensions")
    drop_unsupported: bool = option(
        False, "go without what the format cannot hold of an edited video, such as its HDR or its bit depth"
    )
    size: str | tuple[int, int] | None = option(
        None,
        "any size, such as 1920x1080, which the picture is scaled and cropped to fill; by default its own",
        kind=str,
        metavar="WxH",
        check=_parse_size,
    )
    fps: float | None = option(
        None,
        "a frame rate to convert to, such as 25, 29.97 or 60, at the same speed; by default its own",
        metavar="R",
        title="fps",
        range=(1, 240),
    )
    loudness: float | None = option(
        None,
        "a loudness in LUFS, such as -14, with true peaks under -1 dBTP; by default the level stays",
        metavar="LUFS",
        check=_check_loudness,
    )
    metadata: bool = option(True, "store the prompt and the settings in the files")

    @property
    def dimensions(self) -> tuple[int, int] | None:
        return None if self.size is None else _parse_size(self.size)

    def shaping(self, request: NewRequest) -> NewRequest:
        """Gives a request with no aspect ratio of its own that of the size to export."""
        has_ratio = request.has_aspect_ratio or (request.width and request.height)
        has_keyframe = request.first_frame is not None or request.last_frame is not None
        if self.dimensions is None or has_ratio or has_keyframe:
            return request
        width, height = self.dimensions
        return replace(
            request, aspect_ratio=f"{min(width, MAX_RATIO * height)}:{min(height, MAX_RATIO * width)}"
        )

    def format_of(self, output: Path) -> FileFormat:
        """Returns the file format that an output's extension and the codec stand for."""
        held = {format.name: format for format in FORMATS if format.suffix == output.suffix.lower()}
        if not held:
            raise H3Error(f"The output {output} must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}.")
        name = next(iter(held)) if self.codec is None else str(self.codec).lower()
        if name not in held:
            elsewhere = "".join(f", or name a {other.suffix}" for other in FORMATS if other.name == name)
            raise H3Error(f"The codec {self.codec!r} is not for {output}. Use {' or '.join(held)}{elsewhere}.")
        return held[name]

    def format_over(self, output: Path, footage: Footage | None) -> FileFormat:
        """Returns the format for an output, with the codec that suits any video which the result lies over."""
        return format_for(footage, self.format_of(output), self.codec is not None, self.drop_unsupported)


@dataclass(frozen=True)
class SaveRequest(Delivery):
    """A request to write a clip to a file."""

    path: AnyPath = argument(
        "an .mp4, .mov (ProRes), .mkv (lossless) or .webm; a .wav or .flac for the sound alone; a name like "
        "f_%05d.png for numbered frames, or another .png, a .jpg or a .webp for a still; an .otio for a "
        "timeline, with a file for each shot",
        flag="-o --output",
        metavar="OUT",
    )


@dataclass(frozen=True)
class BatchRequest(Delivery, ShotRequest):
    """A request for a list of shots. Its options hold for the rows that do not give their own."""

    shots: Shots = argument(
        "a .txt, .csv or .jsonl, or a list of prompts or of dicts with a row's columns", flag=None
    )
    output: AnyPath = argument(
        "a folder for the clips, or one film such as film.mp4", flag="-o --output", metavar="FOLDER|FILM"
    )
    _: KW_ONLY
    prompt: str | None = option(None, "for the rows that have none", **_PROMPT)
    overlap: int | None = option(None, "in a film, go on from so many frames; by default a cut")  # type: ignore[assignment]
    cut: bool | None = option(None, "in a film, whether the clips follow cuts", flag=None)  # type: ignore[assignment]
    seeds: Sequence[int] | str | None = option(
        None, "such as 1,5,8-11: a clip of each row for each, and a contact sheet", kind=str, metavar="LIST"
    )
    format: str | None = option(
        None,
        f"the extension of a folder's clips: {', '.join(CLIP_SUFFIXES)}; by default .mp4, or H3-Image's .png",
        metavar="NAME",
    )
    save_latents: AnyPath | None = option(None, "a file for the film's latents, or a folder for the clips'")


def given_media(options: Options) -> list[Any]:
    """Returns the values of a group's options that may name files or hold media."""
    declared = options_of(type(options))
    media = [getattr(options, name) for name in declared if declared[name].kind in (Path, list)]
    if isinstance(options, EditRequest) and isinstance(options.mask, str | os.PathLike):
        media.append(series_files(user_path(options.mask)))
    return media


def paths_in(given: object) -> Iterator[Path]:
    """Yields the paths that are nested in a caller's arguments, which no output may replace."""
    if isinstance(given, str | os.PathLike):
        yield user_path(given).absolute()
    elif isinstance(given, Trim):
        yield from paths_in(given.media)
    elif isinstance(given, Like):
        yield from paths_in(given.file)
    elif isinstance(given, list | tuple):
        for item in given:
            yield from paths_in(item)
