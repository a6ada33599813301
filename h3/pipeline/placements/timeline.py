"""Treats a film's segments as one run of latents, from which an edit takes windows and puts them back."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...base.scratch import drop_mapped_pages, scratch_copies
from ...diffusion.geometry import ClipShape, latent_at, sound_latent_at
from ...diffusion.latents import Latents, Masks
from ...media.film import Film

_AXES = 2, 3  # of time, in the picture's latent and the sound's
_INDICES = latent_at, sound_latent_at


class Timeline:
    """A view of a film's clips as one continuous latent, from which an edit reads and writes time windows.

    Windows count from `origin`, a frame of the first segment's latents. In a film that loops, they wrap.
    A continuation starts where a group of the clip before does, so all groups line up, unless there is a cut:
    give it one scene. Their sound is up to 8 ms off.
    """

    def __init__(self, film: Film, origin: int = 0) -> None:
        self.film, self._origin = film, origin
        self._writable: set[int] = set()
        lead = film.segments[0].overlap
        self._begins = [lead + at - each.overlap for at, each in zip(film.starts, film.segments, strict=True)]

    def take(self, first: int, shape: ClipShape) -> Latents:
        """Copies out a film's latents for an edit's window at frame `first`.

        Where clips overlap, the shown wins.
        """
        window = Latents.empty(shape)
        for stream, axis in enumerate(_AXES):
            self._take(window[stream], stream, axis, first)
        return window

    def sound(self) -> Tensor:
        """Returns all of the film's sound latents as one tensor, with no joins."""
        last = self.film.latents.audio
        whole = torch.zeros(*last.shape[:-1], sound_latent_at(self._begins[-1]) + last.shape[-1])
        self._take(whole, 1, _AXES[1], 0)
        return whole

    def reached(self, firsts: Iterable[int], shape: ClipShape) -> set[int]:
        """Returns the numbers of a film's clips that an edit's windows at these frames touch."""
        everything = [
            torch.ones(count, dtype=torch.bool) for count in (shape.video_latent[2], shape.audio_latent[3])
        ]
        return {
            number
            for first in firsts
            for stream, is_wanted in enumerate(everything)
            for number, _, _ in self._matches(stream, first, is_wanted)
        }

    def make_writable(self, numbers: set[int]) -> None:
        """Copies these clips' latents, so that an edit can write into them and leave the given film alone."""
        segments, self._writable = list(self.film.segments), numbers
        copies = scratch_latents(segments[number].latents for number in sorted(numbers))
        for number, latents in zip(sorted(numbers), copies, strict=True):
            segments[number] = replace(segments[number], latents=latents)
        self.film = replace(self.film, segments=tuple(segments))

    def put(self, first: int, window: Latents, masks: Masks) -> None:
        """Writes an edit's newly generated latents back into each writable clip of the film that holds them."""
        for stream, (axis, mask) in enumerate(zip(_AXES, masks, strict=True)):
            made = window[stream].to("cpu", torch.float32)
            is_made = torch.ones(made.shape[axis], dtype=torch.bool)
            if mask is not None:
                is_made = mask.movedim(axis, 0).flatten(1).any(1)
            for number, own, theirs in self._matches(stream, first, is_made):
                if number in self._writable:
                    latent = self.film.segments[number].latents[stream]
                    latent.index_copy_(axis, own, made.index_select(axis, theirs))
        drop_mapped_pages()

    def _take(self, window: Tensor, stream: int, axis: int, first: int) -> None:
        matches = list(self._matches(stream, first, torch.ones(window.shape[axis], dtype=torch.bool)))
        for number, own, theirs in reversed(matches):  # a segment's start is hidden under the one before
            segment = self.film.segments[number]
            latent = segment.latents[stream].to("cpu", torch.float32)
            if segment.unshared and number < len(self.film.segments) - 1:  # the next goes another way there
                is_shared = own < _INDICES[stream](segment.reach)
                own, theirs = own[is_shared], theirs[is_shared]
            if self.film.loops:  # and the film's start under its end
                is_shown = own >= _INDICES[stream](self.film.segments[0].overlap) if number == 0 else own >= 0
                own, theirs = own[is_shown], theirs[is_shown]
            window.index_copy_(axis, theirs, latent.index_select(axis, own))
            drop_mapped_pages()

    def _matches(self, stream: int, first: int, is_wanted: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each clip of a film that overlaps an edit's window, with the latents' indices in both."""
        index = _INDICES[stream]
        wanted = is_wanted.nonzero()[:, 0]
        places = wanted + index(self._origin) + index(first)  # rounded apart, so all windows share a grid
        if self.film.loops:
            lap = index(self.film.frames)
            places, wanted = torch.cat([places - lap, places, places + lap]), wanted.repeat(3)
        for number, (begin, segment) in enumerate(zip(self._begins, self.film.segments, strict=True)):
            own = places - index(begin)
            is_held = (own >= 0) & (own < segment.latents[stream].shape[_AXES[stream]])
            if is_held.any():
                yield number, own[is_held], wanted[is_held]


def scratch_latents(clips: Iterable[Latents]) -> list[Latents]:
    """Copies latents a clip at a time, into a temporary file if they are many: ten minutes take 2.5 GB."""
    streams = scratch_copies(stream for latents in clips for stream in latents)
    return list(map(Latents, streams[::2], streams[1::2]))
