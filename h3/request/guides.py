"""Guides: a picture, a short clip or a sound, anchored at any frame. Qwen is not shown them."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction

from ..base.errors import H3Error
from ..diffusion.geometry import FPS, SAMPLE_RATE, SAMPLES_PER_LATENT, ClipShape, check_ratio
from ..media.files import Media
from ..media.pictures import Fit, Picture
from ..media.sound import Track
from ..media.video import Video, survey
from .conformed import Conformed, conform_picture, conform_video, with_sound

_LATENTS_PER_FRAME = Fraction(SAMPLE_RATE, SAMPLES_PER_LATENT * FPS)


@dataclass(frozen=True, eq=False)
class Guide:
    media: Media
    frame: int  # below 0, it counts from the end: -1 is the last
    track: Track | None = None  # sound for a picture, or in place of a video's own
    _conformed: dict[tuple[ClipShape, Fit], Conformed] = field(default_factory=dict, init=False, repr=False)

    def conform(self, shape: ClipShape, fit: Fit) -> Conformed:
        if (shape, fit) not in self._conformed:
            self._conformed[shape, fit] = self._conform(shape, fit)
        return self._conformed[shape, fit]

    def _conform(self, shape: ClipShape, fit: Fit) -> Conformed:
        media = self.media
        if not -shape.frames <= self.frame < shape.frames:
            raise H3Error(
                f"{media.name} is set at frame {self.frame}, but the clip has {shape.frames} frames. "
                f"Use 0 to {shape.frames - 1}, or -1 for the last."
            )
        frame = self.frame % shape.frames
        most_samples = math.floor(shape.audio_latent[-1] - frame * _LATENTS_PER_FRAME) * SAMPLES_PER_LATENT
        if isinstance(media, Track):
            return with_sound(Conformed(media.name, frame=frame), media, most_samples)
        first, frames = survey(media, shape.frames - frame) if isinstance(media, Video) else (media, 1)
        check_ratio(media.name, *first.image.size)
        if isinstance(media, Picture):
            item, own_track = conform_picture(media, shape.canvas, fit), None
        else:
            item, own_track = conform_video(media, first, frames, shape.canvas, fit), media.track
        item = replace(item, frame=frame)
        if self.track is None:
            return item if own_track is None else with_sound(item, own_track, most_samples, is_optional=True)
        if own_track is not None:
            item = item.noting("the sound given replaces its own")
        return with_sound(item, self.track, most_samples)
