"""The flags that describe a clip: its prompt, length, canvas and media."""

from argparse import Action, ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

from ..files import user_path
from ..geometry import DEFAULT_FRAMES, STILL_FRAMES, frames_for_seconds
from ..media.files import Media, read_media, read_track, starting_at
from ..media.pictures import Fit, read_picture
from ..request.extension import Previous
from ..request.guides import Guide
from ..request.prompt_structure import review_request
from ..request.references import Reference, ReferenceSize, check_total
from ..request.shot import Shot, plan_shot
from ..text.prompts import check_prompt, read_prompt
from .console import Console
from .output import is_still


class _MediaFlag(NamedTuple):
    path: Path
    frame: int | None  # a guide's
    start: float | None = None


class _AddMedia(Action):
    """References, guides and start times share one list, since a start time belongs to the flag before it."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, flag: str | None = None) -> None:
        given = list(options.media)
        if flag == "--reference":
            given.append(_MediaFlag(user_path(value), None))
        elif flag == "--guide":
            try:
                given.append(_MediaFlag(user_path(value[0]), int(value[1])))
            except ValueError:
                parser.error(f"--guide takes a file and then a frame number, and {value[1]!r} is not one")
        elif given and given[-1].start is None:
            given[-1] = given[-1]._replace(start=value)
        else:
            parser.error("each --start must follow the --reference or --guide that it is for")
        options.media = given


def add_shape_flags(parser: ArgumentParser, usual_frames: str, megapixels: float = 0) -> None:
    """The clip's length and canvas."""
    length = parser.add_mutually_exclusive_group().add_argument
    length("--frames", type=int, metavar="N", help=f"17k+5; default {usual_frames}")
    length("--seconds", type=float, metavar="S", help="rounded up to the frame grid")
    add, usual_area = parser.add_argument, megapixels or "H3's own 768p"
    add("--allow-untrained-length", action="store_true", help="allow lengths outside 107 to 362 frames")
    add(
        "--width",
        type=int,
        default=0,
        metavar="N",
        help="a multiple of 32; default: follow the keyframe or ratio",
    )
    add("--height", type=int, default=0, metavar="N", help="as --width")
    add("--aspect-ratio", default="16:9", metavar="W:H", help="without a size or keyframe; default %(default)s")
    add(
        "--megapixels",
        type=float,
        default=megapixels,
        metavar="X",
        help=f"without a size; default {usual_area}",
    )


def add_request_flags(parser: ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True).add_argument
    prompt("--prompt", metavar="TEXT")
    prompt("--prompt-file", type=user_path, metavar="F", help="a text file, in UTF-8 or UTF-16")
    add_shape_flags(parser, f"{DEFAULT_FRAMES}, or {STILL_FRAMES} for a .png")
    add = parser.add_argument
    add("--first-frame", type=user_path, metavar="F", help="a picture for the clip to start on")
    add("--last-frame", type=user_path, metavar="F", help="a picture for the clip to end on")
    add(
        "--fit",
        choices=[fit.value for fit in Fit],
        default=Fit.AUTO.value,
        help="for keyframes and guides of another shape; auto stretches the first keyframe and crops the rest",
    )
    add(
        "--soundtrack",
        type=user_path,
        metavar="F",
        help="your own sound, which also sets the length unless you give one",
    )
    media: dict[str, Any] = {"action": _AddMedia, "dest": "media", "default": ()}
    add(
        "--reference", metavar="F", help="a picture, video or sound for the prompt to name; repeatable", **media
    )
    add(
        "--guide",
        nargs=2,
        metavar=("F", "FRAME"),
        help="anchor a picture, clip or sound at this frame (-1 is the last); repeatable",
        **media,
    )
    add("--start", type=float, metavar="S", help="seconds to skip in the reference or guide before it", **media)
    add(
        "--reference-size",
        choices=[size.value for size in ReferenceSize],
        default=ReferenceSize.MATCH.value,
        help="match (default): at most the clip's area; max: more detail, slower; official: as MiniMax does",
    )


def request_files(options: Namespace) -> list[Path]:
    """The files that the request reads, which no output may replace."""
    paths = options.first_frame, options.last_frame, options.prompt_file, options.soundtrack
    return [flag.path for flag in options.media] + [path for path in paths if path is not None]


def read_request(options: Namespace, console: Console, previous: Previous | None = None) -> tuple[str, Shot]:
    prompt = options.prompt if options.prompt_file is None else read_prompt(options.prompt_file)
    check_prompt(prompt)
    if options.prompt_file is not None and not prompt:
        console.note(f"The prompt file {options.prompt_file} is empty.")
    check_total(sum(flag.frame is None for flag in options.media))
    shot = plan_shot(
        width=options.width,
        height=options.height,
        frames=_frames(options),
        aspect_ratio=options.aspect_ratio,
        megapixels=options.megapixels,
        allow_untrained_length=options.allow_untrained_length,
        first_frame=options.first_frame and read_picture(options.first_frame, "The first frame"),
        last_frame=options.last_frame and read_picture(options.last_frame, "The last frame"),
        fit=Fit(options.fit),
        soundtrack=options.soundtrack and read_track(options.soundtrack, "The soundtrack"),
        length_from_soundtrack=options.frames is None
        and options.seconds is None
        and not is_still(options.output),
    )
    if previous is not None:
        shot = shot.extending(previous)
    size = ReferenceSize(options.reference_size)
    shot = shot.with_references(*(Reference(_read(flag), size) for flag in options.media if flag.frame is None))
    shot = shot.with_guides(
        *(Guide(_read(flag), flag.frame) for flag in options.media if flag.frame is not None)
    )
    for line in shot.report() + review_request(prompt, shot):
        console.note(line)
    return prompt, shot


def _read(flag: _MediaFlag) -> Media:
    media = read_media(flag.path, f"{'Reference' if flag.frame is None else 'Guide'} {flag.path.name}")
    return starting_at(media, flag.start or 0, "--start")


def _frames(options: Namespace) -> int:
    if options.seconds is not None:
        return frames_for_seconds(options.seconds)
    if options.frames is not None:
        return int(options.frames)
    return STILL_FRAMES if is_still(options.output) else DEFAULT_FRAMES
