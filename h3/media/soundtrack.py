"""Lays the user's sound along a film as its soundtrack, which only the model hears at 32 kHz."""

import hashlib
import math
import sys
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ..diffusion.geometry import FPS, SAMPLE_RATE, samples_in
from .pacing import OWN_PACE, stretched
from .sound import Recording, Sound, paste, resampled

_FADE_SECONDS = 0.005  # on a side of a join, which is heard as neither a click nor a gap
_FEWEST_TO_FADE = 4  # samples
_SHARPER = 1.5  # a join that bends the wave this much more than anything near it is a click


def fade_rise(rate: int = SAMPLE_RATE, most: int = sys.maxsize) -> NDArray[np.float32]:
    """Returns the gains with which a sound fades in at a join, in at most so many samples."""
    return np.sin(np.linspace(0, np.pi / 2, min(round(_FADE_SECONDS * rate), most), dtype=np.float32)) ** 2


def ease_into(sound: NDArray[np.float32], join: int, rate: int) -> None:
    """Takes the click out of a join in place, and changes no sample from `join` on.

    What comes before fades into a mirror image of what follows, which meets that at its own level and slope.
    """
    rise = fade_rise(rate, max(0, min(join, sound.shape[1] - join - 1)))
    count = len(rise)
    if count < _FEWEST_TO_FADE:
        return
    bends = np.abs(np.diff(sound[:, join - count : join + count], 2)).max(0)
    across = [count - 2, count - 1]
    if bends[across].max() > _SHARPER * np.delete(bends, across).max():
        mirrored = 2 * sound[:, join, None] - sound[:, join + count : join : -1]
        before = sound[:, join - count : join]
        before += rise * (mirrored - before)


@dataclass(frozen=True, eq=False)
class Soundtrack:
    """The user's sound under a film: all of it, so that later clips can go on with it."""

    samples: NDArray[np.float32]  # [2, samples] at 32 kHz, as the model hears it
    start: int = 0  # the film's frame that it starts at. Before that, the sound is the model's
    source: str = ""  # the digest of the sound last laid in it
    own: Recording | None = None  # as the viewer hears it, unless that is `samples`
    gaps: tuple[tuple[int, int], ...] = ()  # the recording's samples between two sounds, which the model fills
    is_padded: bool = True  # silence follows its end. Otherwise the model's sound does
    pace: Fraction = OWN_PACE  # the film's frames in a second of `own`. `samples` are stretched to 24

    @property
    def recording(self) -> Recording:
        return self.own or Recording(self.samples, SAMPLE_RATE)

    @property
    def rate(self) -> int:
        return self.recording.rate

    def during(self, first: int, frames: int) -> NDArray[np.float32]:
        """Returns the soundtrack at the model's rate for these frames of the film, padded with silence."""
        return self._part(self.samples, SAMPLE_RATE / OWN_PACE, first, frames)

    def played(self, first: int, frames: int) -> NDArray[np.float32]:
        """Returns the user's own samples for these frames of the film, with silence where there are none."""
        return self._part(self.recording.samples, self.rate / self.pace, first, frames)

    def gaps_during(self, first: int, frames: int) -> list[tuple[float, float]]:
        """Lists the frame ranges with no soundtrack, where the model makes the sound, counted from `first`."""
        zero, stop = self._sample_at(first), self._sample_at(first + frames)
        parts = [(max(start, zero) - zero, min(end, stop) - zero) for start, end in self._all_gaps]
        each = (stop - zero) / frames
        return [(start / each, end / each) for start, end in parts if end - start > 1]  # one is only rounding

    def is_heard(self, first: int, frames: int) -> bool:
        """Says whether any of these frames has the soundtrack, and not the model's sound."""
        start, stop = self._sample_at(first), self._sample_at(first + frames)
        return not any(begins <= start + 1 and stop <= ends for begins, ends in self._all_gaps)

    def frames_left(self, first: int) -> int:
        """Counts the film's frames from `first` on that the soundtrack still reaches."""
        left = self.samples.shape[1] + samples_in(self.start) - samples_in(first)
        return max(0, math.ceil((left - 1) * FPS / SAMPLE_RATE))  # less a sample, which is only rounding

    def notes(self, first: int, frames: int) -> list[str]:
        """Returns a note if the soundtrack ends before a clip's new frames do, or lasts beyond them."""
        left, pace = self.frames_left(first), float(self.pace)
        if left < frames:
            rest = "The rest is silent" if self.is_padded else "The model makes the rest of the sound"
            return [f"The soundtrack fills {left / pace:.2f} of the clip's {frames / pace:.2f} s. {rest}."]
        if left > frames:
            return [f"{(left - frames) / pace:.2f} s of the soundtrack are left, for any clips that follow."]
        return []

    def since(self, first: int) -> "Soundtrack":
        """Returns the soundtrack for a film that leaves out the frames before `first`."""
        skipped = self._sample_at(first)
        return replace(
            self,
            samples=self.samples[:, samples_in(first) - samples_in(self.start) :],
            start=0,
            own=self.own and Recording(self.own.samples[:, skipped:], self.rate),
            gaps=tuple((max(0, start - skipped), end - skipped) for start, end in self.gaps if end > skipped),
        )

    def with_padding(self, is_padded: bool, first: int) -> "Soundtrack":
        """Returns the soundtrack extended by silence or generated sound, from frame `first` on."""
        if is_padded == self.is_padded:
            return self
        return replace(self if self.frames_left(first) else self._until(first), is_padded=is_padded)

    def ending_at(self, frame: int) -> "Soundtrack":
        """Returns the soundtrack up to this frame of the film, with the model's sound after it."""
        return replace(self._until(frame), is_padded=False)

    def followed_by(self, other: "Soundtrack", is_cut: bool) -> "Soundtrack":
        """Returns this soundtrack up to where another starts, and then that, at the higher of their rates."""
        rate = max(self.rate, other.rate)
        before, other = self._at_rate(rate)._until(other.start), other._at_rate(rate)
        samples, join = np.concatenate([before.samples, other.samples], axis=1), before.samples.shape[1]
        if is_cut:
            for side in samples[:, join:], samples[:, :join][:, ::-1]:
                side[:, : len(fade_rise())] *= fade_rise()[: side.shape[1]]
        own = np.concatenate([before.recording.samples, other.recording.samples], axis=1)
        join = before.recording.samples.shape[1]
        ease_into(own, join, rate)
        gaps = (*before.gaps, *((start + join, end + join) for start, end in other.gaps))
        return replace(other, samples=samples, start=self.start, own=Recording(own, rate), gaps=gaps)

    def at_own_pace(self) -> "Soundtrack":
        """Returns the soundtrack timed for a film that plays at 24 fps, as one with no source video does."""
        if self.pace == OWN_PACE:
            return self
        scale = SAMPLE_RATE * self.pace / (self.rate * FPS)
        gaps = tuple(
            (int(start * scale), min(int(end * scale), self.samples.shape[1])) for start, end in self.gaps
        )
        return Soundtrack(self.samples, self.start, self.source, None, gaps, self.is_padded)

    def lay_over(self, sound: NDArray[np.float32]) -> None:
        """Writes the user's own samples into the model's sound, which starts with the film and is at `rate`."""
        zero, total = -self._sample_at(0), sound.shape[1]
        inner = [min(zero + edge, total) for gap in ((0,), *self._all_gaps) for edge in gap]
        edges = [0, *inner, total, total]
        for index in range(1, len(edges) - 2, 2):
            previous, start, stop, following = edges[index - 1 : index + 3]
            sound[:, start:stop] = 0
            paste(self.recording.samples, sound[:, start:stop], zero - start)
            ease_into(sound[:, previous:stop], start - previous, self.rate)
            ease_into(sound[:, start:following][:, ::-1], following - stop, self.rate)

    @property
    def _all_gaps(self) -> tuple[tuple[int, int], ...]:
        return self.gaps if self.is_padded else (*self.gaps, (self.recording.samples.shape[1], sys.maxsize))

    def _sample_at(self, frame: int) -> int:
        return round(frame * self.rate / self.pace) - round(self.start * self.rate / self.pace)

    def _part(
        self, samples: NDArray[np.float32], each: Fraction, first: int, frames: int
    ) -> NDArray[np.float32]:
        """Cuts out the soundtrack's samples for a range of the film's frames, at `each` samples a frame."""
        part = np.zeros((2, round((first + frames) * each) - round(first * each)), np.float32)
        paste(samples, part, round(self.start * each) - round(first * each))
        return part

    def _until(self, frame: int) -> "Soundtrack":
        """Returns the soundtrack cut, or filled out with a gap or silence, so that it ends at this frame."""
        span, stop = (self.start, frame - self.start), self._sample_at(frame)
        return replace(
            self,
            samples=self.during(*span),
            own=self.own and Recording(self.played(*span), self.rate),
            gaps=tuple((start, min(end, stop)) for start, end in self._all_gaps if start < stop),
        )

    def _at_rate(self, rate: int) -> "Soundtrack":
        if rate == self.rate:
            return self
        gaps = tuple((start * rate // self.rate, end * rate // self.rate) for start, end in self.gaps)
        return replace(self, own=Recording(resampled(*self.recording, rate), rate), gaps=gaps)


def source_of(sound: Sound) -> str:
    """Hashes a sound, so that a film's soundtrack can recognise one that is playing already."""
    return hashlib.sha256(np.ascontiguousarray(sound.samples).data).hexdigest()


def lay(
    before: Soundtrack | None,
    sound: Sound | None,
    first: int,
    is_cut: bool = False,
    pads: bool = False,
    pace: Fraction = OWN_PACE,
) -> Soundtrack | None:
    """Returns a film's soundtrack with `sound` starting at frame `first`. A sound already playing goes on."""
    if sound is None:
        return before.with_padding(True, first) if before is not None and pads else before
    new = Soundtrack(sound.samples, first, source_of(sound), sound.own, is_padded=pads)
    if pace != OWN_PACE:
        new = replace(new, samples=stretched(new.samples, pace / FPS), own=new.recording, pace=pace)
    if before is None:
        return new
    if before.source != new.source:
        return before.followed_by(new, is_cut)
    if before.own is None and before.samples.shape == new.samples.shape and not before.gaps:
        before = replace(before, own=new.own)  # earlier releases saved only what the model hears
    return before.with_padding(pads, first)


def resampling_notes(result: Soundtrack | None, *parts: Soundtrack | None) -> list[str]:
    """Returns a note if joining soundtracks of different rates has resampled one of them."""
    if result is None:
        return []
    return [
        f"A film has one sample rate, so its {part.rate / 1000:g} kHz soundtrack is resampled to "
        f"{result.rate / 1000:g} kHz."
        for part in parts
        if part is not None and part.rate < result.rate
    ]
