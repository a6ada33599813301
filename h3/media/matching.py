"""Brings a video to the size and the frame rate of another, in its own colours and depth."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain, pairwise

import av
import numpy as np
from PIL import Image

from ..base.reporting import Note
from .pacing import between
from .pictures import Fit, Picture
from .pixels import Pixels, deep_pixels, filled, kept_part, pasted, resized
from .time_range import WHOLE
from .video import Frame, Video

_NEAR = Fraction(1, 10)  # of a frame: a moment this close to one shows that frame itself
_MOST_DRIFT = Fraction(1, 500)  # between two rates that count as one, as 29.97 and 30 do
_LONGEST_STEP = Fraction(1, 5)  # seconds. A frame that lasts longer stands still, as in a screen recording

Timed = tuple[Fraction, Frame]


def at_size(video: Video, size: tuple[int, int], fit: Fit) -> Video:
    """Returns a video whose frames are scaled to a size, and cropped, padded or stretched to its shape."""

    def fitted(pixels: Pixels) -> Pixels:
        if fit is not Fit.PAD:
            return resized(pixels, size) if fit is Fit.STRETCH else filled(pixels, size)
        inner = kept_part(size, (pixels.shape[1], pixels.shape[0]))
        corner = (size[0] - inner.width) // 2, (size[1] - inner.height) // 2
        return pasted(resized(pixels, inner), np.zeros((size[1], size[0], 3), pixels.dtype), corner)

    def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
        with closing(video.frames(moment, note)) as own:
            yield from (_drawn(video, fitted, frame) for frame in own)

    return replace(video, frames=frames)


def needs_interpolation(video: Video, rate: Fraction) -> bool:
    """Says whether a video's own frames would move unevenly at a rate, more often than once in 500."""
    step = video.rate / rate
    return abs(step - round(step)) > _MOST_DRIFT * step


def at_rate(video: Video, seconds: Fraction, rate: Fraction) -> Video:
    """Returns a video that lasts `seconds` at another frame rate, with frames interpolated if it needs them."""
    total = max(1, round(seconds * rate))
    near = _NEAR if needs_interpolation(video, rate) else Fraction(1, 2)

    def shown(time: Fraction, before: Timed, after: Timed | None) -> Frame:
        if after is None or not 0 < after[0] - before[0] <= _LONGEST_STEP:
            return before[1]
        share = (time - before[0]) / (after[0] - before[0])
        if share <= near:
            return before[1]
        if share >= 1 - near:
            return after[1]
        return _drawn(video, partial(between, share=share), before[1], after[1])

    def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
        index = min(max(0, int(moment * rate)), total - 1)
        with closing(video.picked_frames(index / rate, note)) as own:
            steady = ((video.position(time, video.rate) / video.rate, frame) for time, frame in own)
            ended: Iterator[Timed | None] = chain(steady, [None])
            for before, after in pairwise(ended):
                assert before is not None
                while index < total and (after is None or index / rate < after[0]):
                    yield replace(
                        shown(index / rate, before, after), start=index / rate, end=(index + 1) / rate
                    )
                    index += 1

    return replace(video, rate=rate, frames=frames, time_range=WHOLE, stored=None)


def _drawn(video: Video, draw: Callable[..., Pixels], *sources: Frame) -> Frame:
    """Builds a video frame whose pixels `draw` computes from `sources`, at the time of the first."""
    first = sources[0]

    def load() -> Picture:
        pictures = [frame.load() for frame in sources]
        levels = draw(*(np.asarray(picture.image) for picture in pictures))
        return replace(pictures[0], image=Image.fromarray(levels))

    def shaped() -> av.VideoFrame:
        pixels = draw(*(deep_pixels(frame.decoded) for frame in sources if frame.decoded is not None))
        return av.VideoFrame.from_ndarray(pixels, format="gbrp16le")

    is_deep = video.is_recoloured or (video.inventory is not None and video.inventory.bits > 8)
    if not is_deep or first.shaped is None:
        return Frame(first.start, first.end, load)
    return Frame(first.start, first.end, load, shaped, first.is_recoloured)
