"""The geometry of outpainting: two generated margins around a video that keeps all of its pixels."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

import numpy as np
from PIL import Image

from ..base.reporting import Note
from ..diffusion.geometry import CANVAS_STEP, Canvas
from .footage import Composite, Footage, FramesFrom
from .pictures import Picture
from .pixels import Pixels, resized, widened
from .video import Frame, Video

_LEAST_SHARE = 0.95  # of a margin's length on the canvas, to which it may be squeezed to fill whole rows
_EDGE = 4  # pixels of the canvas, just inside the video, in which its colours are compared with the model's
_PATCH = 16  # and the pixels along that edge which are averaged


@dataclass(frozen=True)
class Margins:
    """The two margins that outpainting adds to a video: left and right, or above and below.

    On the canvas, the video fills whole rows. So the model sees all of it, and goes on from its very edge.
    """

    own_size: tuple[int, int]
    length: int  # of each, in pixels of the result
    is_upright: bool  # they lie above and below
    canvas: Canvas

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the outpainted video."""
        return self.own_size[0] + 2 * self.corner[0], self.own_size[1] + 2 * self.corner[1]

    @property
    def corner(self) -> tuple[int, int]:
        """The left and top of the original video within the outpainted frame."""
        return (0, self.length) if self.is_upright else (self.length, 0)

    @property
    def rows(self) -> int:
        """How many 32-pixel patches wide each outpainted margin is, at the size that the model works at."""
        side = self.canvas.height if self.is_upright else self.canvas.width
        wanted = side * self.length / self.size[self.is_upright] / CANVAS_STEP
        return max(1, min(math.ceil(_LEAST_SHARE * wanted), (side // CANVAS_STEP - 1) // 2))

    @property
    def inner_size(self) -> tuple[int, int]:
        """The original video's width and height within the frame that the model outpaints."""
        width, height, both = self.canvas.width, self.canvas.height, 2 * self.rows * CANVAS_STEP
        return (width, height - both) if self.is_upright else (width - both, height)

    def on_canvas(self, video: Video) -> Video:
        """Pads a video to the outpainted shape, as the model's input.

        Mirror images fill the margins, as bars would tint its edges.
        """

        def padded(frame: Frame) -> Picture:
            picture, margin = frame.load(), self.rows * CANVAS_STEP
            inner = self._turned(resized(np.asarray(picture.image), self.inner_size))
            levels = self._turned(np.pad(inner, ((0, 0), (margin, margin), (0, 0)), "symmetric"))
            return replace(picture, image=Image.fromarray(levels))

        def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
            with closing(video.frames(moment, note)) as own:
                yield from (Frame(frame.start, frame.end, partial(padded, frame)) for frame in own)

        return replace(video, frames=frames)

    def around(self, made: Pixels, own: Pixels) -> Pixels:
        """Scales the generated margins of an outpainted frame to full size, leaving room for `own`."""
        own = resized(own, self.own_size)  # a recorded call or stream may change its size on the way
        if made.dtype == np.uint16:
            own = widened(own)
        result = np.zeros((*self.size[::-1], 3), made.dtype)
        made, own, target = self._turned(made), self._turned(own), self._turned(result)
        target[:, : self.length] = self._first_margin(made, own)
        target[:, -self.length :] = self._first_margin(made[:, ::-1], own[:, ::-1])[:, ::-1]
        return result

    def _first_margin(self, made: Pixels, own: Pixels) -> Pixels:
        """Returns an outpainted frame's left margin, with its colours matched to the video where they meet."""
        edge = self.rows * CANVAS_STEP
        scale = own.shape[1] / (made.shape[1] - 2 * edge)
        shown = min(edge, max(1, round(self.length / scale)))
        margin = resized(made[:, edge - shown : edge], (self.length, len(own)))

        # The VAE never gives colours back exactly, and in a plain sky a step of two levels shows as a line.
        strips = own[:, : math.ceil(_EDGE * scale)], made[:, edge : edge + _EDGE]
        wanted, found = (resized(strip, (1, len(made) // _PATCH))[:, 0].astype(float) for strip in strips)
        places = (np.arange(len(own)) + 0.5) * len(wanted) / len(own) - 0.5
        misses = np.dstack([np.interp(places, range(len(miss)), miss)[:, None] for miss in (wanted - found).T])
        reach = min(self.length, math.ceil(CANVAS_STEP * scale))
        near = margin[:, -reach:] + misses * np.linspace(0, 1, reach + 1)[1:, None]
        return np.hstack([margin[:, :-reach], np.rint(near).clip(0, np.iinfo(own.dtype).max).astype(own.dtype)])

    def _turned(self, pixels: Pixels) -> Pixels:
        """Transposes pixels so that outpainted margins lie left and right, or turns such a view back."""
        return pixels.swapaxes(0, 1) if self.is_upright else pixels


@dataclass(frozen=True, eq=False)
class WidenedFootage(Footage):
    """The user's own video, with the outpainted margins that surround it for all of its length."""

    margins: Margins = field(kw_only=True)

    def layers(
        self, frames_from: FramesFrom, film_frames: int, first: int = 0
    ) -> Generator[Composite, None, None]:
        margins = self.margins
        on_canvas = replace(self, size=(margins.canvas.width, margins.canvas.height))
        with closing(Footage.layers(on_canvas, frames_from, film_frames, first)) as layers:
            for layer in layers:
                assert layer.own is not None and layer.made is not None
                made = margins.around(layer.made, np.asarray(layer.own.load().image))
                yield Composite(layer.start, layer.own, made, corner=margins.corner)
