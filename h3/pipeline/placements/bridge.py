"""Generates a transition (a bridge) from the end of one film or video into the start of another."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import torch

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import (
    DEFAULT_OVERLAP,
    FPS,
    SAMPLES_PER_LATENT,
    Canvas,
    ClipShape,
    grid_ceil,
    grid_floor,
    latent_at,
    sound_latent_at,
)
from ...diffusion.latents import Condition, Latents, Masks
from ...diffusion.schedule import SamplerSettings
from ...media.bridged import BridgedFootage, sound_end
from ...media.film import Film, Segment, settings_of_clips
from ...media.footage import Footage
from ...media.soundtrack import Soundtrack
from ...media.time_range import TimeRange
from ...request.edit import EditSource
from ...request.media import Conformed, Guide
from ...request.shot import Shot
from ..encode.media import Vaes, unsampled
from .new import Task
from .seams import Seams


@dataclass(frozen=True, eq=False, kw_only=True)
class Bridge(Task):
    """The task that generates a transition between two films or videos.

    Its first and last frames are theirs, and are held. Its film has a segment for the end of a video before it.
    The start of a video after it is its own `tail`.
    """

    VERB = "bridges"
    NEEDS_ENCODING = CHANGES_FILM = True
    before: EditSource
    after: EditSource  # a video has the size and rate of one before it
    shared: int  # the overlap that was asked for
    tail: int  # the shot's last frames, which are the first of the video or of the latents after it
    fits_after: bool  # the second video has another shape than the first, so the shot's `fit` is used on it

    @property
    def has_picture(self) -> bool:
        return True

    @property
    def makes_whole_picture(self) -> bool:
        return False

    @property
    def videos(self) -> list[EditSource]:
        """Those of a transition's two sources that are video files. The first gives the result its format."""
        return [source for source in (self.before, self.after) if source.video is not None]

    @property
    def is_silent(self) -> bool:
        """Whether both sources are silent videos, so that the result is silent too."""
        return all(source.video and source.video.track is None for source in (self.before, self.after))

    @property
    def own_soundtracks(self) -> list[Soundtrack | None]:
        """The soundtrack of each source, if it is a film that has one."""
        return [source.film.soundtrack if source.film else None for source in (self.before, self.after)]

    def encodes_pictures(self, shot: Shot) -> bool:
        return bool(self.videos)

    def conform(self, guide: Guide, shot: Shot) -> Conformed:
        return guide.paced(self.pace).conform(shot.shape, shot.guide_fit)

    def soundtrack(self, shot: Shot) -> Soundtrack | None:
        """Returns the soundtracks of both films, each under its own clips, with the model's sound between."""
        first, second = self.own_soundtracks
        if first is not None:
            first = first.ending_at(self.start)
        if second is not None:
            second = replace(second, start=shot.film_frames + second.start)
        return first.followed_by(second, is_cut=False) if first and second else first or second

    def result_footage(self, shot: Shot) -> Footage | None:
        if not self.videos:
            return None
        own, video = self.videos[0], self.videos[0].video
        assert video is not None
        seconds = heard = Fraction(0)
        if own is self.before:
            seconds, heard = own.seconds, sound_end(video, own.seconds)
        else:
            video = replace(video, time_range=TimeRange(video.time_range.start, Fraction(0)))
        origin = seconds - self.start / self.pace if seconds else seconds
        frames, after = shot.film_frames, None
        if self.after.video is not None:
            after = Footage(self.after.video, self.after.seconds, own.size, Fraction(0))
            if video.track is None and after.video.track is not None:  # which then gives the sound its format
                video = replace(video, track=replace(after.video.track, stored=None).trimmed(0, 0))
        elif self.after.film is not None:
            frames += self.after.film.frames
        stop = seconds + max(1, round((origin + frames / self.pace - seconds) * video.rate)) / video.rate
        sounds = () if self.is_silent else ((float(heard), float(stop)),)
        return BridgedFootage(
            video,
            seconds,
            own.size,
            origin,
            sounds=sounds,
            extends=True,
            pace=self.pace,
            gap=(heard, stop),
            after=after,
        )

    def result_length(self, shot: Shot) -> tuple[Fraction, Fraction]:
        footage = self.result_footage(shot)
        if footage is None:
            return Fraction(shot.film_frames + self.after.frames, FPS), Fraction(FPS)
        return footage.end(shot.film_frames), footage.video.rate

    def report(self, shot: Shot) -> list[str]:
        return list(self.notes)

    def review(self, shot: Shot, prompt: str | None, sampler: SamplerSettings, note: Note) -> None:
        if sampler.denoise < 1:
            raise H3Error(
                f"A denoise of {sampler.denoise:g} keeps part of a clip, and a bridge is new. Set it to 1."
            )

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        canvas, first, second = shot.shape.canvas, self.before.film, self.after.film
        if first is None:
            first = self._ending_of_video(canvas, vaes)
        blank = unsampled(shot, vaes.encode_sound)
        segments, records = [*first.segments, Segment(blank, self.overlap)], [*first.clip_settings, {}]
        if second is None:
            opening = _encoded(self.after, 0, ClipShape(canvas, self.tail), vaes)
        else:
            video, audio = second.segments[0].latents
            opening = Latents(video[:, :, : latent_at(self.tail)], audio[..., : sound_latent_at(self.tail)])
            segments[-1] = replace(segments[-1], spare=shot.spare)
            segments += [replace(second.segments[0], is_cut=False, is_led=True), *second.segments[1:]]
            records += second.clip_settings
        settings = settings_of_clips(records) or first.settings_as_earlier()  # so its prompt is not the whole's
        film = Film(tuple(segments), shot.soundtrack, settings, self.result_footage(shot))
        index = self.segment(0)
        latents = self._seams(film).redone(opening, blank, first.latents)
        film = replace(film.with_clip(index, latents, {}), late=second.late if second else 0)
        return film, [self._guide(latents)]

    def segment(self, usual: int) -> int:
        return 1 if self.before.film is None else len(self.before.film.segments)

    def masks(self, film: Film, index: int) -> Masks:
        seams = self._seams(film)
        if self.before.film is None:  # past its end, the video only stands still
            seams = replace(seams, head=self.overlap, shown=0)
        masks = seams.holding_ends(film.segments[index].latents.clip_shape())
        return masks._replace(audio=None) if self.is_silent else masks

    def _guide(self, latents: Latents) -> Condition:
        """Returns the first clip's end, in whole VAE groups, as the guide that a transition goes on from."""
        stop = grid_floor(self.overlap) if self.before.film is None else grid_ceil(self.overlap)
        first = max(0, stop - DEFAULT_OVERLAP)
        video = latents.video[:, :, latent_at(first) : latent_at(stop)]
        audio = latents.audio[..., sound_latent_at(first) : sound_latent_at(stop)]
        return Condition(video.clone(), None if self.is_silent else audio.clone(), first)

    def _seams(self, film: Film) -> Seams:
        return replace(Seams.at(film, self.segment(0)), tail=self.tail)

    def _ending_of_video(self, canvas: Canvas, vaes: Vaes) -> Film:
        """Encodes the last frames of the video before a transition, which the transition goes on from."""
        source = self.before
        assert source.video is not None
        count = min(round(source.seconds * source.rate), math.ceil(self.overlap * source.rate / self.pace))
        seconds = count / source.rate
        ending = replace(
            source, seconds=seconds, video=source.video.trimmed(max(0.0, float(source.seconds - seconds)))
        )
        shape = ClipShape(canvas, grid_ceil(self.overlap))
        latents = _encoded(ending, int(seconds * self.pace) - self.overlap, shape, vaes)
        return Film((Segment(latents, spare=shape.frames - self.overlap),))


def _encoded(source: EditSource, first: int, shape: ClipShape, vaes: Vaes) -> Latents:
    """Encodes a video from the model's frame `first` on. Outside its own length, it stands still."""
    missing = max(0, -first)
    pictures = source.pictures(first + missing, shape.frames - missing, shape.canvas, loops=False)
    levels = np.pad(np.stack([np.asarray(image) for image in pictures]), ((missing, 0), *[(0, 0)] * 3), "edge")
    samples = source.samples(Fraction(first, FPS), shape.audio_latent[-1] * SAMPLES_PER_LATENT, loops=False)
    video = vaes.encode_frames(torch.from_numpy(levels))
    return Latents(video, vaes.encode_sound(torch.from_numpy(samples))).to("cpu")
