"""Says what a clip of the demo's world shows and plays, from its pixels and samples alone.

Places and areas are in pixels of the small canvas, whatever the clip's own is.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from comfyui_h3.h3.weights.demo import COLOURS, DIRECTIONS, WIDTH

Array = NDArray[np.float64]
FPS, SAMPLE_RATE = 24, 32_000
LARGEST_STEP = 6  # pixels from one frame to the next, beyond which the object has jumped
_LEAST_CONTRAST = 80  # levels from the background, in some channel
_AREAS = 400, 1000  # pixels: one object of about 700, and not none or two


class Sighting(NamedTuple):
    """For each frame."""

    centres: Array  # [frames, (x, y)] in pixels
    colours: Array  # [frames, RGB] in 0 to 1
    areas: Array
    corners: Array  # how much of its bounding square the object fills
    edges: Array  # how many of the frame's own pixels the object takes to fade into the background
    flaws: Array  # the share of the object's area by which it differs from a true ball or box
    pitches: Array  # Hz
    pans: Array  # 0 is left, 1 right

    def part(self, first: int, stop: int | None = None) -> "Sighting":
        return Sighting(*(each[first:stop] for each in self))

    @property
    def has_one_object(self) -> bool:
        return bool(((_AREAS[0] < self.areas) & (self.areas < _AREAS[1])).mean() >= 0.95)

    @property
    def steps(self) -> Array:
        return np.linalg.norm(np.diff(self.centres, axis=0), axis=1)

    def colour(self, known: Mapping[str, Sequence[float]] = COLOURS) -> str | None:
        """The one that nine frames in ten are nearest to."""
        nearest = np.linalg.norm(self.colours[:, None] - np.array(list(known.values())), axis=2).argmin(1)
        counts = np.bincount(nearest)
        is_steady = self.has_one_object and counts.max() >= 0.9 * len(nearest)
        return list(known)[counts.argmax()] if is_steady else None

    @property
    def shape(self) -> str:
        return "box" if np.median(self.corners) > (1 + np.pi / 4) / 2 else "ball"

    @property
    def direction(self) -> str | None:
        """Of its travel from the first frames to the last: None below a quarter of a pixel a frame."""
        travel = np.median(self.centres[-3:], axis=0) - np.median(self.centres[:3], axis=0)
        along = {name: float(travel @ heading) for name, heading in DIRECTIONS.items()}
        best = max(along, key=along.__getitem__)
        return best if self.has_one_object and along[best] >= len(self.centres) / 4 else None

    @property
    def is_smooth(self) -> bool:
        return self.has_one_object and bool(self.steps.max() <= LARGEST_STEP)


def watch(path: Path) -> Sighting:
    with av.open(str(path)) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    with av.open(str(path)) as file:
        resampler = av.AudioResampler("fltp", "stereo", SAMPLE_RATE)
        pieces = [piece.to_ndarray() for frame in file.decode(audio=0) for piece in resampler.resample(frame)]
    return sight(frames, np.concatenate(pieces, axis=1))


def sight(frames: NDArray[np.uint8], sound: NDArray[np.float32]) -> Sighting:
    seen = [_object(frame.astype(float)) for frame in frames]
    heard = [_tone(sound, frame) for frame in range(len(frames))]
    return Sighting(*map(np.array, zip(*seen, strict=True)), *map(np.array, zip(*heard, strict=True)))


def agreement(sightings: Sequence[Sighting]) -> tuple[float, float]:
    """Over all the clips' frames: the correlation of pitch with height, and of stereo position with place."""
    centres, *_, pitches, pans = map(np.concatenate, zip(*sightings, strict=True))
    return float(np.corrcoef(-centres[:, 1], pitches)[0, 1]), float(np.corrcoef(centres[:, 0], pans)[0, 1])


def _object(frame: Array) -> tuple[Array, Array, float, float, float, float]:
    scale = frame.shape[1] / WIDTH
    contrast = np.abs(frame - np.median(frame, axis=(0, 1))).max(2)
    inside = contrast > max(_LEAST_CONTRAST, contrast.max() / 2)
    if not inside.any():
        return np.zeros(2), np.zeros(3), 0, 0, np.inf, 1
    y, x = np.nonzero(inside)
    sides = [np.median(np.sort(inside.sum(axis))[-round(9 * scale) :]) for axis in (0, 1)]
    return (
        (np.array([x.mean(), y.mean()]) + 0.5) / scale,
        np.median(frame[inside], axis=0) / 255,
        len(x) / scale**2,
        len(x) / max(1, np.prod(sides)),
        _edge_width(contrast / np.median(contrast[inside])),
        _flaw(x - x.mean(), y - y.mean()),
    )


def _edge_width(coverage: Array) -> float:
    """The pixels that a ramp from 0 to 1 would take, at the slope that the outline has halfway up."""
    slopes = np.hypot(*np.gradient(coverage))[np.abs(coverage - 0.5) < 0.25]
    return float(1 / slopes.mean()) if slopes.any() else 1


def _flaw(x: Array, y: Array) -> float:
    """The share of these pixels that lie outside the better of a ball and a box of their area."""
    in_ball = x**2 + y**2 <= len(x) / np.pi
    in_box = np.maximum(np.abs(x), np.abs(y)) <= np.sqrt(len(x)) / 2
    return float(1 - max(in_ball.mean(), in_box.mean()))


def _tone(sound: NDArray[np.float32], frame: int) -> tuple[float, float]:
    part = sound[:, frame * SAMPLE_RATE // FPS : (frame + 1) * SAMPLE_RATE // FPS]
    power = np.abs(np.fft.rfft(part * np.hanning(part.shape[1]))) ** 2 + 1e-12
    left, right = np.sqrt(power.sum(1))
    return np.average(np.fft.rfftfreq(part.shape[1], 1 / SAMPLE_RATE), weights=power.sum(0)), right / (
        left + right
    )
