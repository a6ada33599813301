"""Reads the user's sound, and resamples it."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from ..base.reporting import H3Error, Note, no_notes
from ..diffusion.geometry import FPS, SAMPLE_RATE
from .container import MediaFile, Stored
from .sound_timing import SoundBlock, steadied
from .time_range import WHOLE, TimeRange

MIN_RATE, MAX_RATE = 1_000, 768_000
# What a count of channels means where nothing names them.
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
_LEAD = Fraction(1, 2)  # seconds read before the start, for the decoder and the resampler to settle
_BLOCK_SAMPLES = 16_384


@dataclass(frozen=True, eq=False)
class Track:
    """A sound as the user gave it, not yet decoded or resampled."""

    name: str
    blocks: Callable[[Fraction, Note], Generator[SoundBlock, None, None]]  # from this moment, or before it
    time_range: TimeRange = WHOLE
    notes: tuple[str, ...] = ()
    stored: Stored | None = None
    file: Path | None = None  # that another program decoded it from

    def trimmed(self, start: float, seconds: float | None = None) -> "Track":
        return replace(self, time_range=self.time_range.narrowed(self.name, start, seconds))


class Recording(NamedTuple):
    """The user's audio samples at their original rate, kept so that the output loses no quality."""

    samples: NDArray[np.float32]  # [2, samples]
    rate: int


@dataclass(frozen=True, eq=False)
class Sound:
    samples: NDArray[np.float32]  # [2, samples] at 32 kHz
    notes: tuple[str, ...] = ()
    own: Recording | None = None  # of a soundtrack that has another rate

    def __len__(self) -> int:
        return self.samples.shape[1]


def track_from_array(samples: NDArray[Any], rate: int, name: str, layout: str = "") -> Track:
    """Builds a sound track from an array of [channels, samples], as floats or as integers of any width.

    Without a `layout`, it has the usual one for so many channels.
    """
    if samples.ndim != 2:
        raise H3Error(f"{name} has shape {list(samples.shape)}; a sound is channels × samples.")
    layout = _layout(name, len(samples), rate, layout)

    def blocks(moment: Fraction, note: Note) -> Generator[SoundBlock, None, None]:
        count = samples.shape[1]
        for first in range(max(0, min(int(moment * rate), count - 1)), count, _BLOCK_SAMPLES):
            piece = _as_floats(samples[:, first : first + _BLOCK_SAMPLES].T)
            yield SoundBlock(Fraction(first, rate), piece, rate, layout)

    return Track(name, blocks)


def track_from_file(
    file: MediaFile, name: str, origin: Fraction | None = None, index: int | None = None
) -> Track | None:
    """Opens a file's sound, or returns None if none decodes. Time counts from `origin` or the first sample."""
    with file.open() as container:
        count = len(container.streams.audio)
        streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
        streams.sort(key=lambda stream: not stream.disposition & av.stream.Disposition.default)
        if not streams:
            return None
        index = streams[0].index if index is None else index
    with closing(file.decode(index, None, lambda: None)) as frames:
        if next(frames, None) is None:
            return None
    if origin is None:
        with closing(_decoded(file, index, name, None, no_notes)) as decoded:
            origin = next(steadied(decoded)).time

    def blocks(moment: Fraction, note: Note) -> Generator[SoundBlock, None, None]:
        with closing(_decoded(file, index, name, origin + moment, note)) as decoded:
            yield from (block._replace(time=block.time - origin) for block in steadied(decoded))

    notes = (f"{name}: of the file's {count} sound tracks, the main one is used.",) if count > 1 else ()
    return Track(name, blocks, notes=notes, stored=Stored(file, index, origin))


def _decoded(
    file: MediaFile, index: int, name: str, moment: Fraction | None, note: Note
) -> Generator[SoundBlock, None, None]:
    follows = Fraction(0)
    with closing(file.decode(index, moment, lambda: note("damaged parts were left out"))) as frames:
        for _, run in groupby(frames, lambda timed: _form(timed[1])):
            to_floats = av.AudioResampler(format="flt")
            for time, frame in run:
                channels, rate = frame.layout.nb_channels, frame.sample_rate
                layout = _layout(name, channels, rate, frame.layout.name)
                follows = follows if time is None else time
                for floats in to_floats.resample(frame):
                    samples = np.asarray(floats.to_ndarray(), np.float32).reshape(-1, channels)
                    yield SoundBlock(follows, samples, rate, layout)
                    follows += Fraction(floats.samples, rate)


def read_sound(track: Track, most_samples: int, rate: int = SAMPLE_RATE) -> Sound:
    """Decodes up to `most_samples` of a track as stereo. Each stretch lands where its timestamp says."""
    padding = rate // FPS  # samples that a lossy codec may add at the end; no loss to cut
    start, seconds = track.time_range.start, track.time_range.seconds
    picked = None if seconds is None else round(seconds * rate)
    wanted = most_samples if picked is None else min(most_samples, picked)
    stereo, reached = np.zeros((2, wanted), np.float32), 0
    changes: list[str] = []
    with closing(track.blocks(start - _LEAD, changes.append)) as blocks:
        for time, piece in _resampled(blocks, changes.append, rate):
            at = round((time - start) * rate)
            reached = max(reached, at + piece.shape[1])
            paste(piece, stereo, at)
            if reached > wanted + padding:
                break
    if reached < wanted:
        stereo = stereo[:, :reached].copy()
    if start or (wanted != picked and reached > wanted + padding):
        changes.append(track.time_range.describe_cut(stereo.shape[1] / rate))
    peak = max(stereo.max(initial=0), -stereo.min(initial=0))
    if not np.isfinite(peak):
        raise H3Error(f"{track.name} holds NaN or infinite samples. Check what made it.")
    if peak > 1 and any(change.startswith("mixed down") for change in changes):
        stereo /= peak
        changes.append(f"turned down by {20 * np.log10(peak):.1f} dB, so that the mix does not clip")
    return Sound(stereo, (*track.notes, *(f"{track.name}: {how}." for how in dict.fromkeys(changes))))


def with_own_samples(sound: Sound, track: Track) -> Sound:
    """Attaches the original samples, at their own rate, to a sound that was resampled for the model."""
    rate = track_rate(track)
    if rate == SAMPLE_RATE:
        return sound
    own = read_sound(track, (len(sound) + 2) * rate // SAMPLE_RATE + 1, rate)  # resampling rounds the length
    return Sound(sound.samples, own.notes, Recording(own.samples, rate))


def track_rate(track: Track) -> int:
    """Returns the sample rate at which the picked part of a track starts."""
    with closing(track.blocks(track.time_range.start, no_notes)) as blocks:
        return next((block.rate for block in blocks), SAMPLE_RATE)


def resampled(
    samples: NDArray[np.float32], rate: int, to_rate: int, total: int | None = None
) -> NDArray[np.float32]:
    """Resamples [2, samples] of sound, to the same duration or to `total` samples."""
    if total is None:
        total = round(samples.shape[1] * to_rate / rate)
    if (rate, samples.shape[1]) == (to_rate, total):
        return samples
    pieces = stream_sound(track_from_array(samples, rate, "The sound"), Fraction(0), total, to_rate, "stereo")
    return np.concatenate([samples[:, :0], *pieces], axis=1)


def track_end(track: Track) -> Fraction:
    """Returns the time at which a whole sound track ends, even if trimmed. It is read from the picked part."""
    with closing(track.blocks(track.time_range.start, no_notes)) as blocks:
        return max((block.end for block in blocks), default=Fraction(0))


def stream_sound(
    track: Track | None, start: Fraction, total: int, rate: int, layout: str
) -> Generator[NDArray[np.float32], None, None]:
    """Yields `total` samples of a track from `start`, in even [channels, samples] pieces. Gaps are silent."""
    channels = av.AudioLayout(layout).nb_channels

    def placed() -> Generator[tuple[int, NDArray[Any]], None, None]:
        if track is not None:
            zero = track.time_range.start + start
            with closing(track.blocks(zero - _LEAD, no_notes)) as blocks:
                for time, piece in _resampled(blocks, no_notes, rate, layout):
                    yield round((time - zero) * rate), piece

    with closing(placed()) as pieces:
        waiting = next(pieces, None)
        for done in range(0, total, _BLOCK_SAMPLES):
            block = np.zeros((channels, min(_BLOCK_SAMPLES, total - done)), np.float32)
            while waiting is not None:
                at, piece = waiting[0] - done, waiting[1]
                paste(piece, block, at)
                if at + piece.shape[1] > block.shape[1]:
                    break
                waiting = next(pieces, None)
            yield block


def paste(piece: NDArray[Any], into: NDArray[np.float32], at: int) -> None:
    """Copies as much of a piece of sound as fits into another, from sample `at` on. Mono fills both sides."""
    first, last = max(at, 0), min(at + piece.shape[1], into.shape[1])
    if first < last:
        into[:, first:last] = piece[:, first - at : last - at]


def _resampled(
    blocks: Iterable[SoundBlock], note: Note, to_rate: int = SAMPLE_RATE, to_layout: str = "stereo"
) -> Iterator[tuple[Fraction, NDArray[Any]]]:
    """Resamples sound into pieces of [channels, samples] with their times. Mono bound for stereo stays mono."""
    for (time, rate, layout), run in groupby(blocks, _Stretches(note)):
        if rate != to_rate:
            note(f"resampled from {rate / 1000:g} to {to_rate / 1000:g} kHz")
        if layout != "stereo":
            note("mono was copied to both sides" if layout == "mono" else f"mixed down from {layout} to stereo")
        # FFmpeg would make mono 3 dB quieter on its way to stereo.
        stays_mono = (layout, to_layout) == ("mono", "stereo")
        resampler = av.AudioResampler("flt", "mono" if stays_mono else to_layout, to_rate)
        for frame in chain(map(_as_frame, run), [None]):
            for piece in resampler.resample(frame):
                yield time, samples_of(piece)
                time += Fraction(piece.samples, to_rate)


class _Stretches:
    """A `groupby` key that groups blocks of sound while they follow on with the same rate and layout."""

    def __init__(self, note: Note) -> None:
        self._note = note
        self._key = Fraction(0), 0, ""
        self._end: Fraction | None = None

    def __call__(self, block: SoundBlock) -> tuple[Fraction, int, str]:
        if self._end is not None and block.time > self._end:
            self._note("silence was put in where its timestamps leave a gap")
        elif self._end is not None and block.time < self._end:
            self._note("sound was left out where its timestamps overlap")
        if (block.time, block.rate, block.layout) != (self._end, *self._key[1:]):
            self._key = block.time, block.rate, block.layout
        self._end = block.end
        return self._key


def sound_frame(samples: NDArray[np.float32], rate: int, layout: str) -> av.AudioFrame:
    """Copies [channels, samples] into a frame. It is interleaved, since eight planes crash PyAV 16."""
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T).reshape(1, -1), "flt", layout)
    frame.sample_rate = rate
    return frame


def samples_of(frame: av.AudioFrame) -> NDArray[np.float32]:
    """Returns a frame of interleaved floats as [channels, samples]."""
    return np.ascontiguousarray(frame.to_ndarray().reshape(-1, frame.layout.nb_channels).T, np.float32)


def _as_frame(block: SoundBlock) -> av.AudioFrame:
    return sound_frame(block.samples.T, block.rate, block.layout)


def _form(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _layout(name: str, channels: int, rate: int, stated: str = "") -> str:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise H3Error(f"{name} has a sample rate of {rate} Hz. Use {MIN_RATE:,} to {MAX_RATE:,}.")
    if channels > 2 and stated and not stated.endswith("channels") and "ambisonic" not in stated:
        return stated
    if channels not in _LAYOUTS or "ambisonic" in stated:
        raise H3Error(f"{name} has {channels} channels in no usual layout. Mix it down to stereo first.")
    return _LAYOUTS[channels]


def _as_floats(samples: NDArray[Any]) -> NDArray[np.float32]:
    if samples.dtype.kind not in "iu":
        return samples.astype(np.float32)
    half = 2 ** (8 * samples.itemsize - 1)
    return (samples / half - (1 if samples.dtype.kind == "u" else 0)).astype(np.float32)
