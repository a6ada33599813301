"""The commands for saved latents: `h3 clips` and `h3 decode`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..base.files import user_path
from ..base.reporting import H3Error, Note, Reporter
from ..distributed.launch import Result
from ..pipeline.deliver.outputs import check_latents_output, check_outputs
from ..pipeline.model_options import ModelOptions
from ..request.request import SaveRequest
from .describing import print_lines
from .flags import LORA_OPTIONS, add_flags

if TYPE_CHECKING:
    from ..media.film import Film

_CHANGES = "keep_first", "keep_only", "remove", "replace", "insert_before", "append"


def add_clips_flags(parser: ArgumentParser) -> None:
    parser.add_argument("film", type=user_path, metavar="LATENTS", help="a file from --save-latents")
    change = parser.add_mutually_exclusive_group().add_argument
    change("--keep-first", type=int, metavar="N", help="keep clips 1 to N")
    change("--keep-only", type=int, metavar="N", help="keep clip N alone")
    change("--remove", type=int, metavar="N", help="leave a cut where clip N was")
    change("--replace", nargs=2, metavar=("N", "F"), help="put another latents file in the place of clip N")
    change("--insert-before", nargs=2, metavar=("N", "F"), help="cut another latents file in before clip N")
    change("--append", nargs="+", type=user_path, metavar="F", help="cut other latents files in at the end")
    parser.add_argument("--save-latents", type=user_path, metavar="F", help="where the changed film goes")


def clips(options: Namespace, reporter: Reporter) -> Result:
    """List the clips of a saved film, take some out, or put others in. It needs no model."""
    target, pair = options.save_latents, options.replace or options.insert_before
    if any(getattr(options, name) is not None for name in _CHANGES) and target is None:
        raise H3Error("The changed film needs a file of its own. Name one with --save-latents.")
    others = [user_path(pair[1])] if pair else options.append or []
    if target is not None:
        check_latents_output(target, [options.film, *others])

    from ..media.film_clips import describe, listing
    from ..pipeline.deliver.latent_file import holds_latents, save_film
    from ..weights.tensor_files import is_tensor_file

    if target is not None and target.is_file() and is_tensor_file(target) and not holds_latents(target):
        raise H3Error(f"Writing {target} would overwrite a model's file. Choose another name.")
    film = _changed(options, others, reporter.note)
    if target is not None:
        save_film(film, target)
        reporter.log(f"Wrote {target}.")
    if not options.json:
        print_lines(describe(film))
    size = {"width": film.size.width, "height": film.size.height, "frames": film.frames}
    return size | {"clips": listing(film), "latents": target and str(target)}


def _changed(options: Namespace, others: list[Path], note: Note) -> "Film":
    from ..media import film_clips
    from ..pipeline.deliver.latent_file import load_film

    film = load_film(options.film)
    if options.keep_first is not None:
        return film_clips.first(film, options.keep_first, note)
    if options.keep_only is not None:
        return film_clips.only(film, options.keep_only, note)
    if options.remove is not None:
        return film_clips.without(film, options.remove, note)
    if options.replace:
        return film_clips.replaced(film, _number(options.replace[0]), load_film(others[0]), note)
    before = options.insert_before and _number(options.insert_before[0])
    for path in others:
        film = film_clips.joined(film, load_film(path), before, note)
    return film


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise H3Error(f"{text!r} is not a clip's number. Give the number first, and then the file.") from None


def add_decode_flags(parser: ArgumentParser) -> None:
    parser.add_argument("latents", type=user_path, metavar="LATENTS")
    add_flags(parser, ModelOptions, without=["embeddings", "devices", "weight_ram", *LORA_OPTIONS])
    add_flags(parser, SaveRequest)


def decode(options: Namespace, reporter: Reporter) -> Result:
    """Turn saved latents into a video, its frames or its sound."""
    saving = SaveRequest.among(vars(options))
    check_outputs(options.path, inputs=[options.latents], delivery=saving)
    from ..pipeline.components import Components
    from ..pipeline.pipeline import H3Pipeline

    pipe = H3Pipeline(Components(ModelOptions.among(vars(options)), state_dir=None))
    return pipe.load(options.latents, callback=reporter).save(**vars(saving))
