"""The dry run: the forecast of a checked request, for which no network runs and nothing is written."""

from dataclasses import replace

import torch

from ...base.memory import free_bytes, release_memory
from ...diffusion.geometry import SAMPLES_PER_LATENT, ClipShape
from ...diffusion.latents import Condition, Latents
from ...media.film import Film, Segment
from ...request.shot import Shot
from ..components import Components
from ..context import Context
from ..encode.media import Vaes, encode_conditions, with_small_pictures
from ..encode.resizing import LatentResizer, enlarge
from ..placements.edit import Edit
from ..placements.new import Task
from ..placements.video_refinement import VideoRefinement
from ..render import Render
from ..sample.passes import Plan, Take, encode_shots
from .counting import CountingNetworks
from .estimate import Forecast, Tally, forecast_of
from .rehearsal import blank, blank_latents, rehearse


def count_render(
    components: Components,
    context: Context,
    render: Render,
    is_last: bool = True,
    *,
    devices: int,
    tally: Tally,
) -> Film:
    """Adds a render on so many devices to a tally, and returns a stand-in for its film. The last is decoded."""
    networks = CountingNetworks(components, context, joined=devices)
    networks.tally = tally
    texts = [networks.text(render.text_encoder, each) for each in render.shots]
    networks.finish_prompts()
    shots, vaes = [each.shot for each in render.shots], networks.vaes(render.video_vae, render.audio_vae)
    edit, also_small = render.shot.placement, bool(render.sampler.low_res_steps)
    if isinstance(edit, Edit) and edit.source.video is not None:
        film, conditions = _encode_source(edit, vaes), [conditions_of(render.shot, vaes, also_small)]
    else:
        film, conditions = encode_shots(shots, vaes, also_small)
    takes = [
        Take(Task.of(shot), prompt, text, own)
        for (prompt, shot), text, own in zip(render.shots, texts, conditions, strict=True)
    ]
    film = rehearse(Plan(film, takes), render.sampler, LatentResizer(vaes, render.upscaler), networks.job)
    if not is_last:
        return _as_if_sampled(film)
    if isinstance(edit, Edit) and edit.source.video is not None:
        assert render.audio_vae is not None
        networks.edit_decoding(edit, render.video_vae, render.audio_vae)
    else:
        networks.decoding(film, render.video_vae, render.audio_vae)
    return film


def _as_if_sampled(film: Film) -> Film:
    """Fills a rehearsed film with ones, since a later pass refuses empty latents."""
    segments = []
    for segment in film.segments:
        latents = Latents(*(torch.ones(()).expand(stream.shape) for stream in segment.latents))
        segments.append(replace(segment, latents=latents))
    return replace(film, segments=tuple(segments))


def conditions_of(shot: Shot, vaes: Vaes, also_small: bool) -> list[Condition]:
    conditions = encode_conditions(shot, vaes.encode_frames, vaes.encode_sound)
    return with_small_pictures(shot, conditions, vaes.encode_frames) if also_small else conditions


def told_forecast(context: Context, tally: Tally) -> Forecast:
    """Returns the forecast of some counted work on a pipeline's device, and tells the user."""
    release_memory(context.device)
    movable = 0 if context.networks is None else context.networks.all_resident_bytes()
    forecast = forecast_of(tally, context.timings, free_bytes(context.device) + movable)
    for line in forecast.lines():
        context.note(line)
    return forecast


def _encode_source(edit: Edit, vaes: Vaes) -> Film:
    """Counts encoding the video of an edit, without reading it. The film that it returns has one window."""
    shape, upscaler = edit.shape, None
    if isinstance(edit, VideoRefinement) and edit.finish.upscaler is not None:
        shape, upscaler = ClipShape(edit.own, shape.frames), edit.finish.upscaler
    for _ in edit.encoded:
        vaes.encode_frames(blank(shape.frames, shape.canvas.height, shape.canvas.width, 3))
        vaes.encode_sound(blank(2, shape.audio_latent[-1] * SAMPLES_PER_LATENT))
    for _ in edit.windows:
        enlarge(blank(*shape.video_latent), edit.shape.canvas, vaes, upscaler)
    return Film((Segment(blank_latents(edit.shape)),))
