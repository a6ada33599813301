"""The inputs that the decoding nodes share."""

from typing import Any

from comfy_api.latest import io

from ..h3.media.formats import DEFAULT_CRF, MAX_CRF, MIN_CRF
from ..h3.media.window import MAX_START_SECONDS
from . import loader
from .host.data import Latent
from .host.graph import source_of
from .host.vae_use import check_vae, vae_kind
from .schema import RARE, next_missing

_VAE_KINDS = {"vae": "video", "audio_vae": "audio"}


def sources() -> list[io.Input]:
    return [
        io.Latent.Input("samples", lazy=True, tooltip="The sampled latent."),
        io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
        io.Vae.Input("audio_vae", lazy=True, tooltip="H3's audio VAE."),
    ]


def crf_input(tooltip: str) -> io.Input:
    return io.Int.Input("crf", default=DEFAULT_CRF, min=MIN_CRF, max=MAX_CRF, **RARE, tooltip=tooltip)


def trim_input() -> io.Input:
    return io.Float.Input(
        "trim_to",
        default=0,
        min=0,
        max=MAX_START_SECONDS,
        step=0.01,
        optional=True,
        tooltip="The seconds after which picture and sound both end. 0 keeps the whole film.",
    )


def match_input() -> io.Input:
    return io.Boolean.Input(
        "match_color",
        default=False,
        **RARE,
        tooltip="Takes out the drift in colour and contrast along a chain of extensions. Never across a cut.",
    )


def next_to_decode_with(hidden: Any, samples: Latent | None, **vaes: Any) -> list[str]:
    """Checks a decoding node's VAEs before sampling, and names the next lazy input to evaluate.

    H3 Loader's VAEs are known by their sockets, without loading.
    """
    for name, vae in vaes.items():
        source = source_of(hidden, name)
        if source is not None and source[0] == loader.NODE_ID:
            check_vae(name, loader.VAE_SLOTS[source[1]], _VAE_KINDS[name])
        elif vae is None:
            return [name]
        else:
            check_vae(name, vae_kind(vae), _VAE_KINDS[name])
    return next_missing(samples=samples, **vaes)
