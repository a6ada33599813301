"""Plays a film as its viewer gets it: over any footage, trimmed, and with its colours matched."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base.memory import free_bytes
from ...base.reporting import H3Error, Note, Progress, no_notes, no_progress
from ...diffusion.geometry import FPS
from ...media.film import Film
from ...media.footage import FramesFrom
from ...media.pixels import Pixels
from ...media.sound import track_rate
from .colour_matching import Grade, chain_grades, graded
from .decoding import DecodeFrames, DecodeSound, film_frames, film_sound, to_levels

_TYPED_SLACK = 0.005  # seconds. Our messages print two decimals, and a length copied from one is exact
_WHITE = 65_535
_SPARE_FRAMES = 1  # past a trim of footage, for rounding between the two rates and for the resampler


def frames_kept(trim_to: float, seconds: Fraction, rate: Fraction) -> int:
    """Returns how many frames a trim keeps of a result of this length and rate, which need not exist yet."""
    if not 0 < (frames := round(Fraction(trim_to) * rate)) <= max(1, round(seconds * rate)):
        raise H3Error(
            f"Cannot trim to {trim_to:g} s: the film lasts {float(seconds):.3f} s, in frames of "
            f"{float(1 / rate):.3f} s. Give a length within it, or extend the film."
        )
    return frames


class Playback:
    """A film as it is played or saved: over any footage, trimmed, and with its colours matched.

    Frames and seconds count in the result, which over footage has that video's size and rate.
    """

    def __init__(self, film: Film, trim_to: float | None = None, match_color: bool = False) -> None:
        self.film, self.footage, self.loops = film, film.footage, film.loops
        self.settings: dict[str, Any] = dict(film.settings)
        self.notes: list[str] = []
        self._grades: list[Grade | None] | None = None if match_color else [None] * len(film.segments)
        self.size, self.rate = (film.canvas.width, film.canvas.height), Fraction(FPS)
        self.num_frames, self.seconds = film.frames, Fraction(film.frames, FPS)
        self.sample_rate = film.sample_rate
        if (footage := film.footage) is not None:
            self.footage = replace(footage, film_sample_rate=film.sample_rate)
            if footage.video.track is not None:
                self.sample_rate = track_rate(footage.video.track)
            self.size, self.rate = footage.size, footage.video.rate
            self.num_frames, self.seconds = footage.count(film.frames), footage.end(film.frames)
        self.reach = film.frames  # how many of the film's own frames the result draws on
        self.is_trimmed = trim_to is not None
        if trim_to is not None:
            self._trim(float(trim_to))
        if match_color:
            self.settings["match_color"] = True

    def _trim(self, seconds: float) -> None:
        frames = frames_kept(seconds, self.seconds, self.rate)
        if frames < self.num_frames:
            self.notes.append(f"Trimmed from {float(self.seconds):.3f} to {float(frames / self.rate):.3f} s.")
            self.num_frames, self.seconds, self.loops = frames, frames / self.rate, False
            self.footage = self.footage and replace(self.footage, trimmed_to=self.seconds)
            self.reach = self._trimmed_reach()
        if abs(self.seconds - seconds) > _TYPED_SLACK:
            self.notes.append(
                f"{seconds:g} s is no whole number of frames at {float(self.rate):.5g} fps, so the film ends "
                f"at {float(self.seconds):.3f} s."
            )
        self.settings["trim_to"] = float(self.seconds)

    def _trimmed_reach(self) -> int:
        if self.footage is None:
            return self.num_frames
        if self.footage.loops:  # the film's end lies over the video's start
            return self.film.frames
        reach = math.ceil((self.seconds - self.footage.origin) * self.footage.pace) + _SPARE_FRAMES
        return min(max(reach, 0), self.film.frames)

    @cached_property
    def _exact_frames(self) -> int:
        """The result's exact frame count. Where a video's frame rate varies, `num_frames` is an estimate."""
        return self.num_frames if self.footage is None else self.footage.exact_count(self.film.frames)

    def span(self, start: int, stop: int | None) -> tuple[int, int | None]:
        """Checks a range of frames, and resolves numbers that count from the end. A None `stop` is the end."""
        if (start, stop) == (0, None):
            return start, stop
        total = self._exact_frames
        if not -total <= start < total:
            raise H3Error(
                f"Frame {start} is not in a clip of {total}: use 0 to {total - 1}, or -1 for the last."
            )
        start, stop = start % total, stop + total if stop is not None and stop < 0 else stop
        if stop is not None and not start < stop <= total:
            raise H3Error(f"Frames {start} to {stop - 1} are not a range within 0 to {total - 1}.")
        return start, stop

    def match_colours(self, decode: DecodeFrames, note: Note) -> list[Grade | None]:
        """Returns each segment's colour correction, measuring the joins once if matching was asked for."""
        if self._grades is None:
            self._grades = chain_grades(decode, self.film, note, self.reach)
        return self._grades

    def source(
        self, decode: DecodeFrames, note: Note, bits: int = 8, watch: Callable[[Pixels], None] | None = None
    ) -> FramesFrom:
        """Returns a function that decodes the film's own frames from any start. `watch` sees them in 8 bits."""

        def frames_from(first: int) -> Iterator[Pixels]:
            for frame in self._decoded(decode, note, first):
                levels = to_levels(frame).numpy()
                if watch is not None:
                    watch(levels)
                if bits == 8:
                    yield levels
                else:
                    yield (frame.float() * _WHITE).round_().cpu().numpy().astype(np.uint16, "C")

        return frames_from

    def shown(
        self, source: FramesFrom, start: int = 0, stop: int | None = None, bits: int = 8
    ) -> Generator[Pixels, None, None]:
        if self.footage is None:
            yield from islice(source(start), (stop or self.num_frames) - start)
            return
        with closing(self.footage.layers(source, self.film.frames, start)) as layers:
            # A copy, since one frame of the film may show twice.
            yield from (frame.pixels(bits).copy() for frame in islice(layers, stop and stop - start))

    def frames(
        self, decode: DecodeFrames, note: Note, start: int = 0, stop: int | None = None, bits: int = 8
    ) -> Generator[Pixels, None, None]:
        return self.shown(self.source(decode, note, bits), start, stop, bits)

    def images(
        self,
        decode: DecodeFrames,
        start: int = 0,
        stop: int | None = None,
        note: Note = no_notes,
        progress: Progress = no_progress,
    ) -> Tensor:
        """Decodes a range of frames as [frames, height, width, 3] in 0 to 1 on the CPU, if RAM allows."""
        start, stop = self.span(start, stop)
        count, (width, height) = (stop or self._exact_frames) - start, self.size
        each, free = height * width * 3 * torch.float32.itemsize, free_bytes(torch.device("cpu"))
        if count > 1 and count * each > free:
            raise H3Error(
                f"{count} frames of {width}×{height} take {count * each / 1e9:.1f} GB as images, and "
                f"{free / 1e9:.1f} GB are free. Take at most {max(1, free // each)} at a time with H3 Decode "
                "Image, or write numbered frames with H3 Export."
            )
        frames = self._decoded(decode, note, start)
        if self.footage is not None:
            deep = self.frames(decode, note, start, stop, 16)
            frames = (torch.from_numpy(pixels.astype(np.float32)) / _WHITE for pixels in deep)
        images = torch.empty(count, height, width, 3)
        for done, frame in enumerate(islice(frames, count), start=1):
            images[done - 1] = frame
            progress(done, count)
        return images

    def own_sound(self, decode: DecodeSound, note: Note) -> Tensor:
        """Decodes as much of the film's own sound as the result draws on."""
        return film_sound(decode, self.film, note, self.reach)

    def sound(self, own: Tensor) -> Tensor:
        """Returns the final sound as [2, samples] at `sample_rate`: trimmed, and mixed with any footage."""
        samples = round(self.seconds * self.sample_rate)
        if self.footage is None:
            return own[:, :samples]
        pieces = self.footage.mix(own.numpy(), range(samples), self.sample_rate)
        return torch.from_numpy(np.concatenate([*pieces], axis=1))

    def _decoded(self, decode: DecodeFrames, note: Note, first: int) -> Iterator[Tensor]:
        grades = self.match_colours(decode, note)
        yield from graded(film_frames(decode, self.film, first, note), self.film, grades, first)
