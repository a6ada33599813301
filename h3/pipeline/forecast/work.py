"""Describes each piece of a render's work, alike for the render that times it and the forecast that adds it."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ...base.identity import digest
from ...diffusion.geometry import (
    CELL,
    Canvas,
)
from ...diffusion.schedule import HINTED, INT8, SPARSE, VSA, Sigmas
from ...models import flops
from ...models.dit.network import DiTConfig
from ...weights.parts import AudioVaePart, DiTPart, VideoVaePart
from ...weights.upscaler import UpscalerPart
from ..sample.denoiser import Job
from ..sample.fast_paths import FastPaths, Setup, runs_int8
from .timings import Work

# What a FLOP costs beside one in 16 bits. These only lead from a timed size or attention to another, and the
# first render with that one replaces them.
_INT8_COST = 0.5
_ATTENTION_COSTS = {INT8: _INT8_COST, HINTED: _INT8_COST, SPARSE: 0.2, VSA: 0.2}
_READ_TOKENS = 2048  # reading the text encoder's weights takes about as long as so many tokens


@dataclass(frozen=True)
class Steps:
    """The sampling steps of one job on one model."""

    config: DiTConfig
    setup: Setup
    paths: FastPaths
    job: Job
    devices: int = 1  # that share each step
    patches: tuple[str, ...] = ()  # of a host's model, that change its speed

    @cached_property
    def _schedule(self) -> list[Sigmas]:
        return self.job.sampler.schedule()

    @cached_property
    def _network(self) -> str:
        setup = self.setup
        return _named("step", self.config, str(setup.format), setup.dtype, setup.is_ours, self.devices)

    def work(self, step: int) -> Work:
        """Describes the step of this number, counted from 0. Its FLOPs are those of exact attention."""
        setup, sampler = self.setup, self.job.sampler
        attention = self.paths.attention_at(self._schedule[step])
        in_linears, in_attention = flops.dit_flops(self.config, self.job.rows)
        amount = in_linears * (_INT8_COST if runs_int8(setup) else 1)
        amount += in_attention * _ATTENTION_COSTS.get(attention, 1)
        options = {
            "LoRAs": setup.has_loras,
            "merged": self.paths.merges_loras,
            "low memory": sampler.low_memory,
        }
        mode = ", ".join([attention, *(name for name in options if options[name]), *self.patches])
        return Work(self._network, in_linears + in_attention, amount, mode, is_step=True)

    def all_work(self, lora_weights: int) -> list[Work]:
        """Describes every step, with the FLOPs of LoRAs that have so many weights, and of the text refiner."""
        loras = 0 if self.paths.merges_loras else 2 * self.job.rows * lora_weights
        steps = [self.work(step) for step in range(self.job.first, self.job.last)]
        steps = [step._replace(flops=step.flops + loras) for step in steps]
        refiner = flops.refiner_flops(self.config, len(self.job.text.tags))
        return [steps[0]._replace(flops=steps[0].flops + refiner), *steps[1:]]


def loading_work(part: DiTPart, merges_loras: bool) -> Work:
    network = _named("loading", part.config, str(part.weights.format("blocks.0.mlp.fc1.weight")))
    return Work(network, 0, 1, "merged" if merges_loras else "")


def text_work(width: int, tokens: int, text_flops: int) -> Work:
    """Describes one read of the text encoder, for a group of prompts with so many tokens in all."""
    return Work(_named("text", width), text_flops, _READ_TOKENS + tokens)


def encoding_work(part: VideoVaePart, frames: int, size: tuple[int, int], dtype: torch.dtype) -> Work:
    """Describes encoding so many frames of this height and width."""
    count = flops.video_encode_flops(part.config.encoder, frames, *size, dtype)
    return Work(_named("encoding", part.config.encoder, dtype), count, count)


def upscaling_work(part: UpscalerPart, latents: int, source: Canvas, target: Canvas) -> Work:
    count = flops.upscale_flops(part.config, latents, source, target)
    return Work(_named("upscaling", part.config), count, count)


def decoding_work(part: VideoVaePart, latents: int, canvas: Canvas) -> Work:
    """Describes decoding so many video latents at once: a window, or all that a `ClipDecoder` is given."""
    count = flops.video_decode_flops(part.config.decoder, latents, canvas)
    return Work(_named("decoding", part.config.decoder, part.has_int8_decoder), count, count)


def sound_encoding_work(part: AudioVaePart, latents: int) -> Work:
    count = flops.audio_encode_flops(part.config, latents)
    return Work(_named("sound-encoding", part.config), count, count)


def sound_decoding_work(part: AudioVaePart, latents: int) -> Work:
    count = flops.audio_decode_flops(part.config, latents)
    return Work(_named("sound-decoding", part.config), count, count)


def canvas_of(latent: torch.Tensor) -> Canvas:
    return Canvas(latent.shape[4] * CELL, latent.shape[3] * CELL)


def _named(task: str, *network: object) -> str:
    return f"{task}-{digest(network)[:12]}"
