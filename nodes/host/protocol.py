"""How the host talks to an H3 network. Our network answers in these terms, and our sampler asks in them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...h3.diffusion.latents import Condition
from ...h3.diffusion.packing import CONDITION_TIMESTEP, video_from_rows, video_rows
from ...h3.diffusion.schedule import Shifts, Sigmas

_TIMESTEP_SCALE = 1000
SHIFT_OPTIONS = ("minimax_h3_sigma_shift_video", "minimax_h3_sigma_shift_audio")
# Clean sound has a shift of 0, which the stock network turns into NaN, as it does this shift at σ = 1.
_CLEAN_SHIFT = 1e-12
_HIGHEST_SIGMA_WITH_CLEAN_SOUND = 0.999999


def read_sigmas(timestep: Tensor, options: Mapping[str, Any], default: Shifts) -> Sigmas:
    """Both noise levels. The host sends the video's alone; the sound's follows from the two shifts."""
    video = float(timestep.flatten()[0]) / _TIMESTEP_SCALE
    video_shift, audio_shift = (
        options.get(name, shift) for name, shift in zip(SHIFT_OPTIONS, default, strict=True)
    )
    if audio_shift <= _CLEAN_SHIFT:
        return Sigmas(video, 0)
    return Sigmas(video, audio_shift * video / (audio_shift * video + video_shift * (1 - video)))


def write_sigmas(sigmas: Sigmas) -> tuple[Tensor, dict[str, float]]:
    """A timestep and options that mean these two levels, whatever schedules they came from."""
    video, audio = sigmas
    if audio == 0:
        video, shift = min(video, _HIGHEST_SIGMA_WITH_CLEAN_SOUND), _CLEAN_SHIFT
    else:
        shift = 1 if audio == video else audio * (1 - video) / (video * (1 - audio))
    return torch.tensor([video * _TIMESTEP_SCALE]), dict(zip(SHIFT_OPTIONS, (1, shift), strict=True))


def add_host_noise(condition: Condition, seed: int) -> Condition:
    """The trace of noise that the stock network adds to each visual condition by itself."""
    if condition.video is None:
        return condition
    clean = condition.video.to("cpu", torch.float32)
    return replace(condition, video=torch.lerp(_host_noise(clean, seed), clean, CONDITION_TIMESTEP))


def remove_host_noise(condition: Condition, seed: int) -> Condition:
    """What to hand over so that, after `add_host_noise`, the network sees exactly this condition."""
    if condition.video is None:
        return condition
    trace = (1 - CONDITION_TIMESTEP) * _host_noise(condition.video, seed)
    return replace(condition, video=(condition.video - trace) / CONDITION_TIMESTEP)


def _host_noise(latent: Tensor, seed: int) -> Tensor:
    rows = torch.randn(
        video_rows(latent).shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu"
    )
    return video_from_rows(rows, latent.shape)
