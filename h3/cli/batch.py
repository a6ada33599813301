"""The command `h3 batch`."""

import json
from argparse import ArgumentParser, Namespace

from ..base.files import user_path
from ..base.reporting import H3Error, Reporter
from ..distributed.launch import Result
from ..distributed.rank_info import ALONE
from ..pipeline.model_options import PipelineOptions
from ..request.request import BatchRequest
from .flags import add_flags
from .render import open_components


def add_batch_flags(parser: ArgumentParser) -> None:
    help = "a prompt on each line, or columns named as these flags"
    parser.add_argument("list", type=user_path, metavar="LIST", help=help)
    add_flags(parser, BatchRequest, without=["new_part_only"])
    add_flags(parser, PipelineOptions)


def batch(options: Namespace, reporter: Reporter) -> Result:
    """Make each row of a list, as a folder of clips or as one film. A rerun makes what changed."""
    request = BatchRequest.among(vars(options) | {"shots": options.list, "callback": reporter})
    components = open_components(PipelineOptions.among(vars(options)), ALONE)
    from ..pipeline.batch.run import run_batch

    try:
        clips = run_batch(components, request)
    finally:
        components.unload()
    result = {
        "output": str(options.output),
        "clips": [clip._asdict() | {"output": str(clip.output)} for clip in clips],
    }
    failed = [clip for clip in clips if clip.error]
    if not failed:
        return result
    if options.json:  # a script needs to know of the others too
        print(json.dumps(result | {"notes": reporter.notes}))
    causes = (f"{options.list.name}, line {clip.line}, seed {clip.seed}: {clip.error}" for clip in failed)
    summary = f"{len(failed)} of {len(clips)} clips failed. The same command again makes only those."
    raise H3Error("\n".join([summary, *causes]))
