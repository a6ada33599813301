"""The flags that describe a clip: its prompt, length, canvas and media."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..geometry import DEFAULT_FRAMES, STILL_FRAMES, frames_for_seconds
from ..media.pictures import read_picture
from ..prompts import check_prompt, read_prompt
from ..shot import Shot, plan_shot
from .console import Console
from .output import is_still
from .parser import user_path


def add_request_flags(parser: ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True).add_argument
    prompt("--prompt", metavar="TEXT")
    prompt("--prompt-file", type=user_path, metavar="F", help="a text file, in UTF-8 or UTF-16")
    length = parser.add_mutually_exclusive_group().add_argument
    length(
        "--frames", type=int, metavar="N", help=f"17k+5; default {DEFAULT_FRAMES}, or {STILL_FRAMES} for a .png"
    )
    length("--seconds", type=float, metavar="S", help="rounded up to the frame grid")
    add = parser.add_argument
    add("--allow-untrained-length", action="store_true", help="allow lengths outside 107 to 362 frames")
    add(
        "--width",
        type=int,
        default=0,
        metavar="N",
        help="a multiple of 32; default: follow the keyframe or ratio",
    )
    add("--height", type=int, default=0, metavar="N", help="as --width")
    add(
        "--aspect-ratio",
        default="16:9",
        metavar="W:H",
        help="used without a size or keyframe; default %(default)s",
    )
    add("--megapixels", type=float, default=0, metavar="X", help="used without a size; default: H3's own 768p")
    add("--first-frame", type=user_path, metavar="F", help="a picture for the clip to start on")
    add("--last-frame", type=user_path, metavar="F", help="a picture for the clip to end on")


def request_files(options: Namespace) -> list[Path]:
    """The files that the request reads, which no output may replace."""
    return [path for path in (options.first_frame, options.last_frame, options.prompt_file) if path is not None]


def read_request(options: Namespace, console: Console) -> tuple[str, Shot]:
    prompt = options.prompt if options.prompt_file is None else read_prompt(options.prompt_file)
    check_prompt(prompt)
    shot = plan_shot(
        width=options.width,
        height=options.height,
        frames=_frames(options),
        aspect_ratio=options.aspect_ratio,
        megapixels=options.megapixels,
        allow_untrained_length=options.allow_untrained_length,
        first_frame=options.first_frame and read_picture(options.first_frame, "The first frame"),
        last_frame=options.last_frame and read_picture(options.last_frame, "The last frame"),
    )
    for line in shot.notes:
        console.note(line)
    return prompt, shot


def _frames(options: Namespace) -> int:
    if options.seconds is not None:
        return frames_for_seconds(options.seconds)
    if options.frames is not None:
        return int(options.frames)
    return STILL_FRAMES if is_still(options.output) else DEFAULT_FRAMES
