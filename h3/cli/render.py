"""What the sampling commands share: their flags, and making and saving the clip that those ask for."""

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..base.files import user_path
from ..base.reporting import H3Error, Reporter
from ..diffusion.geometry import STILL_FRAMES, check_frames
from ..diffusion.schedule import SamplingOptions
from ..distributed.launch import Result, Work, run_here
from ..distributed.rank_info import RankInfo
from ..pipeline.deliver.outputs import check_outputs, is_still
from ..pipeline.model_options import PipelineOptions
from ..request.request import (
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
from .flags import add_flags

if TYPE_CHECKING:
    from ..distributed.ranks import Ranks
    from ..pipeline.components import Components

EXTENSION_OPTIONS = "overlap", "new_part_only", "cut"


def add_render_flags(parser: ArgumentParser, kind: type[TaskRequest]) -> None:
    """Adds the flags of a command that samples: its request's, the model's and the output's."""
    without = () if kind is ExtendRequest else EXTENSION_OPTIONS
    add_flags(parser, kind, without, needs_prompt=kind not in (RedoRequest, RefineRequest))
    add_flags(parser, PipelineOptions)
    add_flags(parser, SaveRequest)
    parser.add_argument(
        "--save-latents", type=user_path, metavar="F", help="also save the latents, to decode or extend later"
    )


def render(kind: type[TaskRequest], options: Namespace, reporter: Reporter) -> Result:
    """Runs a command that samples: makes the clip of this kind of request, and saves it."""
    return run_here(options.devices, reporter, partial(_prepare, kind, options))


def open_components(model: PipelineOptions, info: RankInfo) -> "Components":
    """Opens the model that a command's flags name. Of several ranks, only the first keeps its steps."""
    from ..pipeline.components import Components
    from ..pipeline.store import state_folder

    state = state_folder(model.state_dir) if model.resume and not info.rank else None
    return Components(model, state, info=info)


def _prepare(kind: type[TaskRequest], options: Namespace, info: RankInfo, reporter: Reporter) -> Work:
    """Checks a render's flags, and returns the work for this process.

    Under torchrun, only the first rank reads the request's media and writes. The others need just the weights.
    """
    request = kind.among(vars(options) | {"callback": reporter})
    model, saving, latents = (
        PipelineOptions.among(vars(options)),
        SaveRequest.among(vars(options)),
        options.save_latents,
    )
    if is_still(options.path) and kind not in (NewRequest, RefineRequest):
        raise H3Error(f"A film cannot go into the still {options.path}. Name a video, such as an .mp4.")
    if is_still(options.path) and isinstance(request, NewRequest) and not request.has_length:
        request = replace(request, num_frames=STILL_FRAMES)
    if not info.rank:  # the commonest mistakes, which need not wait for torch
        if not isinstance(request, RefineRequest):
            check_frames(request.frames, request.allow_untrained_length)
        check_outputs(options.path, latents, paths_in([given_media(request), given_media(model)]), saving)
    from ..pipeline.parallel import TorchrunTeam
    from ..pipeline.pipeline import make_clip

    components = open_components(model, info)
    if not info.rank:
        for path in filter(None, (options.path, latents)):
            components.check_output(path)

    def make() -> Result:
        # An edit's windows and a film's clips take turns at one DiT.
        with components.keeping_networks() if kind in (EditRequest, RefineRequest) else nullcontext():
            clip = make_clip(components, request, saving.trim_to)
        if latents is not None:
            clip.save_latents(latents)
        return clip.save(**vars(saving)) | {"latents": latents and str(latents)}

    def work(ranks: "Ranks") -> Result:
        if ranks.count == 1:
            try:
                return make()
            finally:
                components.unload()
        team = TorchrunTeam(components, ranks, bool(request.references), SamplingOptions.among(vars(request)))
        with components.keeping_networks():  # between messages, until the first rank says that they may go
            if not ranks.is_first:
                team.follow(reporter)
                return {}
            components.team = team
            result = make()
        team.dismiss()
        return result

    return work
