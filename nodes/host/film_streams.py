"""Latent tensors that remember their whole film, for the LATENT that other nodes get.

A LATENT holds one clip, the film's last, and a node such as VAE Decode hands a VAE only the bare tensor. So the
tensor itself knows its film: our VAEs decode all of it, and whatever else computes with it gets a warning.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from comfy_execution.utils import get_executing_context
from server import PromptServer
from torch import Tensor

from ...h3.media.film import Film


class FilmStream(Tensor):
    film: Film
    plain: Tensor
    warned: set[object]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # and not only its shape or size
            for given in args:
                for stream in given if isinstance(given, list | tuple) else [given]:
                    if isinstance(stream, cls):
                        stream.warn()
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the latent as an ordinary tensor, for when another pack saves it."""
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return _known(self.plain.clone(), self.film, self.warned)

    def warn(self) -> None:
        """Warns that the running node gets only the last part of the film, once for each run of a node."""
        if (running := get_executing_context()) in self.warned:
            return
        self.warned.add(running)
        film = self.film
        part = f"the last of the film's {len(film.segments)} clips"
        if film.footage is not None:
            part = "the last sampled part of the edited or extended video"
        line = (
            f"Warning: this node gets only {part}. For all of it, use H3 Decode, H3 Decode Image, or VAE "
            "Decode with H3 Loader's VAE."
        )
        logging.warning("H3 Pack: %s%s", line, f" (Node {running.node_id})" if running else "")
        if running:
            PromptServer.instance.send_progress_text(line, running.node_id)


def streams_of(film: Film) -> tuple[Tensor, ...]:
    """Returns the last clip's video and audio latents, which remember the film if there is more to it."""
    if len(film.segments) == 1 and film.footage is None:
        return tuple(film.latents)
    warned: set[object] = set()
    return tuple(_known(stream, film, warned) for stream in film.latents)


def plain(stream: Tensor) -> Tensor:
    """Unwraps a latent that remembers its film, so that our own nodes can use it without a warning."""
    return stream.plain if isinstance(stream, FilmStream) else stream


def _known(stream: Tensor, film: Film, warned: set[object]) -> Tensor:
    known = stream.as_subclass(FilmStream)
    known.film, known.plain, known.warned = film, stream, warned
    return known
