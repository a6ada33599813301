"""Check the install: render a clip of noise from tiny random weights."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...pipeline.outputs import check_outputs
from ..output import write_output


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=user_path, default=Path("h3-demo.mp4"), help="default: %(default)s"
    )


def run(options: Namespace, reporter: Reporter) -> Result:
    check_outputs(options.output)
    from ...pipeline.pipeline import H3Pipeline
    from ...weights.tiny import write_tiny

    reporter.note("The demo's weights are random, so its picture and sound are noise.")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder))
        pipe = H3Pipeline.from_pretrained(folder, resume=False)
        clip = pipe.generate("A kite over a windy beach.", width=320, height=192, steps=4, callback=reporter)
        return write_output(clip, options.output) | {"latents": None}
