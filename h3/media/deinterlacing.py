"""Deinterlaces video into one whole frame for each stored frame, so that its length and times stay."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from typing import NamedTuple

import av
import av.filter


class Timed(NamedTuple):
    start: Fraction
    end: Fraction
    frame: av.VideoFrame
    was_interlaced: bool = False


def deinterlaced(frames: Iterable[Timed]) -> Iterator[Timed]:
    """Yields a video's frames, deinterlacing those tagged as interlaced. A broadcast may mix both kinds."""
    for form, run in groupby(frames, lambda timed: _interlaced_form(timed.frame)):
        yield from _filtered(form, run)


def _interlaced_form(frame: av.VideoFrame) -> str | None:
    if not frame.interlaced_frame:
        return None
    return (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1:"
        f"colorspace={frame.colorspace}:range={frame.color_range}"
    )


def _filtered(form: str | None, frames: Iterable[Timed]) -> Iterator[Timed]:
    if form is None:
        yield from frames
        return
    graph = av.filter.Graph()
    steps = graph.add("buffer", form), graph.add("bwdif", "mode=send_frame"), graph.add("buffersink")
    graph.link_nodes(*steps).configure()
    waiting: deque[Timed] = deque()  # the filter needs the next frame to finish this one
    for timed in chain(frames, [None]):
        if timed is not None:
            waiting.append(timed)
        graph.vpush(None if timed is None else timed.frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while waiting:
                frame = graph.vpull()
                yield waiting.popleft()._replace(frame=frame, was_interlaced=True)
