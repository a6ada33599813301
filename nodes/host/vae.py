"""Our two VAEs, wrapped as ComfyUI VAE objects, and any such object as the core's functions."""

import copy
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import torch
from comfy.cli_args import args
from torch import Tensor

from ...h3.base.devices import current_device
from ...h3.base.reporting import H3Error, Note, no_notes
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
from ...h3.media.film import Film
from ...h3.media.sound import resampled
from ...h3.models.runtime import Attend, torch_attention
from ...h3.models.vae.video_decoder import FRAMES_PER_CELL
from ...h3.models.vae.video_encoder import encode_in_range, encoding_dtype
from ...h3.models.working_memory import audio_bytes, latent_decode_bytes, video_encode_bytes
from ...h3.pipeline.deliver.decoder import Decoder
from ...h3.pipeline.deliver.decoding import ClipDecoder, DecodeFrames, DecodeSound, decode_frames
from ...h3.pipeline.deliver.playback import Playback
from ...h3.pipeline.encode.media import Vaes
from ...h3.pipeline.sample.preview import fit_colours
from ...h3.pipeline.vaes import decoder_attention, was_approximate
from ...h3.weights.demo import is_demo
from ...h3.weights.detection import check_family
from ...h3.weights.parts import AudioVaePart, VideoVaePart
from .data import FilmStream
from .upscaling import run_upscaler
from .watching import log, progress_bar, stop_if_cancelled

_KINDS = {"vae": "video", "audio_vae": "audio"}  # by the name of a node's socket


class _HostedVae(comfy.sd.VAE):
    """A ComfyUI VAE around one of our networks. It cannot be handed a network, so we fill in an empty one."""

    def __init__(self, network: Any, part: VideoVaePart | AudioVaePart) -> None:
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
        self.patcher.cached_patcher_init = (_load_patcher, (type(self), part))  # a copy for another card

    def clone(self) -> "_HostedVae":
        """Copies the VAE. ComfyUI's own method would give a plain VAE, which cannot drive our network."""
        twin = copy.copy(self)
        twin.patcher = self.patcher.clone()
        return twin

    @contextmanager
    def _ready(self, working_bytes: int) -> Iterator[Any]:
        # Whole, because every tile uses every weight.
        comfy.model_management.load_models_gpu(
            [self.patcher], memory_required=working_bytes, force_full_load=True
        )
        if self.patcher.loaded_size() < self.patcher.model_size():  # --novram overrules that
            self.patcher.partially_load(self.device, math.inf)
        with current_device(self.device):  # kernels launch on the current card, which may be another
            yield self.first_stage_model

    def encode_tiled(self, pixel_samples: Tensor, *_: object, **__: object) -> Tensor:
        """Encodes as `encode` does. Tiles are part of the model, so the caller's sizes cannot be used."""
        return self.encode(pixel_samples)

    def decode_tiled(self, samples: Tensor, *_: object, **__: object) -> Tensor:
        return self.decode(samples)


class HostedVideoVae(_HostedVae):
    def __init__(self, part: VideoVaePart) -> None:
        precise_as = torch.device("cpu") if args.fp32_vae else comfy.model_management.vae_device()
        network = part.load(precise_as, place_on=comfy.model_management.vae_offload_device())
        super().__init__(network, part)
        self._part, self.is_demo = part, is_demo(part.weights.path)
        self.is_image = part.config.decoder.is_image
        if part.config.decoder.is_sol:  # one call of it is the whole clip
            for block in network.decoder.transformer_blocks:
                block.register_forward_pre_hook(stop_if_cancelled)
        self.latent_channels, self.latent_dim = VIDEO_CHANNELS, 3
        self.upscale_ratio = (frames_in, CELL, CELL)
        self.downscale_ratio = (_latents_in, CELL, CELL)
        self.upscale_index_formula = self.downscale_index_formula = (FRAMES_PER_CELL, CELL, CELL)
        config, own = part.config, network.decoder.dtype
        self.memory_used_encode = lambda shape, dtype=None: video_encode_bytes(
            config.encoder, shape[2], self._encoding_dtype(shape[2])
        )
        self.memory_used_decode = lambda shape, dtype=None: latent_decode_bytes(config.decoder, shape, own, own)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        """Encodes [frames, height, width, channels] to [1, 24, T, h, w]. A batch of clips gives a batch."""
        if pixel_samples.ndim == 5:
            return torch.cat([self.encode(clip) for clip in pixel_samples])
        if self.is_image and len(pixel_samples) > 1:  # a batch of pictures, and not a clip
            return self.encode(pixel_samples[:, None])
        frames = self.vae_encode_crop_pixels(pixel_samples)
        return encode_in_range(partial(self._encode_in, frames), self._encoding_dtype(len(frames)), log)

    @cached_property
    def preview_colours(self) -> Tensor:
        """The matrix from a latent cell of this VAE's to its colour."""
        return fit_colours(self.encode)

    def encode_posterior(self, picture: Tensor) -> Tensor:
        with self._ready(video_encode_bytes(self._part.config.encoder, 1)) as network:
            return network.encode_posterior(picture, self.device)

    def _encoding_dtype(self, frames: int) -> torch.dtype:
        return torch.float32 if args.fp32_vae else encoding_dtype(self.device, frames)

    def _encode_in(self, frames: Tensor, dtype: torch.dtype) -> Tensor:
        with self._ready(video_encode_bytes(self._part.config.encoder, len(frames), dtype)) as network:
            return network.encode(frames, self.device, dtype).to(self.output_device)

    def window_decoder(self, film: Film | None = None, note: Note = log) -> DecodeFrames:
        """Returns the function that decodes a window of video latents.

        Its attention can be int8 only for a `film` that says it was sampled approximately.
        """
        return self._decoder(film, note).frames()

    def _decoder(self, film: Film | None, note: Note) -> Decoder:
        dtype = self.first_stage_model.decoder.dtype

        @cache
        def attention() -> Attend:
            if film is None or not was_approximate(film):
                return torch_attention
            return decoder_attention(self._part, self.device, dtype, note)

        return Decoder(self._part.config.decoder, self.device, dtype, self._ready, attention, note)

    def decode(self, samples_in: Tensor, vae_options: object = None) -> Tensor:
        """Decodes [batch, 24, T, h, w] to [batch, frames, height, width, 3]. A 4D latent holds pictures."""
        latent = samples_in[:, :, None] if samples_in.ndim == 4 else samples_in
        if latent.ndim != 5 or latent.shape[1] != VIDEO_CHANNELS:
            raise H3Error(
                f"A latent of shape {list(samples_in.shape)} is not H3's video, which has {VIDEO_CHANNELS} "
                "channels. Decode sound with the audio VAE, and another model's latent with its own."
            )
        if latent.shape[2] > 1:
            check_vae_family(self, is_picture=False)
        if isinstance(samples_in, FilmStream):
            images = Playback(samples_in.film).images(self.window_decoder(samples_in.film), note=log)
            return images[None].to(self.output_device, self.vae_output_dtype())
        batch, _, length, height, width = latent.shape
        shape = batch, frames_in(length), height * CELL, width * CELL, 3
        pixels = torch.empty(shape, device=self.output_device, dtype=self.vae_output_dtype())
        for clip, clip_latent in zip(pixels, latent.split(1), strict=True):
            for index, frame in enumerate(self._frames(clip_latent)):
                clip[index] = frame
        return pixels

    def _frames(self, latent: Tensor) -> Iterator[Tensor]:
        if latent.shape[2] > 1:
            return decode_frames(self.window_decoder(), latent)
        return iter([self._decoder(None, log).still(latent).clamp(0, 1)])


class HostedAudioVae(_HostedVae):
    def __init__(self, part: AudioVaePart) -> None:
        super().__init__(part.load(comfy.model_management.vae_offload_device()), part)
        self.latent_channels, self.latent_dim, self.output_channels = AUDIO_CHANNELS, 2, 2
        self.upscale_ratio = self.downscale_ratio = SAMPLES_PER_LATENT
        self.audio_sample_rate = SAMPLE_RATE
        config = part.config
        self.memory_used_encode = lambda shape, dtype=None: audio_bytes(
            config, shape[2] // SAMPLES_PER_LATENT + 1
        )
        self.memory_used_decode = lambda shape, dtype=None: audio_bytes(config, shape[-1])

    def encode(self, pixel_samples: Tensor) -> Tensor:
        """Encodes sound [batch, samples, 1 or 2] to [batch, 32, 2, A]. The argument has ComfyUI's name."""
        sound = pixel_samples.movedim(-1, 1)
        if sound.shape[1] > 2:
            raise H3Error(
                f"The sound has {sound.shape[1]} channels, and H3's audio VAE takes two. Mix it down."
            )
        with self._ready(self.memory_used_encode(sound.shape)) as network:
            latents = [network.encode(clip.expand(2, -1).to(self.device, torch.float32)) for clip in sound]
        return torch.cat(latents).to(self.output_device)

    def decode(self, samples_in: Tensor, vae_options: object = None) -> Tensor:
        """Decodes audio latents [batch, 32, 2, A] to stereo sound [batch, samples, 2]."""
        if samples_in.shape[1:-1] != (AUDIO_CHANNELS, 2):
            raise H3Error(f"A latent of shape {list(samples_in.shape)} is not H3's sound. Use the video VAE.")
        if isinstance(samples_in, FilmStream):
            played = Playback(samples_in.film)
            sound = played.sound(played.own_sound(sound_decoder(self), log)).numpy()
            # ComfyUI's node labels whatever it gets with the VAE's rate.
            if played.sample_rate != SAMPLE_RATE:
                log("VAE Decode Audio gives 32 kHz. For your sound at its own rate, use H3 Decode's audio.")
            sound = resampled(sound, played.sample_rate, SAMPLE_RATE)
            return torch.from_numpy(sound).T[None].to(self.output_device)
        with self._ready(self.memory_used_decode(samples_in.shape)) as network:
            sounds = [network.decode(clip.to(self.device, torch.float32)).T for clip in samples_in.split(1)]
        return torch.stack(sounds).to(self.output_device)


def _load_patcher(kind: Any, part: VideoVaePart | AudioVaePart, disable_dynamic: bool = False) -> Any:
    return kind(part).patcher


def _latents_in(frames: int) -> int:
    return 1 if frames == 1 else -(-frames // GROUP_FRAMES) * GROUP_LATENTS - 3


def check_vaes(**vaes: Any) -> None:
    """Refuses each VAE, ours or stock, that is not the one of H3's two that its input's name asks for."""
    sockets = {(VIDEO_CHANNELS, CELL): "vae", (AUDIO_CHANNELS, SAMPLES_PER_LATENT): "audio_vae"}
    for name, vae in vaes.items():
        found = sockets.get((vae.latent_channels, vae.spacial_compression_decode()))
        if found is None:
            raise H3Error(f"The input {name} has another model's VAE. Connect H3's {_KINDS[name]} VAE.")
        check_not_swapped(name, found)


def check_not_swapped(name: str, found: str) -> None:
    """Refuses the VAE at the input `name` if it belongs at another, `found`."""
    if found != name:
        raise H3Error(
            f"The input {name} has H3's {_KINDS[found]} VAE. Connect the {_KINDS[name]} VAE: the two may be "
            "swapped."
        )


def _is_image_vae(vae: Any) -> bool:
    if isinstance(vae, HostedVideoVae):
        return vae.is_image
    return type(getattr(vae, "first_stage_model", None)).__name__ == "MiniMaxH3ImageVAE"


def check_vae_family(vae: Any, is_picture: bool) -> None:
    """Refuses H3-Image's VAE for a clip, and H3's for a picture."""
    check_family("The input vae", _is_image_vae(vae), is_picture)


def _posterior_of(vae: Any, levels: Tensor) -> Tensor:
    """Encodes a reference picture to the VAE's posterior, for H3-Image.

    A stock VAE gives only one normalised sample, which then stays.
    """
    if isinstance(vae, HostedVideoVae):
        return vae.encode_posterior(levels)
    latent = vae.encode(levels / 255).float()
    return torch.cat([latent, *(torch.full_like(latent, value) for value in (0, 0, 1))])


def as_vaes(vae: Any, audio_vae: Any) -> Vaes:
    """Wraps two VAEs as the functions that ready a shot for sampling."""
    # Ours takes 8-bit frames as they are, in a quarter of the memory.
    encode_frames = vae.encode if isinstance(vae, HostedVideoVae) else lambda levels: vae.encode(levels / 255)
    return Vaes(
        partial(_posterior_of, vae) if _is_image_vae(vae) else encode_frames,
        lambda samples: audio_vae.encode(samples.T[None]),
        frame_decoder(vae, note=log),
        lambda _: progress_bar(),
        run_upscaler,
    )


def frame_decoder(vae: Any, film: Film | None = None, note: Note = no_notes) -> DecodeFrames:
    """Wraps a VAE as a decoder of windows. A stock one clamps before we blend, which alters clipped pixels."""
    if film is not None:
        check_vae_family(vae, film.is_picture)
    if isinstance(vae, HostedVideoVae):
        return vae.window_decoder(film, note)
    if _is_image_vae(vae):
        return ClipDecoder(lambda latent: iter(vae.decode(latent).float()))
    return lambda latent: vae.decode(latent)[0].float()


def sound_decoder(vae: Any) -> DecodeSound:
    return lambda latent: vae.decode(latent)[0].T
