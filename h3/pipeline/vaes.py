"""Wraps our own VAEs as the functions that encoding and decoding take. Each half loads at its first use."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..base.memory import release_memory
from ..base.reporting import Note, Progress
from ..diffusion.geometry import SAMPLES_PER_LATENT, Canvas, frames_in
from ..diffusion.schedule import HINTED, INT8, SPARSE, VSA
from ..media.film import Film
from ..models.attention.approximate import int8_attention, int8_obstacle
from ..models.runtime import Attend, torch_attention
from ..models.vae.video_encoder import encode_in_range, encoding_dtype
from ..models.working_memory import audio_bytes, video_encode_bytes
from ..weights.parts import AudioVaePart, Half, VideoVaePart
from ..weights.upscaler import UpscalerPart
from .context import Context
from .deliver.decoder import Decoder
from .deliver.decoding import ClipDecoder, DecodeFrames, DecodeSound
from .encode.media import EncodeFrames, EncodeSound, Vaes
from .encode.upscaling import upscale, upscaling_bytes
from .forecast.work import (
    canvas_of,
    decoding_work,
    encoding_work,
    sound_decoding_work,
    sound_encoding_work,
    upscaling_work,
)


def own_vaes(context: Context, video: VideoVaePart, audio: AudioVaePart | None) -> Vaes:
    """Returns the encoding functions of our own VAEs, which prepare a shot's media for sampling."""
    if audio is None:  # H3-Image's
        return Vaes(_posterior_encoder(context, video), _no_sound, frame_decoder(context, video), context.watch)
    encoders = frame_encoder(context, video), sound_encoder(context, audio)
    return Vaes(*encoders, frame_decoder(context, video), context.watch, partial(_upscale, context))


def _upscale(context: Context, part: UpscalerPart, video: Tensor, canvas: Canvas, progress: Progress) -> Tensor:
    if context.networks is not None:
        context.networks.make_room(upscaling_bytes(part, video.shape[2], canvas, context.dtype))
    with context.timings.timing(upscaling_work(part, video.shape[2], canvas_of(video), canvas)):
        return upscale(part, video, canvas, context.device, context.dtype, progress)


def frame_encoder(context: Context, part: VideoVaePart) -> EncodeFrames:
    vae, config = _loader(context, part, without="decoder"), part.config.encoder
    timings = context.timings

    def encode_in(frames: Tensor, dtype: torch.dtype) -> Tensor:
        network = vae(video_encode_bytes(config, len(frames), dtype))
        with timings.timing(encoding_work(part, len(frames), (frames.shape[1], frames.shape[2]), dtype)):
            return network.encode(frames, context.device, dtype)

    def encode(frames: Tensor) -> Tensor:
        dtype = encoding_dtype(context.device, len(frames))
        return encode_in_range(partial(encode_in, frames), dtype, context.note)

    return encode


def _posterior_encoder(context: Context, part: VideoVaePart) -> EncodeFrames:
    vae, working = _loader(context, part, without="decoder"), video_encode_bytes(part.config.encoder, 1)
    return lambda picture: vae(working).encode_posterior(picture, context.device)


def _no_sound(samples: Tensor) -> Tensor:
    raise AssertionError("A picture's shot takes no sound.")


def sound_encoder(context: Context, part: AudioVaePart) -> EncodeSound:
    vae, timings = _loader(context, part, without="decoder"), context.timings

    def encode(samples: Tensor) -> Tensor:
        latents = samples.shape[-1] // SAMPLES_PER_LATENT
        network = vae(audio_bytes(part.config, latents))
        with timings.timing(sound_encoding_work(part, latents)):
            return network.encode(samples.to(context.device)).cpu()

    return encode


def frame_decoder(context: Context, part: VideoVaePart, is_approximate: bool = False) -> DecodeFrames:
    """Gives the video decoder. `is_approximate` is `was_approximate` of the film that it is for."""
    vae, device = _loader(context, part, without="encoder"), context.device
    dtype, timings, begun = part.decoder_dtype(device), context.timings, 0.0

    @cache
    def attention() -> Attend:
        return decoder_attention(part, device, dtype, context.note) if is_approximate else torch_attention

    def ready(working: int) -> AbstractContextManager[Any]:
        nonlocal begun
        network, begun = vae(working), time.perf_counter()  # so that loading is not timed
        return nullcontext(network)

    def decode_window(latent: Tensor) -> Tensor:
        pixels = decode(latent)  # whose check for overflow has waited for a GPU
        timings.record(decoding_work(part, latent.shape[2], canvas_of(latent)), time.perf_counter() - begun)
        return pixels

    def decode_groups(groups: Callable[[Tensor], Iterator[Tensor]], latent: Tensor) -> Iterator[Tensor]:
        seconds, left = 0.0, frames_in(latent.shape[2])
        for pixels in groups(latent):
            seconds, left = seconds + time.perf_counter() - begun, left - len(pixels)
            if left <= 0:  # now, since the caller will not ask for more
                timings.record(decoding_work(part, latent.shape[2], canvas_of(latent)), seconds)
            yield pixels

    decode = Decoder(part.config.decoder, device, dtype, ready, attention, context.note).frames()
    if isinstance(decode, ClipDecoder):
        return ClipDecoder(partial(decode_groups, decode.groups))
    return decode_window


def sound_decoder(context: Context, part: AudioVaePart) -> DecodeSound:
    vae, timings = _loader(context, part, without="encoder"), context.timings

    def decode(latent: Tensor) -> Tensor:
        network = vae(audio_bytes(part.config, latent.shape[-1]))
        with timings.timing(sound_decoding_work(part, latent.shape[-1])):
            return network.decode(latent.to(context.device)).cpu()

    return decode


def _loader(context: Context, part: VideoVaePart | AudioVaePart, without: Half) -> Callable[[int], Any]:
    """Returns a function that gives the VAE on the device, with room for work that takes so many bytes."""

    def load() -> Any:
        release_memory(context.device)
        return part.load(context.device, without=without)

    if (networks := context.networks) is None:
        loaded = cache(load)
        return lambda working: loaded()
    size = cache(lambda: part.size(context.device, without))
    return lambda working: networks.fetch((type(part).__name__, without), part, size() + working, load)


def was_approximate(film: Film) -> bool:
    """Says whether every clip of a film was sampled with approximate attention. One exact clip means no."""
    records = film.clip_settings
    if film.footage is not None:  # whose own stretches were never sampled
        records = [record for record in records if record]
    if "attention" in film.settings:  # an edit of several clips is not among theirs
        records.append(film.settings)
    return bool(records) and all(map(_is_approximate, records))


def decoder_attention(part: VideoVaePart, device: torch.device, dtype: torch.dtype, note: Note) -> Attend:
    """Returns the video decoder's attention for an approximate film: int8 if it can run, else exact."""
    if not part.has_int8_decoder or dtype != torch.float16:
        return torch_attention
    if int8_obstacle(device, dtype, part.config.decoder.head_dim):
        return torch_attention
    note("The decoder's attention is int8, since the render's was approximate too.")
    return int8_attention


def _is_approximate(settings: Mapping[str, Any]) -> bool:
    return settings.get("attention") in (INT8, SPARSE, VSA, HINTED) or "sparse_attention_node" in settings
