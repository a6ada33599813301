"""Sample one clip of a saved film again, and write the whole film. The other clips stay as they are."""

from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ..render import add_render_flags, refuse_still, render


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("film", type=user_path, metavar="LATENTS", help="a file from --save-latents")
    add("--clip", type=int, required=True, metavar="N", help="counted from 1, as `h3 clips` lists them")
    add(
        "--denoise",
        type=float,
        default=1.0,
        metavar="X",
        help="the strength: 1 (default) makes the clip anew, and less varies it",
    )
    add_render_flags(parser, needs_prompt=False, usual_frames="the clip's own")


def run(options: Namespace, reporter: Reporter) -> Result:
    refuse_still(options, "A film")
    return render(options, reporter, "redo")
