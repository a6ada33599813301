"""Masks: which parts of a clip are made, and which are kept. A row with the value m runs at m times its σ."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.errors import H3Error
from .geometry import PATCH
from .latents import Latents

SOFT_LEVELS = 32  # each distinct value adds a timestep to every block's modulation


class Masks(NamedTuple):
    """The denoising masks of the video and the audio: 1 generates, 0 keeps, and None generates it all."""

    video: Tensor | None = None  # [1, 1, T, h, w]
    audio: Tensor | None = None  # [1, 1, 2, A]

    @classmethod
    def holding_sound(cls, latents: Latents) -> "Masks":
        return cls(None, torch.zeros(1, 1, *latents.audio.shape[2:]))

    @property
    def holds_only_sound(self) -> bool:
        return self.video is None and self.audio is not None and not self.audio.any()

    def widened(self) -> "Masks":
        """Rounds the masks up to what the model can follow: one value for each row, out of a few levels."""
        video, audio = (None if mask is None else _checked(mask) for mask in self)
        if video is not None:
            video = row_maxima(video).repeat_interleave(PATCH, -2).repeat_interleave(PATCH, -1)
        stepped = (
            None if mask is None else (mask * SOFT_LEVELS - 1e-3).ceil().abs() / SOFT_LEVELS
            for mask in (video, audio)
        )
        return Masks(*(None if mask is None or bool((mask == 1).all()) else mask for mask in stepped))

    def of_rows(self) -> "Masks":
        """Returns the masks as a value for each of the clip's rows, in their packed order, on the CPU."""
        video, audio = (None if mask is None else mask[:1, :1].to("cpu", torch.float32) for mask in self)
        return Masks(
            None if video is None else row_maxima(video).flatten(), None if audio is None else audio.flatten()
        )


NO_MASKS = Masks()


def row_maxima(video: Tensor) -> Tensor:
    return F.max_pool3d(video, (1, PATCH, PATCH), ceil_mode=True)


def _checked(mask: Tensor) -> Tensor:
    if not mask.isfinite().all():
        raise H3Error("The mask holds NaN or infinity. Make it again.")
    return mask.to("cpu", torch.float32).amax(1, keepdim=True).clamp(0, 1)
