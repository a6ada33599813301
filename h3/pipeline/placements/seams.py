"""How a clip meets its neighbours in a film: what it goes on from, and what it has to keep."""

import math
from dataclasses import dataclass, replace

import torch

from ...diffusion.geometry import (
    FPS,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    ClipShape,
    grid_ceil,
    latent_at,
    sound_latent_at,
)
from ...diffusion.latents import Condition, Latents, Masks
from ...media.film import Film
from ...media.soundtrack import Soundtrack
from ...request.shot import Shot
from ..sample.denoiser import Job


@dataclass(frozen=True)
class Seams:
    """The frames that a clip shares with its neighbours in a film, and its part of the soundtrack."""

    head: int = 0  # the frames that it shares with the clip before
    tail: int = 0  # and with the next, with any that lie past those
    has_soundtrack: bool = False
    starts_soundtrack: bool = False
    shown: int = 0  # the last frames of `head`, which it shows because the clip before has an exact length
    unshared: int = 0  # the last frames of the clip before, which lie past `head`
    made_sound: tuple[tuple[int, int], ...] = ()  # the ranges of its sound latents that no soundtrack holds

    @classmethod
    def of(cls, shot: Shot) -> "Seams":
        """Returns what a new last shot shares with the film so far: its overlap and any soundtrack."""
        placement = shot.placement
        seams = cls._after(placement.overlap, placement.unshared)
        return seams._under(shot.soundtrack, placement.start, placement.overlap, shot.shape.frames)

    @classmethod
    def at(cls, film: Film, index: int) -> "Seams":
        """Returns what one of a film's clips shares with its neighbours: overlaps and any soundtrack."""

        def shared(number: int) -> int:
            segment = film.segments[number]
            is_joined = segment.continues if number else film.loops
            return segment.overlap if is_joined else 0

        segment, seams = film.segments[index], cls._after(shared(index), film.segments[index - 1].unshared)
        repeated = shared((index + 1) % len(film.segments))
        if index and film.is_bridge(index - 1) and not segment.overlap:
            seams = cls(STILL_FRAMES, unshared=film.segments[index - 1].unshared)
        if repeated or film.is_bridge(index):
            seams = replace(seams, tail=repeated + segment.spare)
        frames = segment.latents.clip_shape().frames
        return seams._under(film.soundtrack_of(index), film.starts[index], segment.overlap, frames)

    @classmethod
    def _after(cls, overlap: int, unshared: int) -> "Seams":
        if not overlap:
            return cls()
        return cls(grid_ceil(overlap), shown=grid_ceil(overlap) - overlap, unshared=unshared)

    def _under(self, soundtrack: Soundtrack | None, start: int, overlap: int, frames: int) -> "Seams":
        """Works out which of a clip's sound latents a soundtrack fixes, and which are left to generate.

        The clip's new frames begin at the film's frame `start`.
        """
        if soundtrack is None:
            return self
        made = []
        for gap in soundtrack.gaps_during(start - overlap, frames):
            # A latent with any of the soundtrack in it is held. A clip's last may reach past its end.
            first, stop = (round(frame * SOUND_LATENT_RATE / FPS, 2) for frame in gap)
            is_to_end = gap[1] > frames - 0.5
            made.append((math.ceil(first), sound_latent_at(frames) if is_to_end else math.floor(stop)))
        ranges = tuple((first, stop) for first, stop in made if first < stop)
        return replace(
            self, has_soundtrack=True, starts_soundtrack=soundtrack.start == start, made_sound=ranges
        )

    def ending_of(self, before: Latents) -> Condition:
        """Returns the end of the previous clip, cut from its latents, as the guide for a continuation."""
        shape = before.clip_shape()
        # Both lengths are 17k+5, so the cut falls between two groups of latents. The sound's is up to 8 ms off.
        first = max(0, shape.frames - self.unshared - self.head)
        video = before.video[:, :, latent_at(first) : latent_at(first + self.head)]
        audio = before.audio[..., sound_latent_at(first) : sound_latent_at(first + self._heard)]
        # Laid out as from a file or another process, since a kernel's rounding follows the layout.
        return Condition(video.float().cpu().contiguous(), audio.float().cpu().contiguous(), frame=0)

    def leading_in(self, latents: Latents, ending: Condition) -> Latents:
        """Fills a continuation's overlap with the previous clip's sound, if its soundtrack begins later."""
        if ending.audio is None or not self.starts_soundtrack:
            return latents
        held = latents.audio.clone()
        held[..., : ending.audio.shape[-1]] = ending.audio
        return latents._replace(audio=held)

    def continuing(self, job: Job, before: Latents) -> Job:
        """Completes a continuation's sampling job with the end of the previous clip, once that is sampled."""
        ending = self.ending_of(before)
        return replace(job, conditions=[ending, *job.conditions], given=self.leading_in(job.given, ending))

    def redone(self, old: Latents, blank: Latents, before: Latents | None) -> Latents:
        """Returns the starting latents for redoing a clip, with its ends copied from its neighbours."""
        old = old.to("cpu")
        video, audio = (stream.clone() for stream in (old if old.video.shape == blank.video.shape else blank))
        if self.tail:
            first = latent_at(blank.clip_shape().frames - self.tail)
            video[:, :, first:] = old.video[:, :, -latent_at(self.tail) :]
            audio[..., -sound_latent_at(self.tail) :] = old.audio[..., -sound_latent_at(self.tail) :]
        ending = Condition()
        if self.head and before is not None:
            ending = self.ending_of(before)
            assert ending.video is not None and ending.audio is not None
            video[:, :, : latent_at(self.head)] = ending.video
            audio[..., : ending.audio.shape[-1]] = ending.audio
        audio = torch.where(self._sound_mask(blank.clip_shape()) > 0, audio, blank.audio.to(audio))
        return self.leading_in(Latents(video, audio), ending)

    def holding_soundtrack(self, shape: ClipShape) -> Masks:
        """Returns the masks by which a clip keeps its part of any soundtrack, and makes all the rest."""
        return Masks(None, self._sound_mask(shape)).widened()

    def holding_ends(self, shape: ClipShape) -> Masks:
        """Returns the masks by which a redone clip keeps its shared ends, and any soundtrack."""
        video, audio = torch.zeros(1, 1, *shape.video_latent[2:]), self._sound_mask(shape)
        stop = latent_at(shape.frames - self.tail) if self.tail else None
        video[:, :, latent_at(self.head) : stop] = 1
        audio[..., : sound_latent_at(self._heard)] = 0
        audio[..., audio.shape[-1] - sound_latent_at(self.tail) :] = 0
        return Masks(video, audio).widened()

    @property
    def _heard(self) -> int:
        """How many overlapping frames take their sound from the clip before.

        Of the frames of `head`, another soundtrack may start with those that are shown.
        """
        return self.head - self.shown if self.has_soundtrack else self.head

    def _sound_mask(self, shape: ClipShape) -> torch.Tensor:
        mask = torch.full((1, 1, *shape.audio_latent[2:]), float(not self.has_soundtrack))
        for first, stop in self.made_sound:
            mask[..., first:stop] = 1
        return mask
