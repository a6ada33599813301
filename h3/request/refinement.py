"""Plans a film's second pass: its larger canvas, and the prompt and shot of each of its clips."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..base.errors import H3Error
from ..base.progress import Note
from ..diffusion.geometry import CANVAS_STEP, Canvas, ClipShape, nearest_side
from .prompt_structure import review_request
from .shot import Shot

if TYPE_CHECKING:  # the command line checks its flags before it imports torch
    from ..media.film import Film

DEFAULT_SCALE, MAX_SCALE = 1.5, 4.0
DEFAULT_DENOISE = 0.15


class Refined(NamedTuple):
    prompt: str
    shot: Shot


def check_scale(scale: float) -> None:
    if not 1 <= scale <= MAX_SCALE:
        raise H3Error(f"A scale of {scale:g} is out of range: use 1 to {MAX_SCALE:g}.")


def check_strength(denoise: float) -> None:
    if denoise == 1:
        raise H3Error(
            f"A denoise of 1 would throw away the clip to refine. Set it lower, such as {DEFAULT_DENOISE}."
        )


def check_refinable(film: "Film") -> None:
    film.check_is_whole("edit")
    if film.loops:
        raise H3Error("A loop cannot be refined, since its ends would part. Refine first, and loop the result.")
    if not film.latents.video.any():
        raise H3Error("The latent to refine is empty. Take it from a sampler, or from a saved latents file.")


def scaled_canvas(own: Canvas, scale: float, note: Note) -> Canvas:
    check_scale(scale)
    canvas = Canvas(nearest_side(own.width * scale), nearest_side(own.height * scale))
    if canvas.width * own.height != canvas.height * own.width:
        stretch = canvas.width * own.height / (canvas.height * own.width)
        steps = math.gcd(own.width, own.height) // CANVAS_STEP
        note(
            f"Sides are multiples of {CANVAS_STEP}, so {own} becomes {canvas}, which changes the shape: the "
            f"picture gets {abs(stretch - 1):.1%} {'wider' if stretch > 1 else 'narrower'}. A scale of "
            f"{max(steps + 1, round(scale * steps)) / steps:.3g} keeps it."
        )
    return canvas


def _spread(film: "Film", whole: Shot, canvas: Canvas) -> list[Shot]:
    """Splits a whole film's shot into a shot for each clip. Its guides' frames count in the whole film."""
    shots, last = [], len(film.segments) - 1
    for guide in whole.guides:
        if not -film.frames <= guide.frame < film.frames:
            raise H3Error(
                f"{guide.media.name} is set at frame {guide.frame}, but the film has {film.frames} frames. "
                f"Use 0 to {film.frames - 1}, or -1 for the last."
            )
    for index, (start, segment) in enumerate(zip(film.starts, film.segments, strict=True)):
        guides = [
            replace(guide, frame=segment.overlap + frame)
            for guide in whole.guides
            if 0 <= (frame := guide.frame % film.frames - start) < segment.new_frames
        ]
        first_frame = whole.first_frame if index == 0 else None
        last_frame = whole.last_frame if index == last else None
        shape = ClipShape(canvas, segment.latents.clip_shape().frames)
        shots.append(Shot(shape, first_frame, last_frame, whole.references, fit=whole.fit).with_guides(*guides))
    return shots


def plan_refinement(film: "Film", whole: Shot, canvas: Canvas, prompt: str | None, note: Note) -> list[Refined]:
    """Plans each clip's second pass, with its part of the film's media, and `prompt` or else its own."""
    clips = []
    for index, shot in enumerate(_spread(film, whole, canvas)):
        if prompt is None:
            clips.append(_with_saved_prompt(film, index, shot, note))
        else:
            clips.append(Refined(prompt, shot))
        for line in shot.report() + ([] if prompt is None else review_request(prompt, shot)):
            note(line)
    return clips


def matched_to_clips(film: "Film", given: Sequence[Refined], canvas: Canvas, note: Note) -> list[Refined]:
    """Pairs each clip to refine with the given prompt and shot that made it.

    A clip that has no match takes its saved prompt, and the last shot's references.
    """
    clips, unused, last = [], list(given), given[-1]
    for index, (segment, settings) in enumerate(zip(film.segments, film.clip_settings, strict=True)):
        frames, saved = segment.latents.clip_shape().frames, settings.get("prompt")
        alike = [each for each in unused if each.shot.shape.frames == frames and each.prompt == saved]
        if saved is None and len(given) == len(film.segments) and given[index].shot.shape.frames == frames:
            alike = [given[index]]  # as after another sampler, which records no prompt
        if alike:
            unused = [each for each in unused if each is not alike[0]]
            clips.append(alike[0]._replace(shot=alike[0].shot.with_canvas(canvas, frames)))
            continue
        shot = Shot(ClipShape(canvas, frames)).with_references(*last.shot.references)
        prompt = "the last one of the conditioning" if saved is None else "the one saved with the film"
        note(f"Clip {index + 1} is not in the conditioning, so its prompt is {prompt}.")
        clips.append(
            Refined(last.prompt, shot) if saved is None else _with_saved_prompt(film, index, shot, note)
        )
    return clips


def _with_saved_prompt(film: "Film", index: int, shot: Shot, note: Note) -> Refined:
    """Pairs a clip to refine with its saved prompt. Missing media only give a note, as the picture exists."""
    prompt = film.prompt_of(index)
    try:
        review_request(prompt, shot)
    except H3Error as error:
        note(f"Clip {index + 1} is refined without all the media that made it. {error}")
    return Refined(prompt, shot)
