"""Turn saved latents into a clip or a still."""

from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...media.mp4 import check_crf
from ...pipeline.outputs import check_outputs
from ..model import add_model_flags, read_model_options
from ..output import add_output_flags, write_output


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("latents", type=user_path, metavar="LATENTS")
    add_model_flags(parser, has_prompts=False)
    add_output_flags(parser)


def run(options: Namespace, reporter: Reporter) -> Result:
    check_crf(options.crf)
    check_outputs(options.output, inputs=[options.latents])
    from ...pipeline.components import Components
    from ...pipeline.pipeline import H3Pipeline

    pipe = H3Pipeline(Components(read_model_options(options), state_dir=None))
    return write_output(pipe.load(options.latents, callback=reporter), options.output, options.crf)
