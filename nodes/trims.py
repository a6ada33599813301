"""Checking the `trim_to` of the nodes that will decode a film, before that film is sampled."""

from typing import Any

from ..h3.base.reporting import H3Error
from ..h3.pipeline.deliver.playback import Playback, frames_kept
from .host.data import Latent, to_film
from .host.graph import trims_after


def check_trims(hidden: Any, latent: Latent | None) -> None:
    """Refuses to sample a latent whose film a later H3 Decode or H3 Export could not trim as it is asked to."""
    if latent is None:
        return
    for trim_to in trims_after(hidden):
        played = Playback(to_film(latent))
        try:
            frames_kept(trim_to, played.seconds, played.rate)
        except H3Error:
            raise H3Error(
                f"The film would last {float(played.seconds):.3f} s, so it cannot be trimmed to {trim_to:g} s. "
                "Nothing was sampled. Change trim_to in H3 Decode or H3 Export, where 0 keeps all, or make "
                "the shots longer."
            ) from None
