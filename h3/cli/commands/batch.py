"""Make each row of a .txt, .csv or .jsonl, as a folder of clips or as one film. A rerun makes what changed."""

import json
from argparse import ArgumentParser, Namespace
from inspect import signature

from ...base.errors import H3Error
from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...pipeline.deliver.outputs import SUFFIXES
from ..loras import add_lora_flags
from ..model import add_hybrid_flag, add_model_flags, read_model_options
from ..output import add_delivery_flags, save_keywords
from ..request import add_request_flags, request_keywords
from ..sampling import add_sampling_flags


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("list", type=user_path, metavar="LIST", help="a prompt on each line, or columns named as these flags")
    add_model_flags(parser)
    add_lora_flags(parser)
    add("-o", "--output", type=user_path, required=True, metavar="FOLDER|FILM", help="a film has an extension")
    add("--format", choices=[suffix[1:] for suffix in SUFFIXES], help="of the clips in a folder; default mp4")
    add_delivery_flags(parser)
    add_request_flags(parser, needs_prompt=False)
    add_sampling_flags(parser)
    add_hybrid_flag(parser)
    add("--seeds", metavar="LIST", help="such as 1,5,8-11: a clip of each row for each, and a contact sheet")
    add("--overlap", type=int, metavar="N", help="in a film, go on from so many frames; default: a cut")
    add("--save-latents", type=user_path, metavar="F", help="a file for the film's, or a folder for the clips'")


def run(options: Namespace, reporter: Reporter) -> Result:
    from ...pipeline.components import Components
    from ...pipeline.pipeline import H3Pipeline
    from ...pipeline.store import state_folder

    state = None if options.no_resume else state_folder(options.state_dir)
    pipe = H3Pipeline(Components(read_model_options(options), state))
    names = {*signature(pipe.generate).parameters, *signature(pipe.batch).parameters}
    keywords = {name: value for name, value in vars(options).items() if name in names}
    keywords |= request_keywords(options) | save_keywords(options)
    clips = pipe.batch(options.list, **keywords, callback=reporter)
    result = {
        "output": str(options.output),
        "clips": [clip._asdict() | {"output": str(clip.output)} for clip in clips],
    }
    if not (failed := [clip for clip in clips if clip.error]):
        return result
    if options.json:  # a script needs to know of the others too
        print(json.dumps(result | {"notes": reporter.notes}))
    causes = (f"{options.list.name}, line {clip.line}, seed {clip.seed}: {clip.error}" for clip in failed)
    summary = f"{len(failed)} of {len(clips)} clips failed. The same command again makes only those."
    raise H3Error("\n".join([summary, *causes]))
