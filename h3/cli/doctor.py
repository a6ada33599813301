"""The command that checks an install: `h3 doctor`."""

import logging
from argparse import ArgumentParser, Namespace

from ..base.files import user_path
from ..base.options import options_of
from ..base.reporting import Reporter
from ..distributed.launch import Result
from ..pipeline.doctor import api
from ..pipeline.model_options import ModelOptions
from .describing import print_lines
from .flags import add_flag


def add_doctor_flags(parser: ArgumentParser) -> None:
    help = "ComfyUI's models folder, which may be empty, or a checkpoint folder"
    parser.add_argument("--model", type=user_path, metavar="DIR", help=help)
    for name in "dit", "tokenizer", "device":
        add_flag(parser, options_of(ModelOptions)[name])


def doctor(options: Namespace, reporter: Reporter) -> Result:
    """Check the install, time the card, and name the files to download."""
    # A failed trial is logged with its paths, and users paste all that their terminal shows.
    logging.disable(logging.WARNING)
    try:
        report = api.doctor(
            options.model,
            dit=options.dit,
            tokenizer=options.tokenizer,
            device=options.device,
            callback=reporter,
        )
    finally:
        logging.disable(logging.NOTSET)
    if not options.json:
        print_lines(report.lines())
    return report.to_json()
