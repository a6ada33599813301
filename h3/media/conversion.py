"""Converts a result on its way into a file, to the size, frame rate and loudness that were asked for."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, pairwise
from typing import NamedTuple

from .pixels import Pixels, Size, filled, kept_part
from .retiming import retimed, step_between

_NTSC = Fraction(1000, 1001)
_TYPED_SLACK = 0.005  # so that 23.98 is 23.976


def exact_rate(fps: float) -> Fraction:
    """Returns the frame rate that a typed number stands for: 29.97 is 30000/1001."""
    ntsc = round(fps) * _NTSC
    if fps != round(fps) and abs(fps - ntsc) < _TYPED_SLACK:
        return ntsc
    return Fraction(fps).limit_denominator(1001)


class Scene(NamedTuple):
    """One shot of a video, from cut to cut: its frames before and after a change of frame rate."""

    old: range
    new: range
    step: Fraction  # from one new frame to the next, in old frames

    def handles(self, head: int, tail: int) -> tuple[int, int]:
        """Counts the spare frames for an editor before and after a scene, once its frame rate is changed."""
        last = len(self.old) - 1 + tail
        # Without a tail there is none, even where a whole step would reach one more of the scene's own frames.
        after = int(last / self.step) + 1 - len(self.new) if tail else 0
        return int(head / self.step), max(0, after)


@dataclass(frozen=True)
class Conversion:
    """A conversion of the finished video to the size and frame rate to export. Its length stays."""

    old_size: Size
    old_rate: Fraction
    cuts: tuple[int, ...]  # the old frames at which the scenes start, and then the end
    loops: bool
    size: Size
    rate: Fraction
    loudness: float | None = None
    steadies: bool = False  # the old rate is only the usual one of a video whose rate varies

    @property
    def changes_rate(self) -> bool:
        return self.rate != self.old_rate or self.steadies

    @property
    def changes_picture(self) -> bool:
        return self.changes_rate or self.size != self.old_size

    @property
    def scenes(self) -> list[Scene]:
        """The video's shots, each retimed alone so that no frame mixes two.

        A cut moves to the nearest new frame.
        """
        usual, scenes = self.old_rate / self.rate, []
        for start, stop in pairwise(self.cuts):
            new = range(round(start / usual), round(stop / usual))
            if stop == self.cuts[-1] and not new.stop:
                new = range(1)
            step = step_between(stop - start, max(1, len(new)), usual, self._goes_round)
            scenes.append(Scene(range(start, stop), new, step))
        return scenes

    @property
    def num_frames(self) -> int:
        return self.scenes[-1].new.stop

    def length(self, seconds: Fraction) -> Fraction:
        """Returns the exported sound's length: as long as the picture, but a loop's keeps its `seconds`."""
        return self.num_frames / self.rate if self.changes_rate and not self.loops else seconds

    def frames(self, played: Iterable[Pixels]) -> Iterator[Pixels]:
        """Yields a finished video's frames, converted to the size and frame rate to export."""
        if not self.changes_rate:
            yield from map(self.sized, played)
            return
        frames = _and_first_again(played) if self._goes_round else iter(played)
        for scene in self.scenes:
            own = islice(frames, len(scene.old) + self._goes_round)
            yield from self.scene_frames(own, scene)
            deque(own, maxlen=0)

    def scene_frames(
        self, played: Iterable[Pixels], scene: Scene, head: int = 0, tail: int = 0
    ) -> Iterator[Pixels]:
        """Yields a scene's frames at the size and frame rate of the export.

        Those that are played have `head` more before the scene and `tail` after.
        """
        before, after = scene.handles(head, tail)
        # Interpolation is slow, so it gets the smaller picture.
        shrinks = math.prod(self.size) < math.prod(self.old_size)
        frames = map(self.sized, played) if shrinks else played
        count, start = before + len(scene.new) + after, head - before * scene.step
        return map(self.sized, retimed(frames, count, scene.step, start) if count else ())

    def sized(self, pixels: Pixels) -> Pixels:
        return pixels if pixels.shape[1::-1] == self.size else filled(pixels, self.size)

    def size_notes(self) -> list[str]:
        if self.size == self.old_size:
            return []
        kept, steps = kept_part(self.old_size, self.size), []
        if kept != self.old_size:
            steps.append(f"cropped to its middle {kept}")
        if kept != self.size:
            steps.append(f"scaled to {self.size}")
        return [f"The picture of {self.old_size} was {' and '.join(steps)}."]

    def rate_notes(self) -> list[str]:
        if not self.changes_rate:
            return []
        is_interpolated = any(scene.step.denominator != 1 for scene in self.scenes)
        how = "by following the motion between frames" if is_interpolated else "with no frame made up"
        old = "a varying rate" if self.steadies else f"{float(self.old_rate):.5g}"
        return [f"The picture was converted from {old} to {float(self.rate):.5g} fps, {how}."]

    @property
    def _goes_round(self) -> bool:
        return self.loops and len(self.cuts) == 2


def _and_first_again(frames: Iterable[Pixels]) -> Iterator[Pixels]:
    first: list[Pixels] = []
    for pixels in frames:
        first = first or [pixels]
        yield pixels
    yield from first
