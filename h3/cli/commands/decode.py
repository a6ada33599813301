"""Turn saved latents into a clip or a still."""

from argparse import ArgumentParser, Namespace

from ...files import user_path
from ..console import Console
from ..model import add_model_flags, open_context, open_model
from ..output import add_output_flags, check_output_flags, is_still, write_output
from ..parser import Result


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("latents", type=user_path, metavar="LATENTS")
    add_model_flags(parser)
    add_output_flags(parser)


def run(options: Namespace, console: Console) -> Result:
    check_output_flags(options, inputs=[options.latents])
    from ...latent_file import load_film

    film = load_film(options.latents)
    context, checkpoint = open_context(options, console), open_model(options)
    vaes = checkpoint.video_vae(), None if is_still(options.output) else checkpoint.audio_vae()
    return write_output(options, context, film, *vaes, console)
