"""Continue saved latents, or any video, with a new clip, and write the whole film."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ...errors import H3Error
from ...files import user_path
from ...media.files import read_media
from ...media.video import Video
from ...request.extension import DEFAULT_OVERLAP, Previous, check_overlap, previous_film, previous_video
from ...request.shot import Shot
from ..console import Console
from ..output import is_still
from ..parser import Result
from ..render import add_render_flags, render
from ..request import read_request


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("previous", type=user_path, metavar="LATENTS", help="a file from --save-latents, or a video")
    add(
        "--overlap",
        type=int,
        default=DEFAULT_OVERLAP,
        metavar="N",
        help="17k+5 frames to go on from; default %(default)s",
    )
    add("--new-part-only", action="store_true", help="leave what came before out of the result")
    add_render_flags(parser)


def run(options: Namespace, console: Console) -> Result:
    check_overlap(options.overlap)
    return render(options, console, partial(_read_request, options), [options.previous])


def _read_request(options: Namespace, console: Console) -> tuple[str, Shot]:
    if is_still(options.output):
        raise H3Error(f"An extended film cannot go into the still {options.output}. Name an .mp4.")
    previous = _read_previous(options.previous, options.overlap, not options.new_part_only)
    return read_request(options, console, previous)


def _read_previous(path: Path, overlap: int, keep: bool) -> Previous:
    from ...checkpoints.tensor_files import is_tensor_file
    from ...latent_file import load_film

    if is_tensor_file(path):
        return previous_film(load_film(path), overlap, keep)
    video = read_media(path, "The video to extend")
    if not isinstance(video, Video):
        raise H3Error(
            f"{path} is not a video or a latents file. To start from a picture, use generate --first-frame."
        )
    return previous_video(video, overlap, keep)
