"""A redo: a shot that takes the place of one clip of a finished film."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import FPS, GROUP_FRAMES, MAX_FRAMES, ClipShape, check_frames, grid_floor
from ...diffusion.latents import Condition, Masks
from ...diffusion.schedule import SamplerSettings
from ...media.film import EDITS, MEDIA, REDO, REPLACED, Film, Segment
from ...media.soundtrack import Soundtrack, source_of
from ...request.shot import Shot
from ..encode.media import Vaes, unsampled
from ..sample.denoiser import Job
from .media_record import FIRST_FRAME, GUIDE, LAST_FRAME, REFERENCE, fewer_notes, missing_media, not_given
from .new import Task
from .seams import Seams


@dataclass(frozen=True, eq=False)
class Redo(Task):
    """The task that samples one clip of a finished film again, in its place."""

    VERB = "redoes"
    NEEDS_ENCODING = CHANGES_FILM = True
    old: Film
    index: int
    keeps_length: bool
    drops_media: bool = False  # the shot need not have the media that made the old clip

    @property
    def has_picture(self) -> bool:
        return bool(self._seams.head or self._seams.tail)

    @property
    def makes_whole_picture(self) -> bool:
        return not (self._segment.overlap or self.has_picture)

    def fit(self, shot: Shot) -> Shot:
        frames, spare = self._length(shot)
        shape = ClipShape(self.old.canvas, frames)
        self._check(shot, frames)
        notes, start = shot.canvas_notes(shape.canvas, "the film"), self.old.starts[self.index]
        placement = replace(self, overlap=self._segment.overlap, start=start, notes=notes)
        return replace(shot, shape=shape, placement=placement, open_lengths=None, spare=spare)

    def soundtrack(self, shot: Shot) -> Soundtrack | None:
        return self.old.soundtrack_of(self.index)

    def result_length(self, shot: Shot) -> tuple[Fraction, Fraction]:
        return Fraction(self.old.frames - self._segment.new_frames + shot.new_frames, FPS), Fraction(FPS)

    def report(self, shot: Shot) -> list[str]:
        span = f"{self.start / FPS:.2f} to {shot.film_frames / FPS:.2f} s"
        lines, seams = [*self.notes, f"Clip {self.index + 1} is made again, from {span}."], self._seams
        if shot.pads_sound and not (shot.soundtrack and shot.soundtrack.is_padded):
            lines.append("pad_soundtrack is not used: a clip is redone against the film's sound as it is.")
        if seams.head:
            lines.append("It goes on from the clip before.")
        if seams.tail:
            lines.append(
                f"Its last {seams.tail} frames stay as they are, since the next clip goes on from them."
            )
        longer = shot.new_frames - self._segment.new_frames
        if longer and self.index < len(self.old.segments) - 1:
            moved = f"The clips after it start {abs(longer) / FPS:.2f} s {'later' if longer > 0 else 'earlier'}"
            lines.append(f"{moved}{', under another part of the soundtrack' if seams.has_soundtrack else ''}.")
        return lines

    def check_complete(self, shot: Shot) -> None:
        # A keyframe cannot be given again at an end that is held.
        held = {FIRST_FRAME: self._segment.overlap or self._seams.head, LAST_FRAME: self._seams.tail}
        missing = missing_media(self.old.clip_settings[self.index], shot, [end for end in held if held[end]])
        if missing and not self.drops_media:
            raise not_given(self.index, missing, "redo")

    def review(self, shot: Shot, prompt: str | None, sampler: SamplerSettings, note: Note) -> None:
        if sampler.denoise < 1 and shot.shape != self._segment.latents.clip_shape():
            raise H3Error(f"A denoise of {sampler.denoise:g} starts from the old clip. Keep the clip's length.")
        old = self.old.clip_settings[self.index]
        if (old.get("prompt"), old.get("seed")) == (prompt, sampler.seed):
            note(f"This prompt and seed made clip {self.index + 1}, so it may come out the same.")
        for line in fewer_notes(self.index, old, shot):
            note(line)

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        blank, before = unsampled(shot, vaes.encode_sound), self.old.segments[self.index - 1].latents
        film = self.old.with_segment(self.index, replace(self._segment, latents=blank, spare=shot.spare), {})
        latents = Seams.at(film, self.index).redone(self._segment.latents, blank, before)
        return film.with_clip(self.index, latents, {}), []

    def segment(self, usual: int) -> int:
        return self.index

    def masks(self, film: Film, index: int) -> Masks:
        return Seams.at(film, index).holding_ends(film.segments[index].latents.clip_shape())

    def kept_settings(self, job: Job, film: Film, index: int) -> dict[str, Any]:
        if job.sampler.denoise < 1:
            return self.old.as_source(index, REDO)
        old, seams = self.old.clip_settings[index], self._seams
        is_held = seams.tail or (self._segment.overlap and not seams.head) or EDITS in old
        return {REPLACED: old if is_held else _without_content(old)}

    @property
    def _segment(self) -> Segment:
        return self.old.segments[self.index]

    @property
    def _seams(self) -> Seams:
        return Seams.at(self.old, self.index)

    def _length(self, shot: Shot) -> tuple[int, int]:
        """Returns the number of frames to sample for a clip that is made again, and how many are not shown."""
        old = self._segment
        if self.keeps_length:
            return old.latents.clip_shape().frames, old.spare
        shot = replace(shot, placement=replace(self, overlap=old.overlap), open_lengths=None).with_length()
        if not self._seams.tail:
            return shot.shape.frames, shot.spare
        if shot.exact_seconds is None:
            return shot.shape.frames, old.spare
        # The next clip goes on from a place in a group of frames, so the clip changes by whole groups.
        frames = shot.end + old.spare
        if frames != grid_floor(frames):
            shorter = grid_floor(frames) - old.spare - old.overlap
            lengths = [f"{count / FPS:.3f}" for count in (shorter, shorter + GROUP_FRAMES) if count > 0]
            raise H3Error(
                f"The next clip goes on from clip {self.index + 1}, so its length can only change by "
                f"{GROUP_FRAMES} frames at a time. Use {' or '.join(lengths)} s, or make both again."
            )
        check_frames(frames, allow_untrained_length=shot.exact_limits[1] == MAX_FRAMES)
        return frames, old.spare

    def _check(self, shot: Shot, frames: int) -> None:
        name, tail, hidden = f"Clip {self.index + 1}", self._seams.tail, self._segment.overlap
        self.old.check_is_sampled("redo")
        if max(hidden, self._seams.head) + tail >= frames:
            raise H3Error(
                f"{name} shares {hidden} frames with the clip before and {tail} with the next, which leaves "
                f"nothing of its {frames} to make. Make it longer."
            )
        if shot.first_frame is not None and (hidden or self._seams.head):
            raise H3Error(f"{name} starts on another clip's end. Remove the first frame.")
        if shot.last_frame is not None and tail:
            raise H3Error(f"{name} must end as it does, since the next goes on from it. Remove the last frame.")
        own = self.old.soundtrack
        if shot.sound is not None and (own is None or own.source != source_of(shot.sound)):
            raise H3Error(
                "A clip is redone against the film's own soundtrack, if it has one, and this is another sound. "
                "Remove the soundtrack."
            )


def _without_content(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes the prompts and pictures from a discarded clip's settings. Only its place in the film matters."""
    kept = {key: _without_content(own) if isinstance(own, dict) else own for key, own in settings.items()}
    if "prompt" in kept:
        kept["prompt"] = ""
    if isinstance(kept.get(MEDIA), list):
        shown = FIRST_FRAME, LAST_FRAME, GUIDE, REFERENCE
        kept[MEDIA] = [each for each in kept[MEDIA] if isinstance(each, dict) and each.get("role") not in shown]
    return kept
