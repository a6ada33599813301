"""The pair of latents that H3 denoises, and the conditions that steer it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.errors import H3Error
from .geometry import AUDIO_CHANNELS, CELL, VIDEO_CHANNELS, Canvas, ClipShape, frames_in


class Latents(NamedTuple):
    """A clip's normalised video and audio latents. Noise and velocities have the same form."""

    video: Tensor  # [1, 24, T, h, w]
    audio: Tensor  # [1, 32, 2, A]

    @classmethod
    def empty(cls, shape: ClipShape) -> "Latents":
        return cls(torch.zeros(shape.video_latent), torch.zeros(shape.audio_latent))

    def to(self, device: torch.device | str) -> "Latents":
        return Latents(*(stream.to(device, torch.float32) for stream in self))

    def clip_shape(self) -> ClipShape:
        """Returns the canvas and length that these latents stand for. Refuses latents that are not H3's."""
        video, audio = self.video.shape, self.audio.shape
        if (len(video), len(audio)) != (5, 4) or (video[1], audio[1]) != (VIDEO_CHANNELS, AUDIO_CHANNELS):
            raise H3Error(
                f"These are not H3 latents: their shapes are {list(video)} and {list(audio)}, "
                f"where H3 has [1, {VIDEO_CHANNELS}, T, h, w] and [1, {AUDIO_CHANNELS}, 2, A]."
            )
        if video[0] != 1:
            raise H3Error(f"The latent is a batch of {video[0]} clips. H3 makes one at a time: queue each.")
        shape = ClipShape(Canvas(video[4] * CELL, video[3] * CELL), frames_in(video[2]))
        if audio != shape.audio_latent:
            raise H3Error(
                f"The sound latent is {list(audio)}, but {shape.frames} frames need "
                f"{list(shape.audio_latent)}. Take both streams from the same clip."
            )
        return shape


@dataclass(frozen=True, eq=False)
class Condition:
    """Encoded media that the DiT sees at every step, and that is never denoised."""

    video: Tensor | None = None  # [1, 24, T, h, w]
    audio: Tensor | None = None  # [1, 32, 2, A]
    frame: int | None = None  # the clip's frame that it is anchored to; a reference has none
