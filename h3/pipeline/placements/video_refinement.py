"""A refinement of any video: an edit of all its frames on a larger canvas, with its own rate and sound."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from ...diffusion.geometry import (
    CANVAS_STEP,
    DEFAULT_FRAMES,
    GROUP_FRAMES,
    MAX_TRAINED_FRAMES,
    Canvas,
    ClipShape,
    nearest_side,
)
from ...diffusion.latents import Condition
from ...diffusion.schedule import Recipe
from ...media.film import SOURCE, Film
from ...media.video import Video
from ...request.edit import SOUND, video_source
from ...request.shot import Shot
from ..encode.media import Vaes
from ..encode.resizing import UPSCALER, enlarged_film, upscaler_name
from ..encode.upscaling import MOST_FACTOR
from .edit import Edit
from .edit_plan import Editing, plan_edit
from .finish import Finish

_MOST_ROWS = ClipShape(Canvas(2560, 1440), DEFAULT_FRAMES).rows  # in a window. So many fit a card of 16 GB


@dataclass(frozen=True, eq=False)
class VideoRefinement(Edit):
    """The placement of a shot over the whole of a video, whose size is already that of the result."""

    VERB = "refines"
    REFINES = True
    finish: Finish = field(kw_only=True)
    own: Canvas = field(kw_only=True)  # at which the video is encoded for the upscaler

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
    record = edit.record | {UPSCALER: upscaler_name(finish.upscaler)} | ({SOURCE: settings} if settings else {})
    lines = [f"{video.name}: the result is {result[0]}×{result[1]}, with its own frame rate and sound."]
    if len(edit.sampled) > 1:
        lines.append(f"It is sampled in {len(edit.sampled)} windows of {edit.shape.frames} frames.")
    if canvas != own:
        lines.append(finish.describe(own, canvas))
    values = {each.name: getattr(edit, each.name) for each in fields(edit)}
    values |= {"record": record, "notes": tuple(lines), "frees_sound": edit.frees_sound and not finish.is_2k}
    shot = Shot(edit.shape, fit=media.fit, placement=VideoRefinement(**values, finish=finish, own=own))
    return shot.with_references(*media.references).with_guides(*media.guides)


def _own_side(pixels: int, larger: int) -> int:
    """Returns the side nearest to a video's own from which the upscaler can reach a larger one."""
    return min(max(nearest_side(pixels), math.ceil(larger / MOST_FACTOR / CANVAS_STEP) * CANVAS_STEP), larger)
