"""The pair of latents that H3 denoises, the conditions that steer it, and the masks that keep parts of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.reporting import H3Error
from .geometry import AUDIO_CHANNELS, CELL, PATCH, VIDEO_CHANNELS, Canvas, ClipShape, frames_in

_SOFT_LEVELS = 32  # of a mask: each distinct value adds a timestep to every block's modulation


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
    small: Tensor | None = None  # the same picture, for the steps at low resolution
    # Of a reference of H3-Image's, which each seed samples anew. It is [4, 24, 1, h, w]: the mean and the
    # deviation, and then the two that normalise a sample.
    posterior: Tensor | None = None

    @classmethod
    def sampled(cls, posterior: Tensor, noise: Tensor | float) -> "Condition":
        """Builds a reference picture's latent by sampling the VAE's posterior.

        The sample is rounded to float16, and cut to whole patches.
        """
        mean, deviation, centre, scale = posterior.to("cpu").split(1)
        latent = ((mean + deviation * noise).half().float() - centre) / scale
        height, width = (side - side % PATCH for side in latent.shape[-2:])
        return cls(latent[..., :height, :width].contiguous(), posterior=posterior)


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
        """Rounds denoising masks up to what the model can follow: one value a token, out of a few levels."""
        video, audio = (None if mask is None else _checked(mask) for mask in self)
        if video is not None:
            video = _row_maxima(video).repeat_interleave(PATCH, -2).repeat_interleave(PATCH, -1)
        return Masks(_stepped(video), _stepped(audio))

    def of_rows(self) -> "Masks":
        """Flattens the denoising masks to a value for each token, in their packed order, on the CPU."""
        video, audio = (None if mask is None else mask[:1, :1].to("cpu", torch.float32) for mask in self)
        if video is not None:
            video = _row_maxima(video).flatten()
        return Masks(video, None if audio is None else audio.flatten())


NO_MASKS = Masks()


def _row_maxima(video: Tensor) -> Tensor:
    return F.max_pool3d(video, (1, PATCH, PATCH), ceil_mode=True)


def _stepped(mask: Tensor | None) -> Tensor | None:
    """Rounds a denoising mask up to a few allowed values. One that then generates everything is None."""
    if mask is None:
        return None
    mask = (mask * _SOFT_LEVELS - 1e-3).ceil().abs() / _SOFT_LEVELS
    return None if (mask == 1).all() else mask


def _checked(mask: Tensor) -> Tensor:
    if not mask.isfinite().all():
        raise H3Error("The mask holds NaN or infinity. Make it again.")
    return mask.to("cpu", torch.float32).amax(1, keepdim=True).clamp(0, 1)


def conditions_to_tensors(conditions: Sequence[Condition]) -> dict[str, Tensor]:
    """Flattens conditions into named tensors, for a file or another process."""
    tensors = {"frames": torch.tensor([-1 if each.frame is None else each.frame for each in conditions]).long()}
    for index, condition in enumerate(conditions):
        streams = {f"{index}.video": condition.video, f"{index}.audio": condition.audio}
        streams |= {f"{index}.small": condition.small, f"{index}.posterior": condition.posterior}
        tensors |= {name: latent for name, latent in streams.items() if latent is not None}
    return tensors


def conditions_from_tensors(tensors: Mapping[str, Tensor]) -> list[Condition]:
    conditions = []
    for index, frame in enumerate(tensors["frames"].tolist()):
        streams = {name: tensors.get(f"{index}.{name}") for name in ("video", "audio", "small", "posterior")}
        conditions.append(Condition(frame=None if frame < 0 else frame, **streams))
    return conditions
