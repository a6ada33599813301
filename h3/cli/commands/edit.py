"""Retake, inpaint, restyle or loop a video or saved latents, or give it new sound. The rest stays as it is."""

from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...request.edit import KEEP_CHOICES
from ..render import add_render_flags, refuse_still, render


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=user_path, metavar="SOURCE", help="a video, or a file from --save-latents")
    add("--from", dest="start", type=float, metavar="S", help="the second at which the edit starts; default 0")
    add("--to", dest="end", type=float, metavar="S", help="the second at which it ends; default: the end")
    add("--outside", action="store_true", help="keep the range, and edit what lies around it")
    add("--mask", type=user_path, metavar="F", help="a picture or a video that is white where the edit is")
    add("--keep", choices=KEEP_CHOICES, help="the stream to leave as it is")
    add("--loop", action="store_true", help="retake across the join of end and start, so that it loops")
    add(
        "--denoise",
        type=float,
        default=1.0,
        metavar="X",
        help="the strength: 1 (default) makes the part anew, and 0.1 to 0.3 restyles it",
    )
    add_render_flags(parser)


def run(options: Namespace, reporter: Reporter) -> Result:
    refuse_still(options, "An edit")
    return render(options, reporter, "edit")
