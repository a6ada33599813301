"""The flags that the sampling commands share, and the call of the pipeline that those flags become."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import H3Error
from ..base.files import user_path
from ..base.progress import Reporter
from ..diffusion.geometry import check_frames
from ..distributed.child import Call
from ..distributed.launch import Result, Work, run_on_ranks
from ..distributed.rank_info import RankInfo, check_heads
from ..pipeline.deliver.outputs import is_still
from ..pipeline.speed import Speed
from ..request.reading import choose_frames
from .loras import add_lora_flags
from .model import add_devices_flag, add_hybrid_flag, add_model_flags, read_model_options
from .output import add_output_flags, check_output_flags, save_keywords
from .parser import run_command
from .request import add_request_flags, request_files, request_keywords
from .sampling import add_sampling_flags

if TYPE_CHECKING:
    from ..distributed.ranks import Ranks
    from ..media.film import Film
    from ..pipeline.clip import Clip
    from ..pipeline.context import Context
    from ..pipeline.render import Render


def add_render_flags(
    parser: ArgumentParser, needs_prompt: bool = True, usual_frames: str | None = None
) -> None:
    add_request_flags(parser, needs_prompt, usual_frames)
    add_run_flags(parser)


def add_run_flags(parser: ArgumentParser) -> None:
    """Adds the flags that say how a render runs and is saved: model, devices, LoRAs, sampling and output."""
    add_model_flags(parser)
    add_devices_flag(parser)
    add_lora_flags(parser)
    add_output_flags(parser)
    add_sampling_flags(parser)
    add_hybrid_flag(parser)
    parser.add_argument(
        "--save-latents", type=user_path, metavar="F", help="also save the latents, to decode or extend later"
    )


def refuse_still(options: Namespace, subject: str) -> None:
    if is_still(options.output):
        raise H3Error(f"{subject} cannot go into the still {options.output}. Name a video, such as an .mp4.")


def render(options: Namespace, reporter: Reporter, method: str = "generate") -> Result:
    """Runs a sampling command: calls the named method of `H3Pipeline`, and saves its clip."""
    call = Call(run_command, options.arguments)
    return run_on_ranks(options.devices, call, reporter, partial(_prepare, options, method))


def _prepare(options: Namespace, method: str, info: RankInfo, reporter: Reporter) -> Work:
    """Checks a render's flags, and returns the work for this rank to run.

    Only the first rank reads the request, keeps its state and writes. The others need just the weights.
    """
    model, keywords = read_model_options(options), request_keywords(options)
    if not info.rank:  # the commonest mistakes, which need not wait for torch
        if "num_frames" in keywords:
            check_frames(choose_frames(keywords["num_frames"], options.seconds), options.allow_untrained_length)
        check_output_flags(options, options.save_latents, [*_other_inputs(options), *model.picked.values()])

    from ..pipeline.components import Components
    from ..pipeline.parallel_render import assist, join
    from ..pipeline.pipeline import H3Pipeline
    from ..pipeline.store import state_folder

    state = None if options.no_resume or info.rank else state_folder(options.state_dir)
    has_passes, has_references = method in ("edit", "refine"), bool(keywords["references"])
    # An edit's windows, or a film's clips, take turns at one DiT. Several ranks each load their part afresh.
    components = Components(model, state, keep_models=has_passes and info.world_size == 1, info=info)
    for path in () if info.rank else filter(None, (options.output, options.save_latents)):
        components.check_output(path)
    speed, decodes = Speed(options.attention, options.lora_mode), not is_still(options.output)
    if info.world_size > 1:
        check_heads(components.dit(has_references).config.block.heads, info.world_size)

    def work(ranks: "Ranks") -> Result:
        if ranks.count > 1:
            settings = {
                "sampling settings": (options.steps, options.seed, options.solver, options.spacing),
                "--attention and --lora-mode": speed,
                "kind of output": decodes,
                "--low-memory": options.low_memory,
            }
            join(components, ranks, has_references, settings)
        if not ranks.is_first:
            assist(components, reporter, has_references, speed, options.low_memory, decodes)
            return {}
        pipe = H3Pipeline(components)
        call: Callable[..., Clip] = getattr(pipe, method)
        names = {*signature(call).parameters, *signature(pipe.generate).parameters}
        named_alike = {name: value for name, value in vars(options).items() if name in names}
        clip = call(**named_alike, **keywords, **_checking_trim(options, method), callback=reporter)
        if options.save_latents is not None:
            clip.save_latents(options.save_latents)
        result = clip.save(options.output, **save_keywords(options))
        return result | {"latents": options.save_latents and str(options.save_latents)}

    return work


def _checking_trim(options: Namespace, method: str) -> dict[str, Any]:
    """Refuses too long a --trim-to before the render, either at once or through the keywords returned."""
    from ..pipeline.deliver.playback import Playback, frames_kept
    from ..pipeline.render import make
    from ..pipeline.sources import read_film

    def checked(context: "Context", render: "Render") -> "Film":
        frames_kept(options.trim_to, *render.shot.result_length)
        return make(context, render)

    if options.trim_to is None:
        return {}
    if method != "refine":
        return {"_make": checked}
    Playback(read_film(options.film, method), options.trim_to)
    return {}


def _other_inputs(options: Namespace) -> list[Path]:
    """Returns all the input files that no output may replace: the request's, the LoRAs and the source."""
    sources = map(vars(options).get, ("previous", "source", "mask", "film"))
    paths = *(path for path, _ in options.loras), options.lora_time_embedding, *sources
    return [*request_files(options), *filter(None, paths)]
