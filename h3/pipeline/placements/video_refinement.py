"""A refinement of any video: an edit of all its frames on a larger canvas, with its own rate and sound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from ...base.reporting import Note
from ...diffusion.geometry import (
    CANVAS_STEP,
    DEFAULT_FRAMES,
    FPS,
    GROUP_FRAMES,
    MAX_TRAINED_FRAMES,
    Canvas,
    ClipShape,
    nearest_side,
)
from ...diffusion.latents import Condition
from ...diffusion.schedule import Recipe
from ...media.film import EDIT, REFINE, SOURCE, Film
from ...media.pacing import describe_pace
from ...media.video import Video, survey
from ...request.edit import SOUND, video_source
from ...request.shot import Shot
from ..encode.media import Vaes
from ..encode.resizing import UPSCALER, enlarged_film, upscaler_name
from ..encode.upscaling import MOST_FACTOR
from ..sample.denoiser import Job, Sampled
from .edit import Edit
from .edit_plan import Editing, plan_edit
from .finish import Finish

_LARGEST = Canvas(2560, 1440)
_MOST_ROWS = ClipShape(_LARGEST, DEFAULT_FRAMES).rows  # in a window. So many fit a card of 16 GB


@dataclass(frozen=True, eq=False)
class VideoRefinement(Edit):
    """The task that enlarges and refines a whole video of the user's. Its size is already the result's."""

    VERB = "refines"
    REFINES = True
    finish: Finish = field(kw_only=True)
    own: Canvas = field(kw_only=True)  # at which the video is encoded for the upscaler
    draft_settings: dict[str, Any] = field(kw_only=True)  # those in the video's file, if we made it

    def check_recipe(self, recipe: Recipe) -> None:
        self.finish.check_recipe(recipe)

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        if self.finish.is_2k:
            encode = vaes.encode_sound
            vaes = vaes._replace(encode_sound=lambda samples: encode(torch.zeros_like(samples)))
        upscaler, canvas = self.finish.upscaler, self.shape.canvas
        if upscaler is None or canvas == self.own:
            return super().film(shot, so_far, vaes)
        small = replace(self, shape=ClipShape(self.own, self.shape.frames))
        film = Edit.film(small, shot, so_far, vaes)[0]
        return enlarged_film(film, canvas, vaes, upscaler), []

    def passes(self, job: Job, film: Film, index: int, sample: Callable[[Job], Sampled], log: Note) -> Film:
        """Refines a video in windows, as an edit is sampled, and records it as a refinement in its settings."""
        film = super().passes(job, film, index, sample, log)
        settings = {name: value for name, value in film.settings.items() if name != EDIT}
        settings[REFINE] = {SOURCE: self.draft_settings} if self.draft_settings else {}
        if self.shape.canvas != self.own:
            settings[UPSCALER] = upscaler_name(self.finish.upscaler)
        return replace(film, settings=settings)


def refining_video(video: Video, media: Shot, finish: Finish, settings: dict[str, Any]) -> Shot:
    """Returns the shot that refines a video, with the references and guides of `media`.

    `settings` are those in the video's file, if we made it.
    """
    source = video_source(video)
    size = finish.size(source.size, settings)
    canvas = Canvas(*map(nearest_side, size))
    finish.check_grows(Canvas(*map(nearest_side, source.size)), canvas)
    own = Canvas(_own_side(source.size[0], canvas.width), _own_side(source.size[1], canvas.height))
    result = 2 * round(size[0] / 2), 2 * round(size[1] / 2)
    frames = MAX_TRAINED_FRAMES
    while frames > DEFAULT_FRAMES and ClipShape(canvas, frames).rows > _MOST_ROWS:
        frames -= GROUP_FRAMES
    edit = plan_edit(Editing(replace(source, size=result), keep=SOUND), ClipShape(canvas, frames), None)
    lines = _notes(video, edit) + finish.stretch_notes(source.size, result)
    if canvas != own:
        lines.append(finish.describe(own, canvas))
    values = {each.name: getattr(edit, each.name) for each in fields(edit)}
    values |= {"notes": tuple(lines), "frees_sound": edit.frees_sound and not finish.is_2k}
    placement = VideoRefinement(**values, finish=finish, own=own, draft_settings=settings)
    shot = Shot(edit.shape, fit=media.fit, placement=placement)
    return shot.with_references(*media.references).with_guides(*media.guides)


def _notes(video: Video, edit: Edit) -> list[str]:
    """Returns the lines that say how a video passes through the model, and what the result keeps of it."""
    lines = list(survey(video, 1, tells_cut=False, tells_rate=False)[0].notes)
    if video.rate != FPS:
        lines.append(describe_pace(video, edit.source.pace, makes_sound=False))
    (width, height), sound = edit.source.size, "no sound" if video.track is None else "its own sound"
    lines.append(f"{video.name}: the result is {width}×{height} at {float(video.rate):.5g} fps, with {sound}.")
    if len(edit.sampled) > 1:
        lines.append(f"It is sampled in {len(edit.sampled)} windows of {edit.shape.frames} frames.")
    if edit.shape.rows > _MOST_ROWS:
        lines.append(
            f"Warning: {edit.shape.canvas} is larger than the {_LARGEST} that H3 is known to finish at, and "
            "may not fit a card of 16 GB. A smaller scale or size is faster."
        )
    return lines


def _own_side(pixels: int, larger: int) -> int:
    """Chooses the width or height to encode a video at: nearest its own, but within the upscaler's reach."""
    return min(max(nearest_side(pixels), math.ceil(larger / MOST_FACTOR / CANVAS_STEP) * CANVAS_STEP), larger)
