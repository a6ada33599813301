"""ComfyUI's conventions for calling an H3 network, which our network and our sampler both follow."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_sampling
import torch
from torch import Tensor

from ...h3.diffusion.latents import Condition
from ...h3.diffusion.packing import CONDITION_TIMESTEP, audio_from_rows, audio_rows, video_from_rows, video_rows
from ...h3.diffusion.schedule import Shifts, Sigmas
from ...h3.diffusion.step_heads import Stride
from .data import to_conditions

_TIMESTEP_SCALE = 1000
SHIFT_OPTIONS = ("minimax_h3_sigma_shift_video", "minimax_h3_sigma_shift_audio")
MASK_ARGUMENTS = "denoise_mask", "audio_denoise_mask"
# The stock network turns a shift of 0 into NaN, as it does this one at σ = 1.
_CLEAN_SHIFT = 1e-12
_HIGHEST_TIMESTEP_WITH_CLEAN_SOUND = 999.999


def read_sigmas(timestep: Tensor, options: Mapping[str, Any], default: Shifts) -> Sigmas:
    """Returns both noise levels from ComfyUI's timestep, which is the video's. The shifts give the sound's."""
    video = float(timestep.flatten()[0]) / _TIMESTEP_SCALE
    video_shift, audio_shift = _read_shifts(options, default)
    return Sigmas(video, audio_shift * video / (audio_shift * video + video_shift * (1 - video)))


def read_stride(sigmas: Sigmas, options: Mapping[str, Any], default: Shifts) -> Stride | None:
    """Returns the sampling step that starts at `sigmas`, or None if the sampler does not tell its schedule."""
    if (schedule := options.get("sample_sigmas")) is None:
        return None
    return Stride.at(sigmas.video, schedule.tolist(), _read_shifts(options, default))


def _read_shifts(options: Mapping[str, Any], default: Shifts) -> Shifts:
    return Shifts(*(options.get(name, shift) for name, shift in zip(SHIFT_OPTIONS, default, strict=True)))


class _ShiftedSchedule(comfy.model_sampling.ModelSamplingAV, comfy.model_sampling.CONST):
    """A MODEL's `model_sampling` object, which holds shifts of our choosing."""


def set_shifts(model: Any, shifts: Shifts) -> None:
    """Sets a MODEL's shifts: samplers read them from `model_sampling`, and the network from its options."""
    sampling = _ShiftedSchedule(model.model.model_config)
    sampling.set_parameters(shift=shifts.video, audio_shift=shifts.audio)
    sampling.set_noise_scale(getattr(model.get_model_object("model_sampling"), "noise_scale", 1.0))
    model.add_object_patch("model_sampling", sampling)
    model.model_options["transformer_options"].update(zip(SHIFT_OPTIONS, shifts, strict=True))


def holding_sound(network: Any, x: Any, timestep: Tensor, context: Tensor, options: Any, **extra: Any) -> Any:
    """Keeps the audio fixed on an older ComfyUI H3 network that has no masks, by giving it a shift of 0."""
    timestep = timestep.clamp(max=_HIGHEST_TIMESTEP_WITH_CLEAN_SOUND)
    return network(x, timestep, context, {**options, SHIFT_OPTIONS[1]: _CLEAN_SHIFT}, **extra)


class Carried(NamedTuple):
    """The rescaling of the audio latent that lets ComfyUI's samplers step it on the video's schedule.

    The factor is σv / σa.
    """

    scale: float  # the ratio of the two shifts
    sigmas: Sigmas

    @property
    def factor(self) -> float:
        return self.scale - (self.scale - 1) * self.sigmas.video

    def slope(self, audio: Tensor, own_slope: Tensor) -> Tensor:
        """Converts the audio's velocity to the rescaled form that ComfyUI's samplers step on the video's σ."""
        return (1 - self.scale) * audio + (1 + (self.scale - 1) * self.sigmas.audio) * own_slope

    def own_slope(self, audio: Tensor, slope: Tensor) -> Tensor:
        return (slope - (1 - self.scale) * audio) / (1 + (self.scale - 1) * self.sigmas.audio)


def condition_strengths(payload: Mapping[str, Any]) -> tuple[float, float]:
    """Returns the fractions of a condition's picture and of its sound that are signal, and not noise."""
    return payload.get("visual_cond_noise_aug", CONDITION_TIMESTEP), payload.get("audio_cond_noise_aug", 1.0)


def noised_conditions(payload: Mapping[str, Any]) -> list[Condition]:
    """Returns the conditions that the stock network would read, with the trace of noise that it would add."""
    conditions = to_conditions(payload, prefix="")
    videos, audios = (iter(payload.get(name, ())) for name in ("cond_video_latents", "cond_audio_latents"))
    seed = payload.get("seed") or 0
    picture, sound = condition_strengths(payload)
    for index, condition in enumerate(conditions):
        video, audio = condition.video, condition.audio
        if video is not None:
            video = next(videos, video).to("cpu", torch.float32)
            video = torch.lerp(_host_noise(video, seed), video, min(picture, 1))
        if audio is not None:
            audio = next(audios, audio).to("cpu", torch.float32)
            audio = torch.lerp(audio_from_rows(_noise_rows(audio_rows(audio), seed + 1)), audio, min(sound, 1))
        conditions[index] = Condition(video, audio, condition.frame)
    return conditions


def remove_host_noise(condition: Condition, seed: int) -> Condition:
    """Subtracts the noise that ComfyUI will add to a condition, so that the network sees it exactly."""
    if condition.video is None:
        return condition
    trace = (1 - CONDITION_TIMESTEP) * _host_noise(condition.video, seed)
    return replace(condition, video=(condition.video - trace) / CONDITION_TIMESTEP)


def _host_noise(latent: Tensor, seed: int) -> Tensor:
    return video_from_rows(_noise_rows(video_rows(latent), seed), latent.shape)


def _noise_rows(like: Tensor, seed: int) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator("cpu").manual_seed(seed % 2**64), device="cpu")
