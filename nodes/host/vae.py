"""Our VAEs as the host's."""

import logging
import math
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import torch
from comfy.cli_args import args
from torch import Tensor

from ...h3.base.errors import H3Error
from ...h3.diffusion.geometry import (
    AUDIO_CHANNELS,
    CELL,
    GROUP_FRAMES,
    GROUP_LATENTS,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    VIDEO_CHANNELS,
    frames_in,
)
from ...h3.models.working_memory import audio_bytes, video_decode_bytes, video_encode_bytes
from ...h3.pipeline.decoding import decode_frames
from ...h3.weights.parts import AudioVaePart, VideoVaePart
from .watching import stop_if_cancelled


class _HostedVae(comfy.sd.VAE):
    """The host has no way to hand it a network, so we fill in an empty one."""

    def __init__(self, network: Any) -> None:
        def is_wanted(record: logging.LogRecord) -> bool:
            return "No VAE weights" not in str(record.msg)

        logging.getLogger().addFilter(is_wanted)
        try:
            super().__init__(sd={})
        finally:
            logging.getLogger().removeFilter(is_wanted)
        for half in network.encoder, network.decoder:
            half.register_forward_pre_hook(stop_if_cancelled)
        self.first_stage_model: Any = network
        self.device = comfy.model_management.vae_device()
        self.output_device = comfy.model_management.intermediate_device()
        self.vae_dtype = torch.float32
        self.disable_offload = self.handles_tiling = True
        self.patcher = comfy.model_patcher.ModelPatcher(
            network, load_device=self.device, offload_device=comfy.model_management.vae_offload_device()
        )

    def _ready(self, working_bytes: int) -> Any:
        # Whole, because every tile uses every weight.
        comfy.model_management.load_models_gpu(
            [self.patcher], memory_required=working_bytes, force_full_load=True
        )
        if self.patcher.loaded_size() < self.patcher.model_size():  # --novram overrules that
            self.patcher.partially_load(self.device, math.inf)
        return self.first_stage_model

    def encode_tiled(self, pixels: Tensor, *_: object, **__: object) -> Tensor:
        """Tiles are part of the model, so the caller's sizes cannot be used."""
        return self.encode(pixels)

    def decode_tiled(self, latent: Tensor, *_: object, **__: object) -> Tensor:
        return self.decode(latent)


class HostedVideoVae(_HostedVae):
    def __init__(self, part: VideoVaePart) -> None:
        precise_as = torch.device("cpu") if args.fp32_vae else comfy.model_management.vae_device()
        super().__init__(part.load(precise_as, place_on=comfy.model_management.vae_offload_device()))
        self.latent_channels, self.latent_dim = VIDEO_CHANNELS, 3
        self.upscale_ratio = (frames_in, CELL, CELL)
        self.downscale_ratio = (_latents_in, CELL, CELL)

    def encode(self, pixels: Tensor) -> Tensor:
        """[frames, height, width, channels] to [1, 24, T, h, w]."""
        frames = self.vae_encode_crop_pixels(pixels)
        network = self._ready(video_encode_bytes(self.first_stage_model.config.encoder, len(frames)))
        return network.encode(frames, self.device).to(self.output_device)

    def decode_window(self, latent: Tensor) -> Tensor:
        decoder = self.first_stage_model.decoder
        height, width = (side * CELL for side in latent.shape[-2:])
        network = self._ready(video_decode_bytes(decoder.config, height, width, decoder.dtype.itemsize))
        return network.decode_window(latent.to(self.device))

    def decode(self, latent: Tensor, vae_options: object = None) -> Tensor:
        """[batch, 24, T, h, w] to [batch, frames, height, width, 3]."""
        batch, _, length, height, width = latent.shape
        pixels = torch.empty(
            batch, frames_in(length), height * CELL, width * CELL, 3, device=self.output_device
        )
        for clip, clip_latent in zip(pixels, latent.split(1), strict=True):
            for index, frame in enumerate(decode_frames(self.decode_window, clip_latent)):
                clip[index] = frame
        return pixels


class HostedAudioVae(_HostedVae):
    def __init__(self, part: AudioVaePart) -> None:
        super().__init__(part.load(comfy.model_management.vae_offload_device()))
        self.latent_channels, self.latent_dim, self.output_channels = AUDIO_CHANNELS, 2, 2
        self.upscale_ratio = self.downscale_ratio = SAMPLES_PER_LATENT
        self.audio_sample_rate = SAMPLE_RATE

    def encode(self, sound: Tensor) -> Tensor:
        """[batch, samples, 1 or 2] to [batch, 32, 2, A]."""
        if sound.shape[-1] > 2:
            raise H3Error(
                f"The sound has {sound.shape[-1]} channels, and H3's audio VAE takes two. Mix it down."
            )
        network = self._ready(
            audio_bytes(self.first_stage_model.config, sound.shape[1] // SAMPLES_PER_LATENT + 1)
        )
        latents = [network.encode(clip.T.expand(2, -1).to(self.device)) for clip in sound]
        return torch.cat(latents).to(self.output_device)

    def decode(self, latent: Tensor, vae_options: object = None) -> Tensor:
        """[batch, 32, 2, A] to [batch, samples, 2]."""
        network = self._ready(audio_bytes(self.first_stage_model.config, latent.shape[-1]))
        return torch.stack([network.decode(clip.to(self.device)).T for clip in latent.split(1)]).to(
            self.output_device
        )


def _latents_in(frames: int) -> int:
    return 1 if frames == 1 else -(-frames // GROUP_FRAMES) * GROUP_LATENTS - 3
