"""An edit: a shot that makes a part of a film or a video again, a window at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import torch

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import (
    FPS,
    PATCH,
    SAMPLES_PER_LATENT,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    grid_floor,
    latent_at,
    nearest_side,
    sound_latent_at,
)
from ...diffusion.latents import Condition, Latents, Masks
from ...media.film import EDIT, SKIPPED, SOURCE, Film, Segment
from ...request.edit import EditPlan, EditScope, loop_frames
from ...request.edit_plan import plan_edit
from ...request.media import Conformed, Guide
from ...request.shot import Placement, Shot
from ..encode.media import Vaes, clip_sound
from ..sample.denoiser import Job, Sampled
from .new import Task
from .timeline import Timeline


@dataclass(frozen=True, eq=False)
class Editing(Placement):
    """An edit as it is asked for. Fitting it to a shot, which says how much to sample at once, plans it."""

    scope: EditScope

    def fit(self, shot: Shot) -> Shot:
        if shot.first_frame is not None or shot.last_frame is not None:
            raise H3Error("An edit takes no first or last frame. Anchor the picture as a guide instead.")
        source, canvas, notes = self.scope.source, shot.shape.canvas, []
        width, height = source.size
        if source.film is not None:
            canvas = source.film.canvas
            if canvas != shot.shape.canvas and shot.open_megapixels is None:
                notes.append(f"The canvas is {canvas}, as in the source, not {shot.shape.canvas}.")
        elif shot.open_megapixels is not None:
            canvas = Canvas.for_ratio(width / height, shot.open_megapixels)
            if not shot.open_megapixels and width * height < canvas.width * canvas.height:
                canvas = Canvas(nearest_side(width), nearest_side(height))  # more pixels would be thrown away
        plan = plan_edit(self.scope, ClipShape(canvas, shot.shape.frames), shot.sound)
        return replace(
            shot, shape=plan.shape, placement=Edit(plan, notes=(*notes, *plan.notes)), open_lengths=None
        )


@dataclass(frozen=True, eq=False)
class Edit(Task):
    """The placement of a shot over a part of a source. The shot's shape is that of each of its windows."""

    VERB = "edits"
    NEEDS_ENCODING = CHANGES_FILM = True
    plan: EditPlan

    @property
    def has_picture(self) -> bool:
        return True

    def encodes_pictures(self, shot: Shot) -> bool:
        return self.plan.source.video is not None

    def conform(self, guide: Guide, shot: Shot) -> Conformed:
        return self.plan.conform(guide, shot.guide_fit)

    def result_length(self, shot: Shot) -> tuple[Fraction, Fraction]:
        return self.plan.source.seconds, self.plan.source.rate

    def report(self, shot: Shot) -> list[str]:
        return list(self.notes)

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        film = self.plan.source.film
        if film is None:
            return _encode_stretch(self.plan, vaes), []
        if self.plan.sounds:
            film = replace(film, soundtrack=None)
        if self.plan.scope.loop:
            film = _looped(film)
        if shot.soundtrack is None:
            return film, []
        segments = []
        for start, segment in zip(film.starts, film.segments, strict=True):
            shape = segment.latents.clip_shape()
            audio = clip_sound(
                shot.soundtrack.during(start - segment.overlap, shape.frames), shape, vaes.encode_sound
            )
            segments.append(replace(segment, latents=segment.latents._replace(audio=audio)))
        return replace(film, segments=tuple(segments), soundtrack=shot.soundtrack), []

    def passes(self, job: Job, film: Film, index: int, sample: Callable[[Job], Sampled], log: Note) -> Film:
        plan = self.plan
        part, origin = range(len(film.segments)), 0  # a film that was encoded from a video is just the stretch
        if plan.scene is not None:
            part, origin = plan.scene.segments, plan.first - plan.scene.zero
        timeline = Timeline(Film(film.segments[part.start : part.stop], loops=film.loops), origin)
        for done, number in enumerate(plan.sampled):
            if len(plan.sampled) > 1:
                log(f"Window {done + 1} of {len(plan.sampled)}.")
            start, masks = plan.windows[number], _window_masks(plan, number)
            seen = [_seen_from(condition, plan, plan.first + start) for condition in job.conditions]
            given = timeline.take(start, plan.shape)
            made = sample(Job(job.sampler.of_pass(number), job.text, list(filter(None, seen)), given, masks))
            timeline.put(start, made.latents, masks)
        record = plan.scope.to_json()
        if film.settings:
            record[SOURCE] = film.settings
        if plan.scene is None and len(plan.encoded) < len(plan.windows):
            record[SKIPPED] = len(plan.windows) - len(plan.encoded)
        segments = (*film.segments[: part.start], *timeline.film.segments, *film.segments[part.stop :])
        return replace(
            film, segments=segments, settings=made.settings | {"seed": job.sampler.seed, EDIT: record}
        )


def _encode_stretch(plan: EditPlan, vaes: Vaes) -> Film:
    """Encodes the part of a video that an edit's windows cover, holding one window's frames at a time."""
    shape, source, loops = plan.shape, plan.source, plan.scope.loop
    levels = np.empty((shape.frames, shape.canvas.height, shape.canvas.width, 3), np.uint8)
    encoded: dict[int, Latents] = {}
    progress = vaes.watch("Encoding the media")
    for number in plan.encoded:
        start = plan.windows[number]
        for index, image in enumerate(source.pictures(plan.first + start, shape.frames, shape.canvas, loops)):
            levels[index] = np.asarray(image)
        # From a whole latent of the stretch, so that all the windows' sound lies on one grid.
        moment = Fraction(plan.first, FPS) + Fraction(sound_latent_at(start), SOUND_LATENT_RATE)
        samples = source.samples(moment, shape.audio_latent[-1] * SAMPLES_PER_LATENT, loops)
        video = vaes.encode_frames(torch.from_numpy(levels))
        encoded[number] = Latents(video, vaes.encode_sound(torch.from_numpy(samples))).to("cpu")
        progress(len(encoded), len(plan.encoded))
    return Film(_with_stand_ins(plan, encoded), footage=plan.footage)


def _with_stand_ins(plan: EditPlan, encoded: dict[int, Latents]) -> tuple[Segment, ...]:
    """Returns a segment for each of an edit's windows.

    A window that is never shown stands still, but for what it shares with others.
    """
    segments, latents, covered = [], encoded[0], 0
    for number, start in enumerate(plan.windows):
        video, audio = latents
        still = Latents(video[:, :, -1:].expand_as(video), audio[..., -1:].expand_as(audio))
        latents = encoded.get(number, still)
        segments.append(Segment(latents, covered - start))
        covered = start + plan.shape.frames
    if len(encoded) == len(segments):
        return tuple(segments)
    timeline = Timeline(Film(tuple(segments)))
    for number in reversed(encoded):
        timeline.put(plan.windows[number], encoded[number], Masks())
    filled = timeline.film.segments
    return tuple(segment if number in encoded else filled[number] for number, segment in enumerate(segments))


def _looped(film: Film) -> Film:
    """Turns a film into a loop. Its last five frames will repeat its first five, so those are hidden."""
    first, *rest = film.segments
    if first.overlap:
        return replace(film, loops=True)
    soundtrack = film.soundtrack
    if soundtrack is not None:
        later = soundtrack.start - STILL_FRAMES
        soundtrack = replace(soundtrack, start=later) if later > 0 else soundtrack.since(STILL_FRAMES)
    return replace(
        film, segments=(replace(first, overlap=STILL_FRAMES), *rest), soundtrack=soundtrack, loops=True
    )


def _window_masks(plan: EditPlan, number: int) -> Masks:
    rows, sounds = plan.made_in(number)
    sounds[plan.shared(number)[1] :] |= plan.frees_sound
    cells = (torch.from_numpy(rows) / 255).repeat_interleave(PATCH, -2).repeat_interleave(PATCH, -1)
    return Masks(cells[None, None], torch.from_numpy(sounds).float().expand(1, 1, 2, -1)).widened()


def _seen_from(condition: Condition, plan: EditPlan, first: int) -> Condition | None:
    """Moves and cuts a guide to the edit's window from source frame `first`, or None if it starts outside."""
    if condition.frame is None:
        return condition
    frame, video, audio = condition.frame - first, condition.video, None
    if plan.scope.loop:
        frame %= loop_frames(plan.source)
    if not 0 <= frame < plan.shape.frames:
        return None
    pictures = plan.shape.frames - frame
    sounds = math.floor(plan.shape.audio_latent[-1] - frame * SOUND_LATENT_RATE / FPS)
    if video is not None:
        video = video[:, :, : latent_at(grid_floor(pictures)) if pictures >= STILL_FRAMES else 1]
    if condition.audio is not None and sounds >= 1:
        audio = condition.audio[..., :sounds]
    return None if video is None and audio is None else Condition(video, audio, frame)
