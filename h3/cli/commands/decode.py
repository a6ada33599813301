"""Turn saved latents into a video, its frames or its sound."""

from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ..model import add_model_flags, read_model_options
from ..output import add_output_flags, check_output_flags, save_keywords


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("latents", type=user_path, metavar="LATENTS")
    add_model_flags(parser, has_prompts=False)
    add_output_flags(parser)


def run(options: Namespace, reporter: Reporter) -> Result:
    check_output_flags(options, inputs=[options.latents])
    from ...pipeline.components import Components
    from ...pipeline.pipeline import H3Pipeline

    pipe = H3Pipeline(Components(read_model_options(options), state_dir=None))
    return pipe.load(options.latents, callback=reporter).save(options.output, **save_keywords(options))
