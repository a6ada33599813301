"""An extension: a shot that follows a film, a video or another shot, by a continuation or a cut."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    MAX_FRAMES,
    MAX_TRAINED_FRAMES,
    SAMPLE_RATE,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    check_ratio,
    grid_ceil,
    grid_floor,
    overlap_of,
)
from ...diffusion.latents import Condition, Latents
from ...media.bridged import BridgedFootage
from ...media.film import Film, Segment
from ...media.footage import Footage
from ...media.pacing import OWN_PACE, describe_pace, pace_of, paced_sound, paced_video
from ...media.pictures import Fit, Picture, fit_to_canvas
from ...media.sound import read_sound
from ...media.soundtrack import Soundtrack, lay, resampling_notes
from ...media.video import Excerpt, Frame, Video, slot_at, survey, video_seconds
from ...request.edit import other_track_notes
from ...request.media import Conformed, Guide
from ...request.shot import Shot
from ..encode.media import Vaes, clip_sound, encode_visual, unsampled
from .new import Task, segment_of
from .seams import Seams

PIECE_OVERLAP = STILL_FRAMES  # between the pieces of a long video, which keeps each on the grid
_MOST_STRETCH = 1.05
_MOST_SHORTFALL = 0.1  # seconds: a few packets of a codec


@dataclass(frozen=True, eq=False, kw_only=True)
class Extension(Task):
    """The task that continues another clip, which is still to be sampled. Its subclasses follow what exists."""

    VERB = "extends"
    NEEDS_ENCODING = True
    frames: int  # of what comes before
    is_kept: bool = True  # whether the result includes that
    canvas: Canvas | None = None  # which the shot must have
    sound_before: Soundtrack | None = None

    @classmethod
    def after(cls, shot: Shot, overlap: int) -> "Extension":
        """Builds the task for a clip that follows another in the same render. An overlap of 0 is a cut."""
        frames, canvas = shot.film_frames, shot.shape.canvas
        extension = cls(
            overlap=overlap,
            start=frames,
            frames=frames,
            canvas=canvas,
            sound_before=shot.soundtrack,
            late=shot.late,
            pace=shot.placement.pace,
        )
        return extension.within(shot.shape.frames, shot.spare)

    @property
    def has_picture(self) -> bool:
        return self.overlap > 0

    def within(self, last_clip: int, spare: int = 0) -> "Extension":
        """Adjusts how many frames a continuation repeats, to suit the length of the clip before.

        `spare` is how many of that clip's frames are not shown. Latents part only on the grid. So after a clip
        of an exact length, the shot also repeats the spare frames up to there, and shows them as its own first.
        """
        if not self.overlap:
            return self
        reach, shown = grid_ceil(last_clip - spare), spare % GROUP_FRAMES
        shared, notes = self.overlap, list(self.notes)
        if shared > reach:
            shared = reach
            notes.append(f"The clip before has {reach} frames, so the overlap is that, not {self.overlap}.")
        elif shared <= shown:
            shared += GROUP_FRAMES
            notes.append(f"To reach the end of the clip before, the overlap is {shared}, not {self.overlap}.")
        return replace(self, overlap=shared - shown, unshared=last_clip - reach, notes=tuple(notes))

    def fit(self, shot: Shot) -> Shot:
        if shot.first_frame is not None and self.overlap:
            raise H3Error(
                "A clip that continues another starts on that one's end. Remove the first frame, or make it "
                "a cut."
            )
        canvas = self._canvas(shot)
        notes = self.notes + shot.canvas_notes(canvas, "the clip before")
        shot = replace(shot, shape=ClipShape(canvas, shot.shape.frames), placement=replace(self, notes=notes))
        shot = shot.with_length()
        if self.overlap >= shot.end:
            raise H3Error(
                f"The overlap of {self.overlap} frames leaves nothing new of {shot.shape.frames}. "
                "Use a shorter overlap or a longer clip."
            )
        return shot

    def soundtrack(self, shot: Shot) -> Soundtrack | None:
        laid = lay(self.sound_before, shot.sound, self.frames, not self.overlap, shot.pads_sound, self.pace)
        return laid if laid is None or self.is_kept else laid.since(self.frames)

    def conform(self, guide: Guide, shot: Shot) -> Conformed:
        return super().conform(guide.paced(self.pace), shot)

    def report(self, shot: Shot) -> list[str]:
        own = lay(None, shot.sound, 0)
        return super().report(shot) + resampling_notes(shot.soundtrack, self.sound_before, own)

    def result_length(self, shot: Shot) -> tuple[Fraction, Fraction]:
        footage = self.footage(shot)
        if footage is None:
            return super().result_length(shot)
        return footage.end(shot.film_frames), footage.video.rate

    def result_footage(self, shot: Shot) -> Footage | None:
        return self.footage(shot)

    def footage(self, shot: Shot) -> Footage | None:
        """Returns the user's video that the result starts with or takes its format from, if there is one."""
        return None

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        assert so_far is not None
        return self._after(so_far, unsampled(shot, vaes.encode_sound), shot, so_far.footage), []

    def _canvas(self, shot: Shot) -> Canvas:
        return self.canvas or shot.shape.canvas

    def _going_on(
        self, film: Film, shot: Shot, vaes: Vaes, is_silent: bool = False
    ) -> tuple[Film, list[Condition]]:
        """Adds a continuation to a finished film, and returns that film's ending as its guide."""
        latents, seams, guides = unsampled(shot, vaes.encode_sound), Seams.of(shot), []
        if self.overlap:
            ending = seams.ending_of(film.latents)
            guides.append(replace(ending, audio=None) if is_silent else ending)
            latents = seams.leading_in(latents, guides[0])
        return self._after(film, latents, shot, self.footage(shot)), guides

    def _after(self, film: Film, latents: Latents, shot: Shot, footage: Footage | None) -> Film:
        segment = segment_of(shot, latents)
        if not self.is_kept:
            return Film((segment,), shot.soundtrack, footage=footage, late=shot.late)
        return Film(
            (*film.segments, segment), shot.soundtrack, film.settings_as_earlier(), footage, late=shot.late
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FilmExtension(Extension):
    """The task that continues a finished film in latent form."""

    before: Film

    def footage(self, shot: Shot) -> Footage | None:
        footage = self.before.footage
        return footage if self.is_kept or footage is None else footage.following(self.frames)

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        return self._going_on(self.before, shot, vaes)


@dataclass(frozen=True, eq=False, kw_only=True)
class VideoExtension(Extension):
    """The task that continues a user's video."""

    video: Video  # the end of it, which is encoded
    skipped: int  # the model's frames that are left out at its start, where it begins inside a slow frame
    first_picture: Picture  # of that end, with the notes on the whole
    original: Footage  # all of it

    def encodes_pictures(self, shot: Shot) -> bool:
        return True

    def footage(self, shot: Shot) -> Footage:
        canvas, fit = shot.shape.canvas, self.video_fit(shot)
        original = self.original if self.is_kept else self.original.following(self.frames)
        if fit is Fit.STRETCH:
            return original

        def fitted(frame: Frame) -> Picture:
            return fit_to_canvas(frame.load(), canvas, fit)

        def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
            with closing(original.video.frames(moment, note)) as own:
                yield from (Frame(frame.start, frame.end, partial(fitted, frame)) for frame in own)

        return replace(
            original, video=replace(original.video, frames=frames), size=(canvas.width, canvas.height)
        )

    def report(self, shot: Shot) -> list[str]:
        fit, footage = self.video_fit(shot), self.footage(shot)
        lines = list(fit_to_canvas(self.first_picture, shot.shape.canvas, fit).notes)
        if footage.video.rate != FPS:
            lines.append(describe_pace(footage.video, self.pace, makes_sound=shot.sound is None))
            lines.append(f"The shot adds {float(shot.new_frames / self.pace):.2f} s at that rate.")
        size, rate = "×".join(map(str, footage.size)), float(footage.video.rate)
        kept = "all of it is kept" if self.is_kept else "only the new part is written"
        if self.is_kept and fit is not Fit.STRETCH:
            changed = "padded" if fit is Fit.PAD else "cropped"
            kept = f"its whole length is kept, but every frame is {changed} and scaled to the canvas"
        lines.append(f"{footage.video.name}: {kept}, and the result is {size} at {rate:.5g} fps.")
        if self.is_kept:
            lines += other_track_notes(footage.video)
        return lines + super().report(shot)

    def video_fit(self, shot: Shot) -> Fit:
        """Returns how the video is fitted to the canvas.

        It is stretched to a canvas of about its shape, so that new frames map back onto it.
        """
        (width, height), canvas = self.first_picture.image.size, shot.shape.canvas
        stretch = width * canvas.height / (height * canvas.width)
        is_alike = shot.open_megapixels is not None or max(stretch, 1 / stretch) <= _MOST_STRETCH
        return Fit.STRETCH if is_alike else shot.guide_fit

    def pieces(self, canvas: Canvas, fit: Fit) -> list[Conformed]:
        """Splits the video to extend into clips of a trained length, so that only one is ever in memory."""
        pieces, seen, track = [], paced_video(self.video, self.pace), self.video.track
        for first in range(0, max(1, self.frames - PIECE_OVERLAP), MAX_TRAINED_FRAMES - PIECE_OVERLAP):
            frames = min(MAX_TRAINED_FRAMES, self.frames - first)
            part = seen.trimmed((self.skipped + first) / FPS)
            start = float((self.skipped + first) / self.pace)
            sound = None if track is None else paced_sound(track.trimmed(start), frames, self.pace)
            pieces.append(Conformed(part.name, Excerpt(part, frames, canvas, fit), sound))
        return pieces

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        segments: list[Segment] = []
        for piece in self.pieces(shot.shape.canvas, self.video_fit(shot)):
            assert isinstance(piece.visual, Excerpt)
            shape = ClipShape(shot.shape.canvas, grid_floor(piece.visual.frames))
            samples = np.zeros((2, 0), np.float32) if piece.sound is None else piece.sound.samples
            audio = clip_sound(samples, shape, vaes.encode_sound)
            video = encode_visual(vaes.encode_frames, piece.visual)
            segments.append(Segment(Latents(video, audio), PIECE_OVERLAP if segments else 0))
        return self._going_on(Film(tuple(segments)), shot, vaes, is_silent=self.video.track is None)

    def _canvas(self, shot: Shot) -> Canvas:
        if shot.open_megapixels is None:
            return shot.shape.canvas
        width, height = self.first_picture.image.size
        return Canvas.for_ratio(width / height, shot.open_megapixels)


def after_film(film: Film, overlap: int, keep: bool = True, cut: bool = False) -> Extension:
    """Builds the task that continues a finished film, which the result includes if `keep`."""
    overlap = overlap_of(overlap, cut)
    if isinstance(film.footage, BridgedFootage) or (film.footage is not None and not film.footage.extends):
        film.check_is_whole("extend")
    film.check_is_sampled("extend")
    return FilmExtension(
        overlap=overlap,
        start=film.frames if keep else 0,
        frames=film.frames,
        is_kept=keep,
        canvas=film.canvas,
        sound_before=film.soundtrack,
        pace=OWN_PACE if film.footage is None else film.footage.pace,
        before=film,
        late=film.late,
    ).within(film.latents.clip_shape().frames, film.segments[-1].spare)


def after_video(video: Video, overlap: int, keep: bool = True, cut: bool = False) -> Extension:
    """Builds the task that continues a user's video, which the result includes if `keep`."""
    overlap = overlap_of(overlap, cut)
    if cut and not keep:
        raise H3Error(f"With a cut and only the new part, nothing of {video.name} is used. Make a new clip.")
    seconds = video_seconds(video)
    pace = pace_of(video.rate)
    total = math.floor(slot_at(seconds, video.rate) * pace / video.rate)
    if total < STILL_FRAMES:
        raise H3Error(f"{video.name} has {total} frames, too few to extend. Use it as a first frame instead.")
    frames = grid_floor(min(total, MAX_FRAMES if keep else overlap))
    origin = seconds - frames / pace
    own = math.ceil(frames * video.rate / pace)
    used = video.trimmed(max(0.0, float(seconds - own / video.rate)))
    first, _ = survey(used, math.ceil(frames * FPS / pace), tells_cut=False, tells_rate=False)
    check_ratio(video.name, *first.image.size)
    heard = ((float(seconds) - _shortfall(video, seconds), math.inf),)
    original = Footage(video, seconds, first.image.size, origin, sounds=heard, extends=True, pace=pace)
    last_piece = (frames - PIECE_OVERLAP - 1) % (MAX_TRAINED_FRAMES - PIECE_OVERLAP) + PIECE_OVERLAP + 1
    return VideoExtension(
        overlap=overlap,
        start=frames if keep else 0,
        pace=pace,
        frames=frames,
        is_kept=keep,
        video=used,
        skipped=int(own * pace / video.rate) - frames,
        first_picture=first,
        original=original,
    ).within(min(frames, last_piece))


def _shortfall(video: Video, seconds: Fraction) -> float:
    """Returns by how many seconds a video's sound ends before its picture, so that a join fades in time."""
    if video.track is None:
        return 0
    span = min(float(seconds), 2 * _MOST_SHORTFALL)
    wanted = round(span * SAMPLE_RATE)
    missing = (wanted - len(read_sound(video.track.trimmed(float(seconds) - span), wanted))) / SAMPLE_RATE
    return missing if missing <= _MOST_SHORTFALL else 0


def place_shots(shots: Sequence[tuple[Shot, int]]) -> list[Shot]:
    """Lays out shots whose prompts are encoded already as one film, given each one's overlap."""
    placed = [shots[0][0]]
    if Task.of(placed[0]).CHANGES_FILM:
        raise H3Error("Shot 1 changes a finished film. Sample it first, and extend the result.")
    for number, (shot, overlap) in enumerate(shots[1:], start=2):
        try:
            if shot.shape.canvas != placed[-1].shape.canvas:
                raise H3Error(
                    f"It is {shot.shape.canvas}, but the shot before is {placed[-1].shape.canvas}. Give all "
                    "the shots of a film one width and height."
                )
            placed.append(shot.placed(Extension.after(placed[-1], overlap)))
        except H3Error as error:
            raise H3Error(f"Shot {number} cannot follow shot {number - 1}. {error}") from None
        check_same_references(number, shot, placed[-1])
    return placed


def check_same_references(number: int, alone: Shot, in_film: Shot) -> None:
    """Refuses to join a shot if that would cut its references to another length than the text encoder saw."""
    seen, now = ([item.seconds for item in each.conformed_references] for each in (alone, in_film))
    if seen == now:
        return
    if in_film.exact_seconds is not None:
        raise H3Error(
            f"Shot {number} needs {in_film.shape.frames} frames in the film, which cuts its references "
            "differently. Give its H3 Shot that num_frames."
        )
    raise H3Error(
        f"Shot {number} takes its length from the soundtrack, which cuts its references differently "
        "at its place in the film. Give it a length of its own."
    )
