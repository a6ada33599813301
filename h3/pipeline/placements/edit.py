"""An edit: a shot that makes a part of a film or a video again, a window at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import (
    FPS,
    PATCH,
    SAMPLES_PER_LATENT,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    ClipShape,
    grid_floor,
    latent_at,
    sound_latent_at,
)
from ...diffusion.latents import Condition, Latents, Masks
from ...diffusion.schedule import SamplerSettings
from ...media.film import EDIT, SKIPPED, SOURCE, Film, Segment
from ...media.footage import Footage
from ...media.pictures import Fit
from ...media.video import slot_at
from ...request.edit import EditSource, Scene
from ...request.media import Conformed, Guide
from ...request.shot import Shot
from ..encode.media import Vaes, clip_sound
from ..sample.denoiser import Job, Sampled
from .media_record import REFERENCE, missing_media
from .new import Task
from .timeline import Timeline, scratch_latents

Span = tuple[float, float]  # seconds of the source. In a loop, they count on past its end


@dataclass(frozen=True, eq=False)
class Edit(Task):
    """The task that generates a part of a film or a video again, in windows of a trained length.

    Its masks and its frames count from the stretch that it covers.
    """

    VERB = "edits"
    NEEDS_ENCODING = CHANGES_FILM = True
    source: EditSource  # with any soundtrack in place of a video's own sound
    shape: ClipShape  # of each window, and so of the shot
    first: int  # the source's frame, at its pace, at which the stretch starts
    windows: tuple[int, ...]  # the frame at which each starts
    rows: NDArray[np.uint8]  # [latents, height, width]: 255 makes a row, and 0 keeps it
    sounds: tuple[Span, ...]  # in which the sound is made
    scene: Scene | None  # of a film
    loops: bool
    frees_sound: bool  # a silent video stays silent, but the model is not made to hear silence
    record: dict[str, Any]  # what was asked for, for the film's settings

    @property
    def has_picture(self) -> bool:
        return True

    @property
    def makes_whole_picture(self) -> bool:
        return False

    @property
    def frames(self) -> int:
        return self.windows[-1] + self.shape.frames

    @property
    def sound_mask(self) -> NDArray[np.bool_]:
        """A mask that says, for each sound latent of the edited range, whether it is generated again."""
        made = np.zeros(sound_latent_at(self.windows[-1]) + self.shape.audio_latent[-1], bool)
        for span in self.sounds:
            start, stop = sound_latents(span, self.first, self.source.pace)
            made[max(0, start) : stop] = True
        return made

    @cached_property
    def sampled(self) -> list[int]:
        """The numbers of an edit's time windows that have anything to generate, and so are sampled."""
        return [n for n in range(len(self.windows)) if any(part.any() for part in self.made_in(n))]

    @cached_property
    def encoded(self) -> list[int]:
        """The numbers of the edit's windows whose source must be encoded.

        They are those sampled, any that the result shows where it fades into the source, and the first, which
        starts the film.
        """
        sounds, numbers = self.sound_mask, [0]
        for number, (before, start) in enumerate(pairwise(self.windows), start=1):
            first = before + self.shape.frames - STILL_FRAMES
            stop = start + self.shape.frames + STILL_FRAMES
            rows = self.rows[latent_at(first) : latent_at(stop)]
            if rows.any() or sounds[sound_latent_at(first) : sound_latent_at(stop)].any():
                numbers.append(number)
        return numbers

    def made_in(self, number: int) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """Returns the masks of the video and sound that one time window of an edit generates.

        They leave out what the window before has made.
        """
        start, latents, sounds = self.windows[number], self.shape.video_latent[2], self.shape.audio_latent[-1]
        video = self.rows[latent_at(start) :][:latents].copy()
        audio = self.sound_mask[sound_latent_at(start) :][:sounds]
        shared_video, shared_audio = self.shared(number)
        video[:shared_video], audio[:shared_audio] = 0, False
        return video, audio

    def shared(self, number: int) -> tuple[int, int]:
        """Returns how many video and sound latents a window has in common with the window before."""
        if not number:
            return 0, 0
        before, start = self.windows[number - 1 : number + 1]
        return (
            latent_at(before) + self.shape.video_latent[2] - latent_at(start),
            sound_latent_at(before) + self.shape.audio_latent[-1] - sound_latent_at(start),
        )

    def conform(self, guide: Guide, shot: Shot) -> Conformed:
        """Fits a guide to an edit: its frame counts in the source, and it ends with its last window."""
        source, name = self.source, guide.media.name
        total, step = max(1, slot_at(source.seconds)), source.pace / FPS
        placed = min(round(guide.frame % total * step), source.frames - 1)
        if guide.frame % total == total - 1:
            placed = source.frames - 1
        frame = placed - self.first
        if self.loops:
            frame %= source.lap_frames
        if not (-total <= guide.frame < total and 0 <= frame < self.frames):
            first, last = (
                math.ceil(max(0, self.first) / step),
                math.floor((self.first + self.frames - 1) / step),
            )
            last = last % total if self.loops else min(last, total - 1)
            raise H3Error(
                f"{name} is set at frame {guide.frame}, but this edit samples the source's frames {first} to "
                f"{last}, counted at {FPS} fps. Use one of those."
            )
        start = max(start for start in self.windows if start <= frame)
        item = replace(guide.paced(source.pace), frame=frame - start).conform(self.shape, shot.guide_fit)
        return replace(item, frame=placed)

    @property
    def footage(self) -> Footage:
        """The video being edited, with the times and areas that the edit replaces."""
        source, origin = self.source, self.first / self.source.pace
        assert source.video is not None
        rows = self.rows if self.rows.any() else None
        return Footage(
            source.video, source.seconds, source.size, origin, rows, self.sounds, self.loops, pace=source.pace
        )

    def encodes_pictures(self, shot: Shot) -> bool:
        return self.source.video is not None

    def result_length(self, shot: Shot) -> tuple[Fraction, Fraction]:
        return self.source.seconds, self.source.rate

    def result_footage(self, shot: Shot) -> Footage | None:
        return None if self.source.video is None else self.footage

    def report(self, shot: Shot) -> list[str]:
        return list(self.notes)

    def check_complete(self, shot: Shot) -> None:
        if shot.fit is Fit.PAD and not shot.guides and not self.REFINES:
            raise H3Error(
                "fit is for guides, and does not pad an edit's source. To make the picture wider or taller, "
                "remove it and set widen, such as --widen 16:9."
            )

    def review(self, shot: Shot, prompt: str | None, sampler: SamplerSettings, note: Note) -> None:
        if self.source.film is None or self.scene is None:
            return
        records = self.source.film.clip_settings
        for index in self.scene.segments:
            names = missing_media(records[index], shot).get(REFERENCE)
            if names:
                note(f"Clip {index + 1} was made with {', '.join(names)}, and this edit has no references.")

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        film = self.source.film
        if film is None:
            return _encode_stretch(self, vaes), []
        if self.sounds:
            film = replace(film, soundtrack=None)
        if self.loops:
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

    def window_job(self, job: Job, number: int, given: Latents) -> Job:
        """Builds the job that samples one time window, from the whole edit's and the window's latents."""
        seen = [_seen_from(each, self, self.first + self.windows[number]) for each in job.conditions]
        masks = _window_masks(self, number)
        return Job(job.sampler.of_pass(number), job.text, list(filter(None, seen)), given, masks)

    def passes(self, job: Job, film: Film, index: int, sample: Callable[[Job], Sampled], log: Note) -> Film:
        part, origin = range(len(film.segments)), 0  # a film that was encoded from a video is just the stretch
        if self.scene is not None:
            part, origin = self.scene.segments, self.first - self.scene.zero
        timeline = Timeline(Film(film.segments[part.start : part.stop], loops=film.loops), origin)
        timeline.make_writable(timeline.reached([self.windows[number] for number in self.sampled], self.shape))
        for done, number in enumerate(self.sampled):
            if len(self.sampled) > 1:
                log(f"Window {done + 1} of {len(self.sampled)}.")
            start = self.windows[number]
            own = self.window_job(job, number, timeline.take(start, self.shape))
            made = sample(own)
            timeline.put(start, made.latents, own.masks)
        record = dict(self.record)
        if film.settings:
            record[SOURCE] = film.settings
        if self.scene is None and len(self.encoded) < len(self.windows):
            record[SKIPPED] = len(self.windows) - len(self.encoded)
        segments = (*film.segments[: part.start], *timeline.film.segments, *film.segments[part.stop :])
        return replace(
            film, segments=segments, settings=made.settings | {"seed": job.sampler.seed, EDIT: record}
        )


def sound_latents(span: Span, first: int, pace: Fraction) -> tuple[int, int]:
    """Returns the range of audio latents that a time span touches, counted from frame `first`."""
    start, stop = (round((time * pace - first) * SOUND_LATENT_RATE / FPS, 6) for time in span)
    return math.floor(start), math.ceil(stop)


def _encode_stretch(edit: Edit, vaes: Vaes) -> Film:
    """Encodes the part of a video that an edit's windows cover, holding one window at a time."""
    encoded = dict(zip(edit.encoded, scratch_latents(_encoded_windows(edit, vaes)), strict=True))
    return Film(_with_stand_ins(edit, encoded), footage=edit.footage)


def _encoded_windows(edit: Edit, vaes: Vaes) -> Iterator[Latents]:
    shape, source, loops = edit.shape, edit.source, edit.loops
    levels = np.empty((shape.frames, shape.canvas.height, shape.canvas.width, 3), np.uint8)
    progress = vaes.watch("Encoding the media")
    for done, number in enumerate(edit.encoded, start=1):
        start = edit.windows[number]
        for index, image in enumerate(source.pictures(edit.first + start, shape.frames, shape.canvas, loops)):
            levels[index] = np.asarray(image)
        # From a whole latent of the stretch, so that all the windows' sound lies on one grid.
        moment = Fraction(edit.first, FPS) + Fraction(sound_latent_at(start), SOUND_LATENT_RATE)
        samples = source.samples(moment, shape.audio_latent[-1] * SAMPLES_PER_LATENT, loops)
        video = vaes.encode_frames(torch.from_numpy(levels))
        yield Latents(video, vaes.encode_sound(torch.from_numpy(samples)))
        progress(done, len(edit.encoded))


def _with_stand_ins(edit: Edit, encoded: dict[int, Latents]) -> tuple[Segment, ...]:
    """Builds the latents for all of an edit's windows, with stand-ins for those that were not encoded.

    A window that is never shown stands still, but for what it shares with others.
    """
    segments, latents, covered = [], encoded[0], 0
    for number, start in enumerate(edit.windows):
        video, audio = latents
        still = Latents(video[:, :, -1:].expand_as(video), audio[..., -1:].expand_as(audio))
        latents = encoded.get(number, still)
        segments.append(Segment(latents, covered - start))
        covered = start + edit.shape.frames
    timeline = Timeline(Film(tuple(segments)))
    reached = timeline.reached([edit.windows[number] for number in encoded], edit.shape)
    timeline.make_writable(reached - encoded.keys())
    for number in reversed(encoded):
        timeline.put(edit.windows[number], encoded[number], Masks())
    return timeline.film.segments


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


def _window_masks(edit: Edit, number: int) -> Masks:
    rows, sounds = edit.made_in(number)
    sounds[edit.shared(number)[1] :] |= edit.frees_sound
    cells = (torch.from_numpy(rows) / 255).repeat_interleave(PATCH, -2).repeat_interleave(PATCH, -1)
    return Masks(cells[None, None], torch.from_numpy(sounds).float().expand(1, 1, 2, -1)).widened()


def _seen_from(condition: Condition, edit: Edit, first: int) -> Condition | None:
    """Shifts a guide into one time window of an edit, or returns None if it starts outside that.

    The window begins at source frame `first`.
    """
    if condition.frame is None:
        return condition
    frame, video, audio = condition.frame - first, condition.video, None
    if edit.loops:
        frame %= edit.source.lap_frames
    if not 0 <= frame < edit.shape.frames:
        return None
    pictures = edit.shape.frames - frame
    sounds = math.floor(edit.shape.audio_latent[-1] - frame * SOUND_LATENT_RATE / FPS)
    if video is not None:
        video = video[:, :, : latent_at(grid_floor(pictures)) if pictures >= STILL_FRAMES else 1]
    if condition.audio is not None and sounds >= 1:
        audio = condition.audio[..., :sounds]
    return None if video is None and audio is None else Condition(video, audio, frame)
