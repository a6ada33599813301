"""Decodes video across the ranks: each takes one window of a round, and hands its pixels to the first."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from ..diffusion.geometry import GROUP_FRAMES, STILL_FRAMES
from ..distributed.ranks import Ranks
from ..media.film import Film
from .deliver.decoding import ClipDecoder, DecodeFrames, film_frames
from .vaes import was_approximate

_APPROXIMATE = "is approximate"


def parallel_decoder(ranks: Ranks, decode: DecodeFrames, film: Film, frames: int) -> DecodeFrames:
    """Returns the first rank's decoder for one pass through `frames` frames, while the others `help_decode`."""
    # The one has no windows to share out, and over a video only some are decoded.
    if isinstance(decode, ClipDecoder) or film.footage is not None:
        ranks.from_first({})
        return decode
    windows = _windows_of(film, frames)
    numbered = {str(index): window for index, window in enumerate(windows)}
    ranks.from_first(numbered | {_APPROXIMATE: torch.tensor(int(was_approximate(film)))})
    expected, decoded = iter(windows), _decoded(ranks, decode, windows)

    def next_window(latent: Tensor) -> Tensor:
        torch.testing.assert_close(latent, next(expected), rtol=0, atol=0, equal_nan=True)
        return next(decoded)

    return next_window


def help_decode(ranks: Ranks, decoder: Callable[[bool], DecodeFrames]) -> None:
    """Decodes a helping rank's share of the video. `decoder` is told whether the film `was_approximate`."""
    windows = ranks.from_first({})
    decode = decoder(bool(windows.pop(_APPROXIMATE, False)))
    deque(_decoded(ranks, decode, [windows[str(index)] for index in range(len(windows))]), maxlen=0)


def _windows_of(film: Film, frames: int) -> list[Tensor]:
    """Lists the latent windows that decoding a film asks for, by running `film_frames` on one-pixel frames."""
    windows = []

    def record(latent: Tensor) -> Tensor:
        windows.append(latent)
        return torch.zeros(GROUP_FRAMES + STILL_FRAMES, 1, 1, 3)

    deque(islice(film_frames(record, film), frames), maxlen=0)
    return windows


def _decoded(ranks: Ranks, decode: DecodeFrames, windows: Sequence[Tensor]) -> Iterator[Tensor]:
    """Decodes windows across the ranks, and yields their pixels on the first. No rank keeps what it sent."""
    for start in range(0, len(windows), ranks.count):
        turn = windows[start : start + ranks.count]
        own = [decode(window) for window in turn[ranks.rank : ranks.rank + 1]]
        if ranks.is_first:
            shape, nothing = own[0].shape, own[0].new_empty(0)
            yield own.pop()
        else:
            shape, nothing = torch.Size([0]), torch.empty(0, device=ranks.wire)
        for sender in range(1, len(turn)):
            yield _to_first(ranks, own.pop() if sender == ranks.rank else nothing, sender, shape)


def _to_first(ranks: Ranks, pixels: Tensor, sender: int, shape: torch.Size) -> Tensor:
    to_each, from_each = [0] * ranks.count, [0] * ranks.count
    to_each[0], from_each[sender] = pixels.numel(), shape.numel()
    return ranks.exchange(pixels.flatten().float(), to_each, from_each).view(shape)
