"""Brings a sound to a loudness target under a true-peak limit, with FFmpeg's meter and limiter."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from ..base.reporting import Note
from .formats import FileFormat, SoundCodec
from .pixels import ready_frames
from .sound import samples_of, sound_frame

Samples = NDArray[np.float32]  # [channels, samples]
Pieces = Generator[Samples, None, None]  # which may hold a file open until it is closed
Filter = tuple[str, str]  # a name and its options

TRUE_PEAK = -1.0  # dBTP, as EBU R 128 and the streaming services ask
_MARGIN, _LOSSY_MARGIN = 0.1, 0.5  # dB below that, for other meters and for other decoders
_TOLERANCE, _WARNED = 0.1, 0.5  # LU from the target
_MOST_TRIES = 12
_COST_OF_GAIN = 0.01  # LU for each dB: of two tries that come as near, the gentler is taken
_MOST_LIMITING = 40  # dB. A sound that needs more is a few clicks, which no gain makes loud
_SILENCE = 2.0**-23  # the last bit of 24
_GATE = -70  # LUFS: what the meter reads where it finds nothing to measure
_READINGS = 10  # in a second
_BLOCK_READINGS = 4  # the least that BS.1770 measures
_PRECISION = 0.001  # of the numbers that it notes
_OVERSAMPLING = 4  # as the meter's, so that the limiter sees the peaks between samples


@dataclass(frozen=True)
class SoundStream:
    """A sound that is read in pieces, any range of it and any number of times."""

    read: Callable[[range], Pieces]
    total: int  # samples
    rate: int
    layout: str = "stereo"
    in_memory: Samples | None = None

    @classmethod
    def of(cls, samples: Samples, rate: int) -> "SoundStream":
        def read(part: range) -> Pieces:
            for first in range(part.start, part.stop, rate):
                yield samples[:, first : min(first + rate, part.stop)]

        return cls(read, samples.shape[1], rate, in_memory=samples)

    def pieces(self) -> Pieces:
        return self.read(range(self.total))

    def whole(self) -> Samples:
        return np.concatenate([*self.pieces()], axis=1) if self.in_memory is None else self.in_memory


class Reading(NamedTuple):
    """A sound's measured loudness and true peak."""

    loudness: float  # LUFS
    peak: float  # dBTP


class Level(NamedTuple):
    """A change of a sound's level: a gain, and then a limiter if there is a ceiling. Both are in dB."""

    gain: float = 0
    ceiling: float | None = None

    def applied(self, sound: SoundStream) -> SoundStream:
        """Returns a sound with this change, which is made as it is read."""

        def read(part: range) -> Pieces:
            # A second on each side, so that the limiter works on a part as it does on the whole.
            wider = range(max(0, part.start - sound.rate), min(sound.total, part.stop + sound.rate))
            with closing(sound.read(wider)) as pieces:
                changed: Iterable[Samples] = (piece * np.float32(_factor(self.gain)) for piece in pieces)
                if self.ceiling is not None:
                    changed = _limited(changed, sound, self.ceiling)
                yield from _within(changed, part.start - wider.start, len(part))

        return sound if self == Level() else replace(sound, read=read, in_memory=None)


def find_level(sound: SoundStream, target: float | None, format: FileFormat, note: Note) -> Level:
    """Returns the change that brings a sound to `target` LUFS in such a file, and says what it does."""
    if target is None or format.sound is None:
        return Level()
    largest = max((float(np.abs(piece).max(initial=0)) for piece in sound.pieces()), default=0)
    if largest < _SILENCE:
        note(f"The sound is silent, so it stays so, and is not at {target:g} LUFS.")
        return Level()
    full = -_decibels(largest)  # it is measured at full scale, since the meter leaves out all that is quiet
    loudness, peak = (value - full for value in _measure(Level(full).applied(sound)))
    level, reached = _search(sound, format.sound, target, Reading(loudness, peak))
    done = f"turned {'up' if level.gain > 0 else 'down'} by {abs(level.gain):.1f} dB"
    if level.ceiling is not None:
        done += f", and its peaks were limited by up to {peak + level.gain - level.ceiling:.1f} dB"
    note(
        f"The sound was {done}: from {loudness:.1f} to {reached.loudness:.1f} LUFS, with a true peak of "
        f"{reached.peak:.1f} dBTP."
    )
    if abs(reached.loudness - target) > _WARNED:
        note(
            f"Warning: the sound is too peaky to reach {target:g} LUFS under {TRUE_PEAK:g} dBTP. Ask for less."
        )
    if _is_short(sound):
        note("The sound is shorter than the 0.4 s that a meter needs, so it was measured as if it repeated.")
    return level


def _search(sound: SoundStream, codec: SoundCodec, target: float, own: Reading) -> tuple[Level, Reading]:
    """Searches for the gain that meets a loudness target.

    The limiter, the codec and the meter's gates all move the reading.
    """
    highest = TRUE_PEAK - (_LOSSY_MARGIN if codec.bit_rate else _MARGIN)
    gain, ceiling, slope = target - own.loudness, highest - _TOLERANCE, 1.0
    tried: list[tuple[Level, Reading]] = []
    for _ in range(_MOST_TRIES):
        gain = min(gain, highest - own.peak + _MOST_LIMITING)
        level = Level(gain, ceiling if own.peak + gain > ceiling else None)
        if tried and level == tried[-1][0]:
            break
        changed = level.applied(sound)
        reading = _measure(_through_codec(changed, codec) if codec.bit_rate else changed)
        if tried and abs(gain - tried[-1][0].gain) > _TOLERANCE:
            slope = (reading.loudness - tried[-1][1].loudness) / (gain - tried[-1][0].gain)
        tried.append((level, reading))
        if reading.peak > highest:
            ceiling = min(ceiling, own.peak + gain) - (reading.peak - highest) - _TOLERANCE
        if abs(target - reading.loudness) > _TOLERANCE:
            gain += (target - reading.loudness) / min(max(slope, 0.1), 1)

    def fault(attempt: tuple[Level, Reading]) -> tuple[float, float]:
        level, reading = attempt
        return max(reading.peak, (highest + TRUE_PEAK) / 2), abs(
            reading.loudness - target
        ) + _COST_OF_GAIN * level.gain

    return min(tried, key=fault)


def _through_codec(sound: SoundStream, codec: SoundCodec) -> SoundStream:
    """Returns a sound as a lossy codec would give it back. Nothing of this trial is written."""

    def decoded() -> Iterator[Samples]:
        encoder: Any = av.CodecContext.create(codec.encoder, "w")
        encoder.sample_rate, encoder.layout = sound.rate, sound.layout
        codec.configure(encoder, sound.rate)
        encoder.open()
        decoder: Any = av.CodecContext.create(encoder.codec.canonical_name, "r")
        decoder.extradata = encoder.extradata
        to_floats = av.AudioResampler("flt")
        for frame in chain(_frames(sound.pieces(), sound), [None]):
            for packet in encoder.encode(frame):
                for piece in decoder.decode(packet):
                    if packet.pts + piece.samples > 0:  # or else it is only the encoder's delay
                        yield from map(samples_of, to_floats.resample(piece))

    return replace(sound, read=lambda part: _within(decoded(), part.start, len(part)), in_memory=None)


def _measure(sound: SoundStream) -> Reading:
    """Measures a sound's integrated loudness and its true peak, as ITU-R BS.1770 defines them."""
    if _is_short(sound):
        repeated = np.tile(sound.whole(), math.ceil(sound.rate / sound.total))
        sound = replace(SoundStream.of(repeated, sound.rate), layout=sound.layout)
    # The meter gives a frame for each whole reading. The silence brings out one that has the last peaks too.
    interval, channels = sound.rate // _READINGS, av.AudioLayout(sound.layout).nb_channels
    pieces = chain(sound.pieces(), [np.zeros((channels, 2 * interval - sound.total % interval), np.float32)])
    at_end, _, after = deque(_filtered(pieces, sound, ("ebur128", "metadata=1:peak=true")), maxlen=3)
    peak = _noted(after, "lavfi.r128.true_peak", 0, 1000)
    return Reading(_noted(at_end, "lavfi.r128.I", _GATE, 70), _decibels(max(peak, _PRECISION)))


def _noted(frame: av.AudioFrame, key: str, low: int, high: int) -> float:
    """Reads a measurement from the metadata that an FFmpeg filter has put on an audio frame.

    PyAV 16 cannot read it, but another filter can compare with it.
    """

    def is_below(steps: int) -> bool:
        comparison = f"mode=select:key={key}:function=less:value={low + (steps + 0.5) * _PRECISION:.4f}"
        graph = _graph(frame.format.name, frame.sample_rate, frame.layout.name, ("ametadata", comparison))
        graph.push(frame)
        return any(True for _ in ready_frames(graph))

    return low + _PRECISION * bisect_left(range(round((high - low) / _PRECISION)), True, key=is_below)


def _limited(pieces: Iterable[Samples], sound: SoundStream, ceiling: float) -> Iterator[Samples]:
    filters = (
        ("aresample", str(_OVERSAMPLING * sound.rate)),
        ("alimiter", f"limit={_factor(ceiling):.6f}:release=20:level=0:latency=1"),
        ("aresample", str(sound.rate)),
        ("aformat", "flt"),
    )
    return map(samples_of, _filtered(pieces, sound, *filters))


def _filtered(pieces: Iterable[Samples], sound: SoundStream, *filters: Filter) -> Iterator[av.AudioFrame]:
    graph = _graph("flt", sound.rate, sound.layout, *filters)
    for frame in chain(_frames(pieces, sound), [None]):
        graph.push(frame)
        yield from ready_frames(graph)


def _frames(pieces: Iterable[Samples], sound: SoundStream) -> Iterator[av.AudioFrame]:
    done = 0
    for piece in pieces:
        frame = sound_frame(piece, sound.rate, sound.layout)
        frame.pts, frame.time_base = done, Fraction(1, sound.rate)
        done += frame.samples
        yield frame


def _graph(format: str, rate: int, layout: str, *filters: Filter) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = "abuffer", f"sample_fmt={format}:sample_rate={rate}:channel_layout={layout}:time_base=1/{rate}"
    steps = [graph.add(*step) for step in (source, *filters)]
    graph.link_nodes(*steps, graph.add("abuffersink")).configure()
    return graph


def _within(pieces: Iterable[Samples], skipped: int, count: int) -> Pieces:
    for piece in pieces:
        kept = piece[:, skipped : skipped + count]
        skipped, count = max(0, skipped - piece.shape[1]), count - kept.shape[1]
        if kept.size:
            yield kept


def _is_short(sound: SoundStream) -> bool:
    return sound.total * _READINGS < sound.rate * _BLOCK_READINGS


def _factor(decibels: float) -> float:
    return 10 ** (decibels / 20)


def _decibels(factor: float) -> float:
    return 20 * math.log10(factor)
