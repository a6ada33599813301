"""How a clip meets its neighbours in a film: what it goes on from, and what it has to keep."""

from dataclasses import dataclass, replace

import torch

from ...diffusion.geometry import (
    FPS,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    ClipShape,
    latent_at,
    sound_latent_at,
)
from ...diffusion.latents import Condition, Latents, Masks
from ...media.film import Film
from ...request.shot import Shot
from ..sample.denoiser import Job


@dataclass(frozen=True)
class Seams:
    """What a clip shares with the film around it: frames at either end, and a soundtrack."""

    head: int = 0  # the frames that it shares with the clip before
    tail: int = 0  # and with the next
    has_soundtrack: bool = False
    starts_soundtrack: bool = False

    @classmethod
    def of(cls, shot: Shot) -> "Seams":
        """Returns the seams of a shot that is the last of its film so far."""
        soundtrack, placement = shot.soundtrack, shot.placement
        if soundtrack is None:
            return cls(placement.overlap)
        return cls(placement.overlap, 0, True, soundtrack.start == placement.start)

    @classmethod
    def at(cls, film: Film, index: int) -> "Seams":
        """Returns the seams of one of a film's clips."""

        def shared(number: int) -> int:
            segment = film.segments[number]
            is_joined = segment.continues if number else film.loops
            return segment.overlap if is_joined else 0

        soundtrack = film.soundtrack_of(index)
        starts = soundtrack is not None and soundtrack.start == film.starts[index]
        return cls(shared(index), shared((index + 1) % len(film.segments)), soundtrack is not None, starts)

    def ending_of(self, before: Latents) -> Condition:
        """Returns the frames and sound that the clip before shares, as a guide that is cut from its latents."""
        shape = before.clip_shape()
        # Both lengths are 17k+5, so the cut falls between two groups of latents. The sound's is up to 8 ms off.
        video = before.video[:, :, -ClipShape(shape.canvas, self.head).video_latent[2] :]
        audio = before.audio[
            ..., round((shape.frames - self.head) * SAMPLE_RATE / (FPS * SAMPLES_PER_LATENT)) :
        ]
        return Condition(video.float().cpu(), audio.float().cpu(), frame=0)

    def leading_in(self, latents: Latents, ending: Condition) -> Latents:
        """Puts the sound of the clip before into the overlap, if the soundtrack begins only after that."""
        if ending.audio is None or not self.starts_soundtrack:
            return latents
        held = latents.audio.clone()
        held[..., : ending.audio.shape[-1]] = ending.audio
        return latents._replace(audio=held)

    def continuing(self, job: Job, before: Latents) -> Job:
        """Returns a clip's job so that it goes on from the clip before, now that this has been sampled."""
        ending = self.ending_of(before)
        return replace(job, conditions=[ending, *job.conditions], given=self.leading_in(job.given, ending))

    def redone(self, old: Latents, blank: Latents, before: Latents | None) -> Latents:
        """Returns the latents from which a clip is made again, whose ends are as its neighbours show them."""
        old = old.to("cpu")
        video, audio = (stream.clone() for stream in (old if old.video.shape == blank.video.shape else blank))
        if self.tail:
            first = latent_at(blank.clip_shape().frames - self.tail)
            video[:, :, first:] = old.video[:, :, -latent_at(self.tail) :]
            audio[..., -sound_latent_at(self.tail) :] = old.audio[..., -sound_latent_at(self.tail) :]
        latents = Latents(video, blank.audio if self.has_soundtrack else audio)
        if not self.head or before is None:
            return latents
        ending = self.ending_of(before)
        assert ending.video is not None and ending.audio is not None
        video[:, :, : latent_at(self.head)] = ending.video
        audio[..., : ending.audio.shape[-1]] = ending.audio
        return self.leading_in(latents, ending)

    def holding_ends(self, shape: ClipShape) -> Masks:
        """Returns the masks by which a redone clip keeps its shared ends, and any soundtrack."""
        video, audio = (torch.zeros(1, 1, *size[2:]) for size in (shape.video_latent, shape.audio_latent))
        stop = latent_at(shape.frames - self.tail) if self.tail else None
        video[:, :, latent_at(self.head) : stop] = 1
        if not self.has_soundtrack:
            audio[..., sound_latent_at(self.head) : audio.shape[-1] - sound_latent_at(self.tail)] = 1
        return Masks(video, audio).widened()
