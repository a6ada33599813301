"""The flags that describe a clip: its prompt, length, canvas and media."""

from argparse import Action, ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

from ..base.files import user_path
from ..diffusion.geometry import DEFAULT_FRAMES, STILL_FRAMES
from ..media.pictures import Fit
from ..pipeline.deliver.outputs import is_still
from ..request.reading import Trim
from ..request.references import ReferenceSize


class _MediaFlag(NamedTuple):
    path: Path
    frame: int | None  # a guide's
    start: float | None = None


class _AddMedia(Action):
    """The argparse action for --reference, --guide and --start. One list ties a start to the flag before it."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, flag: str | None = None) -> None:
        given = list(options.media)
        if flag == "--reference":
            given.append(_MediaFlag(user_path(value), None))
        elif flag == "--guide":
            path = user_path(value[0])
            try:
                given.append(_MediaFlag(path, int(value[1])))
            except ValueError:
                parser.error(f"--guide takes a file and then a frame number, and {value[1]!r} is not one")
        elif given and given[-1].start is None:
            given[-1] = given[-1]._replace(start=value)
        else:
            parser.error("each --start must follow the --reference or --guide that it is for")
        options.media = given


def add_shape_flags(parser: ArgumentParser, usual_frames: str, megapixels: float = 0) -> None:
    """Adds the flags for the clip's length and canvas."""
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


def add_request_flags(
    parser: ArgumentParser, needs_prompt: bool = True, usual_frames: str | None = None
) -> None:
    add_prompt_flags(parser, needs_prompt)
    add_shape_flags(parser, usual_frames or f"{DEFAULT_FRAMES}, or {STILL_FRAMES} for a .png")
    parser.add_argument(
        "--soundtrack",
        type=user_path,
        metavar="F",
        help="your own sound, which also sets the length unless you give one",
    )
    add_picture_flags(parser)


def add_prompt_flags(parser: ArgumentParser, is_required: bool) -> None:
    prompt = parser.add_mutually_exclusive_group(required=is_required).add_argument
    prompt("--prompt", metavar="TEXT", help=None if is_required else "default: each clip's own")
    prompt("--prompt-file", type=user_path, metavar="F", help="a text file, in UTF-8 or UTF-16")


def add_picture_flags(parser: ArgumentParser) -> None:
    """Adds the flags for keyframes, references and guides."""
    add = parser.add_argument
    add("--first-frame", type=user_path, metavar="F", help="a picture for the clip to start on")
    add("--last-frame", type=user_path, metavar="F", help="a picture for the clip to end on")
    add(
        "--fit",
        choices=[fit.value for fit in Fit],
        default=Fit.AUTO.value,
        help="for keyframes and guides of another shape; auto stretches the first keyframe and crops the rest",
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
    """Returns the media and prompt files that the flags name, which no output may replace."""
    paths = options.first_frame, options.last_frame, options.prompt_file, vars(options).get("soundtrack")
    return [flag.path for flag in options.media] + [path for path in paths if path is not None]


def request_keywords(options: Namespace) -> dict[str, Any]:
    """Builds those keywords of `H3Pipeline.generate` whose names or values differ from their flags'."""
    media = [(Trim(flag.path, flag.start or 0), flag.frame) for flag in options.media]
    keywords: dict[str, Any] = {
        "references": [source for source, frame in media if frame is None],
        "guides": [(source, frame) for source, frame in media if frame is not None],
    }
    if "frames" in options:  # a film to refine has its length
        is_usual_still = is_still(options.output) and options.frames is None and options.seconds is None
        keywords["num_frames"] = STILL_FRAMES if is_usual_still else options.frames
    return keywords
