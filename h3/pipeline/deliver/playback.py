"""Plays a film as its viewer gets it: over any footage, trimmed, and with its colours matched."""

import math
from bisect import bisect_left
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
from ...media.bridged import BridgedFootage
from ...media.conversion import Conversion, exact_rate
from ...media.film import Film, settings_of_clips
from ...media.footage import FramesFrom, at_steady_rate
from ...media.formats import FileFormat
from ...media.loudness import SoundStream, find_level
from ...media.pixels import Pixels, Size
from ...media.sound import Recording, resampled
from ...media.writer import sound_rate
from ...request.request import Delivery
from .colour_matching import Grade, chain_grades, graded
from .decoding import DecodeFrames, DecodeSound, film_frames, film_sound, to_levels

_TYPED_SLACK = 0.005  # seconds. Our messages print two decimals, and a length copied from one is exact
_CLOCK_SLACK = Fraction(1, 1000)  # some files count time in whole milliseconds
_WHITE = 65_535
_SPARE_FRAMES = 1  # past a trim of footage, for rounding between the two rates and for the resampler


def frames_kept(trim_to: float, seconds: Fraction, rate: Fraction) -> int:
    """Returns how many frames remain when a result of this length and rate is trimmed, before it is made."""
    if not 0 < (frames := round(Fraction(trim_to) * rate)) <= max(1, round(seconds * rate)):
        raise H3Error(
            f"Cannot trim to {trim_to:g} s: the film lasts {float(seconds):.3f} s, in frames of "
            f"{float(1 / rate):.3f} s. Give a length within it, or extend the film."
        )
    return frames


class Playback:
    """A film made ready to watch or save: composited over any source video, trimmed and colour-matched.

    Frames and seconds count in the result, which over footage has that video's size and rate. Only a file
    gets the `conversion`.
    """

    def __init__(self, film: Film, trim_to: float | None = None, match_color: bool = False) -> None:
        self.film, self.footage, self.loops = film, film.footage, film.loops
        self.settings: dict[str, Any] = dict(film.settings)
        self.notes: list[str] = []
        self._grades: list[Grade | None] | None = None if match_color else [None] * len(film.segments)
        self.size, self.rate = (film.size.width, film.size.height), Fraction(FPS)
        self.num_frames, self.seconds = film.frames, Fraction(film.frames, FPS)
        self.sample_rate = film.sample_rate
        if (footage := film.footage) is not None:
            is_extension = footage.extends and not isinstance(footage, BridgedFootage)
            song = film.soundtrack.recording if is_extension and film.soundtrack else None
            self.footage = replace(footage, film_sample_rate=film.sample_rate, song=song)
            self.sample_rate, _ = self.footage.sound_form()
            self.size, self.rate = footage.size, footage.video.rate
            self.num_frames, self.seconds = footage.count(film.frames), footage.end(film.frames)
        self.reach = film.frames  # how many of the film's own frames the result draws on
        self.is_trimmed = trim_to is not None
        if trim_to is not None:
            self._trim(float(trim_to))
        if match_color:
            self.settings["match_color"] = True
        self.conversion = Conversion(
            Size(*self.size), self.rate, self._cuts(), self.loops, Size(*self.size), self.rate
        )
        self._asked: dict[str, Any] = {}

    @classmethod
    def of(cls, film: Film, delivery: Delivery) -> "Playback":
        """Builds the playable form of a film from the options for saving it."""
        played = cls(film, delivery.trim_to, delivery.match_color)
        size = Size(*delivery.dimensions or played.size)
        rate = played.rate if delivery.fps is None else exact_rate(delivery.fps)
        steadies = delivery.fps is not None and rate == played.rate and played._has_varying_rate()
        played.conversion = replace(
            played.conversion, size=size, rate=rate, loudness=delivery.loudness, steadies=steadies
        )
        if played.footage is not None and played.conversion.changes_picture:
            played.footage = replace(played.footage, converted_to=size)
        asked = {"size": delivery.size and f"{size.width}x{size.height}", "fps": delivery.fps}
        played._asked = {
            name: value for name, value in (asked | {"loudness": delivery.loudness}).items() if value
        }
        played.settings |= played._asked
        return played

    def _cuts(self) -> tuple[int, ...]:
        if self.footage is not None:  # the interpolation finds a video's cuts itself
            return 0, self.num_frames
        starts = self.film.starts
        cuts = (starts[scene.start] for scene in self.film.scenes)
        return *(cut for cut in cuts if cut < self.num_frames), self.num_frames

    def _has_varying_rate(self) -> bool:
        if self.footage is None:
            return False
        with closing(self.footage.own_frames()) as frames:
            return any(
                abs(start - number / self.rate) > _CLOCK_SLACK for number, (start, _) in enumerate(frames)
            )

    def unused_notes(self, format: FileFormat, is_still: bool = False) -> list[str]:
        """Returns a note for each conversion that was asked for, and that such a file cannot take."""
        has_sound = format.sound is not None and (self.footage is None or self.footage.has_sound)
        lacks = {
            "size": format.picture is None and "picture",
            "fps": (format.picture is None or is_still) and "moving picture",
            "loudness": not has_sound and "sound",
        }
        return [f"{name} is not used: the file has no {lacks[name]}." for name in self._asked if lacks[name]]

    def with_handles(self, shown: range, decode: DecodeFrames, note: Note) -> tuple["Playback", int]:
        """Returns one scene with all the spare frames around it that its latents hold, for an editor to trim.

        The scene stands alone, and has the model's sound.

        The number of frames before them comes second.
        """
        own = slice(*(bisect_left(self.film.starts, edge) for edge in (shown.start, shown.stop)))
        segments = list(self.film.segments[own])
        head = segments[0].overlap
        segments[0] = replace(segments[0], overlap=0)
        segments[-1] = replace(segments[-1], spare=0)
        whole = Playback(Film(tuple(segments), settings=settings_of_clips(self.film.clip_settings[own])))
        whole._grades = self.match_colours(decode, note)[own]
        whole.settings |= self._asked
        return whole, head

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

    def delivered(self, source: FramesFrom, bits: int) -> Generator[Pixels, None, None]:
        """Yields all of a film's frames at the size and the frame rate to export."""
        if self.footage is None or not self.conversion.changes_rate:
            with closing(self.shown(source, bits=bits)) as shown:
                yield from self.conversion.frames(shown)
            return
        with closing(self.footage.layers(source, self.film.frames)) as layers:
            yield from self.conversion.frames(frame.pixels(bits) for frame in at_steady_rate(layers, self.rate))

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
        """Decodes the generated sound of a film, as far as the trimmed result needs it."""
        return film_sound(decode, self.film, note, self.reach)

    def sound(self, own: Tensor) -> Tensor:
        """Returns the final sound as [2, samples] at `sample_rate`: trimmed, and mixed with any footage."""
        samples = round(self.seconds * self.sample_rate)
        if self.footage is None:
            return own[:, :samples]
        pieces = self.footage.mix(own.numpy(), range(samples), self.sample_rate)
        return torch.from_numpy(np.concatenate([*pieces], axis=1))

    def unlevelled_sound(self, own: Tensor, format: FileFormat) -> SoundStream:
        """Returns the final sound at the rate and the length that a file of this format gets."""
        rate = sound_rate(format, self.sample_rate)
        samples = resampled(self.sound(own).numpy(), self.sample_rate, rate)
        if self.conversion.changes_rate and format.picture is not None:
            total = round(self.conversion.length(self.seconds) * rate)
            samples = np.pad(samples[:, :total], ((0, 0), (0, max(0, total - samples.shape[1]))))
        return SoundStream.of(samples, rate)

    def delivered_sound(self, own: Tensor, format: FileFormat, note: Note) -> Recording:
        """Returns the sound for a file of this format, at any loudness that was asked for."""
        sound = self.unlevelled_sound(own, format)
        return Recording(
            find_level(sound, self.conversion.loudness, format, note).applied(sound).whole(), sound.rate
        )

    def _decoded(self, decode: DecodeFrames, note: Note, first: int) -> Iterator[Tensor]:
        grades = self.match_colours(decode, note)
        yield from graded(film_frames(decode, self.film, first, note), self.film, grades, first)
