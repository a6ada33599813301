"""Add a clip to saved latents or any video, by a continuation or a cut, and write the whole film."""

from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...request.extension import DEFAULT_OVERLAP, overlap_of
from ..render import add_render_flags, refuse_still, render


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
    add("--cut", action="store_true", help="a hard cut: a new shot, with the film's canvas and soundtrack")
    add_render_flags(parser)


def run(options: Namespace, reporter: Reporter) -> Result:
    overlap_of(options.overlap, options.cut)
    refuse_still(options, "An extended film")
    return render(options, reporter)
