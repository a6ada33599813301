"""Make a clip with sound, or a still, from a prompt and keyframes."""

from argparse import ArgumentParser, Namespace

from ...schedule import DEFAULT_STEPS, check_seed, check_steps
from ...shot import Shot
from ..console import Console
from ..model import add_model_flags, open_context, open_model, picked_files
from ..output import add_output_flags, check_output_flags, open_output
from ..parser import Result, user_path
from ..request import add_request_flags, read_request, request_files


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_output_flags(parser)
    add_request_flags(parser)
    add = parser.add_argument
    add("--steps", type=int, default=DEFAULT_STEPS, metavar="N", help="model forwards; default %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="default %(default)s")
    add("--save-latents", type=user_path, metavar="F", help="also save the latents, for `h3 decode`")
    add("--allow-hybrid", action="store_true", help="use FL2VA weights with references, or Ref2VA without")


def run(options: Namespace, console: Console) -> Result:
    check_steps(options.steps)
    check_seed(options.seed)
    check_output_flags(
        options, options.save_latents, [*request_files(options), *picked_files(options).values()]
    )
    return _render(options, *read_request(options, console), console)


def _render(options: Namespace, prompt: str, shot: Shot, console: Console) -> Result:
    from ...checkpoints.partition import check_partition
    from ...checkpoints.parts import check_fit
    from ...film import Film, Segment
    from ...latent_file import save_film
    from ...stages.encode import encode_media, encode_text
    from ...stages.sample import sample

    context, checkpoint = open_context(options, console), open_model(options)
    dit = checkpoint.dit(bool(shot.references))
    for line in check_partition(dit.partition, bool(shot.references), options.allow_hybrid):
        console.note(line)
    video_vae, audio_vae = checkpoint.video_vae(), checkpoint.audio_vae()
    save = open_output(options, context, checkpoint, console)
    text_encoder = checkpoint.text_encoder()
    check_fit(dit, text_encoder)

    text = encode_text(context, text_encoder, prompt, shot)
    conditions = encode_media(context, video_vae, audio_vae, shot)
    latents = sample(context, dit, text, conditions, shot.shape, options.steps, options.seed)
    settings = {"prompt": prompt, "seed": options.seed, "steps": options.steps, "shifts": list(dit.shifts)}
    film = Film((Segment(latents),), settings=settings)
    if options.save_latents is not None:
        save_film(film, options.save_latents)
    return save(film) | {"latents": options.save_latents and str(options.save_latents)}
