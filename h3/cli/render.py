"""The commands that sample: the six that make and save one clip, and `h3 batch`."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from ..base.files import user_path
from ..base.reporting import H3Error, Reporter
from ..diffusion.geometry import PICTURE_FRAMES, STILL_FRAMES, check_frames
from ..diffusion.schedule import SamplingOptions
from ..distributed.launch import Result, Work, run_here
from ..distributed.rank_info import RankInfo
from ..pipeline.deliver.outputs import check_outputs, is_still
from ..pipeline.model_options import PipelineOptions
from ..request.request import (
    EXTENSION_OPTIONS,
    SOUNDTRACK_OPTIONS,
    BatchRequest,
    BridgeRequest,
    EditRequest,
    ExtendRequest,
    NewRequest,
    RedoRequest,
    RefineRequest,
    SaveRequest,
    TaskRequest,
    given_media,
    paths_in,
)
from .flags import add_flags, typed

if TYPE_CHECKING:
    from ..distributed.ranks import Ranks


def add_render_flags(parser: ArgumentParser, kind: type[TaskRequest]) -> None:
    """Adds the flags of a command that samples: its request's, the model's and the output's."""
    without: tuple[str, ...] = () if kind is ExtendRequest else EXTENSION_OPTIONS
    if kind is BridgeRequest:
        without = "new_part_only", "cut", "first_frame", "last_frame", *SOUNDTRACK_OPTIONS
    add_flags(parser, kind, without, needs_prompt=kind not in (NewRequest, RedoRequest, RefineRequest))
    add_flags(parser, PipelineOptions)
    add_flags(parser, SaveRequest, ["drop_unsupported"] if kind is NewRequest else ())  # it has no source
    parser.add_argument(
        "--save-latents", type=user_path, metavar="F", help="also save the latents, to decode or extend later"
    )
    _add_dry_run(parser)


def _add_dry_run(parser: ArgumentParser) -> None:
    help = "check the request, and only tell its rows, its time and whether it fits"
    parser.add_argument("--dry-run", action="store_true", help=help)


def render(kind: type[TaskRequest], options: Namespace, reporter: Reporter) -> Result:
    """Runs a command that samples: makes the clip of this kind of request, and saves it."""
    return run_here(options.devices, reporter, partial(_prepare, kind, options))


def _prepare(kind: type[TaskRequest], options: Namespace, info: RankInfo, reporter: Reporter) -> Work:
    """Checks a render's flags, and returns the work for this process.

    Under torchrun, only the first rank reads the request's media and writes. The others need just the weights.
    """
    request = kind.among(vars(options) | {"callback": reporter}).naming(typed(options))
    model = PipelineOptions.among(vars(options))
    saving, latents = SaveRequest.among(vars(options)), options.save_latents
    is_new = isinstance(request, NewRequest) and request.like is None
    if isinstance(request, NewRequest) and is_new:
        if request.prompt is None and request.prompt_file is None:
            raise H3Error("Give one of --prompt, --prompt-file and --like. See `h3 generate --help`.")
        request = saving.shaping(request)
    elif kind is NewRequest and info.world_size > 1:
        raise H3Error("--like picks its weights for each pass, which torchrun cannot follow. Use --devices.")
    if is_still(options.path) and kind not in (NewRequest, RefineRequest):
        raise H3Error(f"A film cannot go into the still {options.path}. Name a video, such as an .mp4.")
    if not info.rank:  # the commonest mistakes, which need not wait for torch
        if not isinstance(request, RefineRequest | BridgeRequest) and request.frames != PICTURE_FRAMES:
            check_frames(request.frames, request.allow_untrained_length)
        check_outputs(options.path, latents, paths_in([given_media(request), given_media(model)]), saving)
    from ..pipeline.components import Components
    from ..pipeline.parallel import torchrun_team
    from ..pipeline.pipeline import forecast_clip, make_clip
    from ..pipeline.remake.run import as_delivered

    components = Components(model, model.state_folder(), info=info)
    if isinstance(request, NewRequest) and is_new and not request.has_length:
        if components.has_only_h3_image:
            request = replace(request, num_frames=PICTURE_FRAMES)
        elif is_still(options.path):
            request = replace(request, num_frames=STILL_FRAMES)

    if isinstance(request, NewRequest) and not is_new:
        saving = as_delivered(saving, request, reporter.note)

    def make() -> Result:
        # An edit's windows, a film's clips and a file's passes take turns at one DiT.
        takes_turns = kind in (EditRequest, RefineRequest) or (kind is NewRequest and not is_new)
        with components.keeping_networks() if takes_turns else nullcontext():
            clip = make_clip(components, request, saving)
        if latents is not None:
            clip.save_latents(latents, metadata=saving.metadata)
        return clip.save(**vars(saving)) | {"latents": latents and str(latents)}

    def work(ranks: "Ranks") -> Result:
        if options.dry_run:
            return asdict(forecast_clip(components, request, saving, ranks.count)) if ranks.is_first else {}
        if ranks.count == 1:
            try:
                return make()
            finally:
                components.unload()
        is_picture = isinstance(request, NewRequest) and request.frames == PICTURE_FRAMES
        sampling = SamplingOptions.among(vars(request))
        team = torchrun_team(components, ranks, bool(request.references), sampling, is_picture)
        with components.keeping_networks():  # between messages, until the first rank says that they may go
            if not ranks.is_first:
                team.follow(reporter)
                return {}
            components.team = team
            result = make()
        team.dismiss()
        return result

    return work


def add_batch_flags(parser: ArgumentParser) -> None:
    help = "a prompt on each line, or columns named as these flags"
    parser.add_argument("list", type=user_path, metavar="LIST", help=help)
    add_flags(parser, BatchRequest, without=["new_part_only", "drop_unsupported"])
    add_flags(parser, PipelineOptions)
    _add_dry_run(parser)


def batch(options: Namespace, reporter: Reporter) -> Result:
    """Make each row of a list, as a folder of clips or as one film. A rerun makes what changed."""
    request = BatchRequest.among(vars(options) | {"shots": options.list, "callback": reporter})
    model = PipelineOptions.among(vars(options))
    from ..pipeline.batch.run import dry_run_batch, run_batch
    from ..pipeline.components import Components

    components = Components(model, model.state_folder())
    if options.dry_run:
        return asdict(dry_run_batch(components, request))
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
