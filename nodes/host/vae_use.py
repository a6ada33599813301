"""Wrapping any H3 VAE, ours or stock, as the functions that the core decodes and encodes with."""

from typing import Any

from ...h3.base.errors import H3Error
from ...h3.base.progress import Note, no_notes
from ...h3.diffusion.geometry import AUDIO_CHANNELS, CELL, SAMPLES_PER_LATENT, VIDEO_CHANNELS
from ...h3.media.film import Film
from ...h3.pipeline.decoding import DecodeSound, DecodeWindow
from ...h3.pipeline.encoding import EncodeFrames, EncodeSound
from .vae import HostedVideoVae


def vae_kind(vae: Any) -> str | None:
    """Returns "video" or "audio" for one of H3's VAEs, ours or stock, and None for any other VAE."""
    kinds = {(VIDEO_CHANNELS, CELL): "video", (AUDIO_CHANNELS, SAMPLES_PER_LATENT): "audio"}
    return kinds.get((vae.latent_channels, vae.spacial_compression_decode()))


def check_vae(name: str, found: str | None, wanted: str) -> None:
    if found is None:
        raise H3Error(f"The input {name} has another model's VAE. Connect H3's {wanted} VAE.")
    if found != wanted:
        raise H3Error(
            f"The input {name} has H3's {found} VAE. Connect the {wanted} VAE: the two may be swapped."
        )


def frame_encoder(vae: Any) -> EncodeFrames:
    """Wraps a VAE as an encoder of 8-bit frames. Ours takes them as they are, in a quarter of the memory."""
    return vae.encode if isinstance(vae, HostedVideoVae) else lambda levels: vae.encode(levels / 255)


def sound_encoder(vae: Any) -> EncodeSound:
    return lambda samples: vae.encode(samples.T[None])


def window_decoder(vae: Any, film: Film | None = None, note: Note = no_notes) -> DecodeWindow:
    """Wraps a VAE as a decoder of windows. A stock one clamps before we blend, which alters clipped pixels."""
    if isinstance(vae, HostedVideoVae):
        return vae.window_decoder(film, note)
    return lambda latent: vae.decode(latent)[0].float()


def sound_decoder(vae: Any) -> DecodeSound:
    return lambda latent: vae.decode(latent)[0].T
