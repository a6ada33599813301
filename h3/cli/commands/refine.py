"""Enlarge a saved clip or film, and sample it again for detail. Its sound stays as it is."""

from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...request.refinement import DEFAULT_DENOISE, DEFAULT_SCALE, MAX_SCALE, check_scale, check_strength
from ..render import add_run_flags, render
from ..request import add_picture_flags, add_prompt_flags


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("film", type=user_path, metavar="LATENTS", help="a file from --save-latents")
    add(
        "--scale",
        type=float,
        default=DEFAULT_SCALE,
        metavar="X",
        help=f"how much longer each side becomes, 1 to {MAX_SCALE:g}; default %(default)s",
    )
    add(
        "--denoise",
        type=float,
        default=DEFAULT_DENOISE,
        metavar="X",
        help="how much of the schedule is sampled again; default %(default)s",
    )
    add_prompt_flags(parser, is_required=False)
    add_picture_flags(parser)
    add_run_flags(parser)


def run(options: Namespace, reporter: Reporter) -> Result:
    check_scale(options.scale)
    check_strength(options.denoise)
    return render(options, reporter, "refine")
