"""The soundtrack: the user's own sound along a film. The picture is made against it, and the MP4 carries it."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..diffusion.geometry import FPS, SAMPLE_RATE, samples_in
from .sound import Sound

CUT_FADE = 160  # samples on each side of a cut: 5 ms, which is heard as neither a click nor a gap
CUT_RISE = np.sin(np.linspace(0, np.pi / 2, CUT_FADE, dtype=np.float32)) ** 2


@dataclass(frozen=True, eq=False)
class Soundtrack:
    samples: NDArray[np.float32]  # [2, samples] at 32 kHz; all of it, so that later clips can go on with it
    start: int = 0  # the film's frame that it starts at. Before that, the sound is the model's
    source: str = ""  # the digest of the sound last laid in it

    def during(self, first: int, frames: int) -> NDArray[np.float32]:
        """Returns the soundtrack's samples for these frames of the film, with silence where it has none."""
        begin = samples_in(first) - samples_in(self.start)
        part = np.zeros((2, samples_in(first + frames) - samples_in(first)), np.float32)
        heard = self.samples[:, max(0, begin) : max(0, begin + part.shape[1])]
        part[:, max(0, -begin) :][:, : heard.shape[1]] = heard
        return part

    def frames_left(self, first: int) -> int:
        """Counts the film's frames from `first` on that the soundtrack still reaches."""
        left = self.samples.shape[1] + samples_in(self.start) - samples_in(first)
        return max(0, math.ceil((left - 1) * FPS / SAMPLE_RATE))  # less a sample, which is only rounding

    def notes(self, first: int, frames: int) -> list[str]:
        """Returns a note if the soundtrack ends before a clip's new frames do, or lasts beyond them."""
        left = self.frames_left(first)
        if left < frames:
            return [
                f"The soundtrack fills {left / FPS:.2f} of the clip's {frames / FPS:.2f} s. The rest is silent."
            ]
        if left > frames:
            return [f"{(left - frames) / FPS:.2f} s of the soundtrack are left, for any clips that follow."]
        return []

    def since(self, first: int) -> "Soundtrack":
        """Returns the soundtrack for a film that leaves out the frames before `first`."""
        return Soundtrack(self.samples[:, samples_in(first) - samples_in(self.start) :], 0, self.source)


def lay(before: Soundtrack | None, sound: Sound | None, first: int, is_cut: bool = False) -> Soundtrack | None:
    """Returns a film's soundtrack with `sound` starting at frame `first`. A sound already playing goes on."""
    if sound is None:
        return before
    source = hashlib.sha256(np.ascontiguousarray(sound.samples).data).hexdigest()
    if before is None:
        return Soundtrack(sound.samples, first, source)
    if before.source == source:
        return before
    so_far = before.during(before.start, first - before.start)
    samples, join = np.concatenate([so_far, sound.samples], axis=1), so_far.shape[1]
    if is_cut:
        for side in samples[:, join:], samples[:, :join][:, ::-1]:
            side[:, :CUT_FADE] *= CUT_RISE[: side.shape[1]]
    return Soundtrack(samples, before.start, source)
