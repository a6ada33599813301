"""The clip that a shot follows, by a continuation or a cut: a finished film in latent form, or any video."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING

from ..base.errors import H3Error
from ..base.progress import Note
from ..diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    MAX_FRAMES,
    MAX_TRAINED_FRAMES,
    STILL_FRAMES,
    Canvas,
    check_ratio,
    grid_ceil,
    grid_floor,
    samples_in,
)
from ..media.footage import Footage
from ..media.pictures import Fit, Picture, fit_to_canvas
from ..media.sound import read_sound
from ..media.soundtrack import Soundtrack
from ..media.video import Excerpt, Frame, Video, slot_at, survey, video_seconds
from .conformed import Conformed
from .edit_source import left_out_notes

if TYPE_CHECKING:  # the command line plans a shot before it imports torch
    from ..media.film import Film

DEFAULT_OVERLAP = STILL_FRAMES + GROUP_FRAMES
MAX_OVERLAP = MAX_TRAINED_FRAMES - GROUP_FRAMES
PIECE_OVERLAP = STILL_FRAMES  # between the pieces of a long video, which keeps each on the grid


@dataclass(frozen=True, eq=False)
class Previous:
    """The clip that a shot follows: a film, a video, or with neither a shot that is still to be sampled."""

    overlap: int  # its last frames, which the new clip starts by repeating. A cut has none
    is_kept: bool  # whether the result includes it
    frames: int
    film: "Film | None" = None
    video: Video | None = None  # the end of it, which is encoded
    first_picture: Picture | None = None  # the video's, with the notes on the whole
    notes: tuple[str, ...] = ()
    original: Footage | None = None  # all of a video that is kept
    soundtrack: Soundtrack | None = None

    @property
    def kept_frames(self) -> int:
        return self.frames if self.is_kept else 0

    def pieces(self, canvas: Canvas, fit: Fit) -> list[Conformed]:
        """Splits the video to extend into clips of a trained length, so that only one is ever in memory."""
        assert self.video is not None
        pieces = []
        for first in range(0, max(1, self.frames - PIECE_OVERLAP), MAX_TRAINED_FRAMES - PIECE_OVERLAP):
            frames = min(MAX_TRAINED_FRAMES, self.frames - first)
            part = self.video.trimmed(first / FPS, frames / FPS)
            sound = None if part.track is None else read_sound(part.track, samples_in(frames))
            pieces.append(Conformed(part.name, Excerpt(part, frames, canvas, fit), sound))
        return pieces

    def fitting_notes(self, canvas: Canvas, fit: Fit) -> tuple[str, ...]:
        if self.first_picture is None:
            return ()
        notes, footage = fit_to_canvas(self.first_picture, canvas, fit).notes, self.footage(canvas, fit)
        if footage is None:
            return notes
        size, rate = "×".join(map(str, footage.size)), float(footage.video.rate)
        kept = "all of it is kept"
        if fit is not Fit.STRETCH:
            changed = "padded" if fit is Fit.PAD else "cropped"
            kept = f"its whole length is kept, but every frame is {changed} and scaled to the canvas"
        result = f"{footage.video.name}: {kept}, and the result is {size} at {rate:.5g} fps."
        return *notes, result, *left_out_notes(footage.video)

    def footage(self, canvas: Canvas, fit: Fit) -> Footage | None:
        """Returns the user's video that the film goes on from, if kept, cropped or padded as for the model."""
        if self.film is not None:
            return self.film.footage if self.is_kept else None
        if (original := self.original) is None or fit is Fit.STRETCH:
            return original

        def fitted(frame: Frame) -> Picture:
            return fit_to_canvas(frame.load(), canvas, fit)

        def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
            with closing(original.video.frames(moment, note)) as own:
                yield from (Frame(frame.start, frame.end, partial(fitted, frame)) for frame in own)

        return replace(
            original, video=replace(original.video, frames=frames), size=(canvas.width, canvas.height)
        )


def check_overlap(frames: int) -> None:
    if not STILL_FRAMES <= frames <= MAX_OVERLAP:
        hint = "" if frames else " For a hard cut, set cut (--cut on the command line)."
        raise H3Error(
            f"An overlap of {frames} frames is out of range: use {STILL_FRAMES} to {MAX_OVERLAP}.{hint}"
        )
    if frames != grid_floor(frames):
        raise H3Error(
            f"An overlap of {frames} frames is not on H3's 17k+5 grid: "
            f"use {grid_floor(frames)} or {grid_ceil(frames)}."
        )


def overlap_of(overlap: int, cut: bool) -> int:
    """Checks and returns how many frames a join repeats: the overlap, or 0 for a cut."""
    if not cut:
        check_overlap(overlap)
    return 0 if cut else overlap


def previous_film(film: "Film", overlap: int, keep: bool = True, cut: bool = False) -> Previous:
    overlap = overlap_of(overlap, cut)
    if film.footage is not None and not film.footage.extends:
        film.check_is_whole("extend")
    if not film.latents.video.any():
        raise H3Error("The latent to extend is empty. Take it from a sampler, or from a saved latents file.")
    previous = Previous(overlap, keep, film.frames, film=film, soundtrack=film.soundtrack)
    return within(previous, film.latents.clip_shape().frames)


def previous_video(video: Video, overlap: int, keep: bool = True, cut: bool = False) -> Previous:
    overlap = overlap_of(overlap, cut)
    if cut and not keep:
        raise H3Error(f"With a cut and only the new part, nothing of {video.name} is used. Make a new clip.")
    total = slot_at(seconds := video_seconds(video))
    if total < STILL_FRAMES:
        raise H3Error(f"{video.name} has {total} frames, too few to extend. Use it as a first frame instead.")
    frames = grid_floor(min(total, MAX_FRAMES if keep else overlap))
    used = video.trimmed((total - frames) / FPS, frames / FPS)
    first, _ = survey(used, frames, tells_cut=not keep)
    check_ratio(video.name, *first.image.size)
    notes = () if used.track is None else read_sound(used.track, samples_in(frames)).notes
    original = None
    if keep:
        notes = ()  # the result has the video's own sound
        origin, heard = seconds - Fraction(frames, FPS), ((float(seconds), math.inf),)
        original = Footage(video, seconds, first.image.size, origin, sounds=heard, extends=True)
    last_piece = (frames - PIECE_OVERLAP - 1) % (MAX_TRAINED_FRAMES - PIECE_OVERLAP) + PIECE_OVERLAP + 1
    previous = Previous(overlap, keep, frames, video=used, first_picture=first, notes=notes, original=original)
    return within(previous, min(frames, last_piece))


def within(previous: Previous, last_clip_frames: int) -> Previous:
    """Limits the overlap with the clip before to that clip's length, with a note if that shortens it."""
    if previous.overlap <= last_clip_frames:
        return previous
    note = f"The clip before has {last_clip_frames} frames, so the overlap is that, not {previous.overlap}."
    return replace(previous, overlap=last_clip_frames, notes=(*previous.notes, note))
