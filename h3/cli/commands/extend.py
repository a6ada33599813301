"""Continue saved latents, or any video, with a new clip, and write the whole film."""

from argparse import ArgumentParser, Namespace

from ...base.errors import H3Error
from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...pipeline.outputs import is_still
from ...request.extension import DEFAULT_OVERLAP, check_overlap
from ..render import add_render_flags, render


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


def run(options: Namespace, reporter: Reporter) -> Result:
    check_overlap(options.overlap)
    if is_still(options.output):
        raise H3Error(f"An extended film cannot go into the still {options.output}. Name an .mp4.")
    return render(options, reporter)
