"""Check the install: render a clip of noise from tiny random weights."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...files import user_path
from ..console import Console
from ..output import check_outputs
from ..parser import Result, parse
from . import generate

_REQUEST = ("--prompt=A kite over a windy beach.", "--width=320", "--height=192", "--steps=4", "--no-resume")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=user_path, default=Path("h3-demo.mp4"), help="default: %(default)s"
    )


def run(options: Namespace, console: Console) -> Result:
    check_outputs(options.output)
    from ...checkpoints.tiny import write_tiny

    console.note("The demo's weights are random, so its picture and sound are noise.")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder))
        flags = ["generate", f"--model={folder}", f"--output={options.output}", *_REQUEST]
        return generate.run(parse(flags), console)
