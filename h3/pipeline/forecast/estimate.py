"""Adds up a render's work and memory into its forecast, and words that for the user."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.memory import SPARE_BYTES
from ...diffusion.geometry import CANVAS_STEP, GROUP_FRAMES, MIN_TRAINED_FRAMES, Canvas, ClipShape, nearest_side
from .timings import Timings, Work

_LEAST_SIDE = 256  # of a size that is worth suggesting
_GB = 1e9


class Need(NamedTuple):
    """The memory that one stage of a render needs on its device."""

    shape: ClipShape | None  # of its clip, or None if a smaller clip would need no less
    least: Callable[[ClipShape | None], int]  # for such a clip, with all that can be streamed left out
    full: int = 0  # with all its weights loaded, if that is more


@dataclass
class Tally:
    """The work and the memory of a render, as its rehearsal finds them."""

    work: list[Work] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    rows: int = 0  # of the longest sequence

    def needs_bytes(self, least: int) -> None:
        self.needs.append(Need(None, lambda shape: least))

    def needs_for(self, shape: ClipShape, least: Callable[[ClipShape], int], full: int = 0) -> None:
        self.needs.append(Need(shape, lambda other: least(other or shape), full))


@dataclass(frozen=True)
class Forecast:
    """What a request will take, as `H3Pipeline.dry_run` and `--dry-run` tell it. Memory is the device's."""

    rows: int  # in the longest sequence that the diffusion model sees
    tflop: float  # of all the networks, for the whole request, as with exact attention
    fits: bool
    seconds: float | None  # None until this device has sampled with this model
    memory_gb: float  # the least that it can run in, with the weights streamed and in low-memory mode
    full_memory_gb: float  # with all the weights loaded
    free_memory_gb: float
    would_fit: list[dict[str, int]]  # if it does not: sizes that do, as `width`, `height` and `num_frames`

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """Returns the forecast in words, with what would fit if this does not."""
        rows, need, free = self.rows, math.ceil(10 * self.memory_gb) / 10, self.free_memory_gb
        tflop = f"{self.tflop:,.0f}" if self.tflop >= 100 else f"{self.tflop:.3g}"
        if not self.fits:
            return [
                f"Warning: {rows:,} rows do not fit. They need {need:.1f} GB, and {free:.1f} GB are free.",
                *self._remedies(),
            ]
        if self.seconds is None:
            return [
                f"Forecast: {rows:,} rows and {tflop} TFLOP. It fits, in {need:.1f} of {free:.1f} GB. The time "
                "is known after one render."
            ]
        return [
            f"Forecast: {rows:,} rows and {tflop} TFLOP. It fits, in {need:.1f} of {free:.1f} GB, and takes "
            f"about {describe_time(self.seconds)}."
        ]

    def _remedies(self) -> Iterator[str]:
        for size in self.would_fit:
            yield f"It would fit at {size['width']}×{size['height']} with num_frames {size['num_frames']}."
        if not self.would_fit:
            yield "No smaller clip would fit. Close other programs, or use fewer references or smaller files."


def describe_time(seconds: float) -> str:
    """Rounds a duration for reading, in symbols that need no translation."""
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if minutes < 90:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min"


def forecast_of(tally: Tally, timings: Timings, free_bytes: int) -> Forecast:
    """Returns the forecast of a rehearsed render, on a device that could give it `free_bytes`."""
    room = max(0, free_bytes - SPARE_BYTES // 2)  # the rest is for workspaces and the allocator's gaps
    least = max((need.least(None) for need in tally.needs), default=0)
    full = max([least, *(need.full for need in tally.needs)])
    smaller = [] if least <= room else _fitting_shapes(tally.needs, room)
    return Forecast(
        rows=tally.rows,
        tflop=sum(work.flops for work in tally.work) / 1e12,
        fits=least <= room,
        seconds=total_seconds(tally.work, timings),
        memory_gb=least / _GB,
        full_memory_gb=full / _GB,
        free_memory_gb=room / _GB,
        would_fit=[
            {"width": shape.canvas.width, "height": shape.canvas.height, "num_frames": shape.frames}
            for shape in smaller
        ],
    )


def total_seconds(pieces: Sequence[Work], timings: Timings) -> float | None:
    """Adds up the time of some work, or returns None if its sampling was never timed.

    Another network that was never timed is taken to do its FLOPs as fast as the sampling does.
    """
    timed = [(work, timings.seconds(work)) for work in pieces]
    if any(work.is_step and seconds is None for work, seconds in timed):
        return None
    total = sum(work.share * seconds for work, seconds in timed if seconds is not None)
    untimed = sum(work.share * work.flops for work, seconds in timed if seconds is None)
    if not untimed:
        return total
    steps = [(work.flops, seconds) for work, seconds in timed if work.is_step and seconds is not None]
    if not steps:
        return None
    return total + untimed * sum(seconds for _, seconds in steps) / sum(flops for flops, _ in steps)


def _fitting_shapes(needs: Sequence[Need], room: int) -> list[ClipShape]:
    """Finds the longest clip of the same size, and the largest of the same length, that fit in `room`.

    If neither exists, it tries the shortest clip at smaller sizes.
    """
    shape = max(needs, key=lambda need: need.least(None)).shape
    if shape is None:
        return []
    deciding = [need for need in needs if need.shape in (None, shape)]

    def first_fitting(shapes: Iterable[ClipShape]) -> list[ClipShape]:
        for each in shapes:
            if all(need.least(each) <= room for need in deciding):
                return [each]
        return []

    lengths = range(shape.frames - GROUP_FRAMES, MIN_TRAINED_FRAMES - 1, -GROUP_FRAMES)
    canvases = list(_smaller(shape.canvas))
    found = first_fitting(ClipShape(shape.canvas, frames) for frames in lengths)
    found += first_fitting(ClipShape(canvas, shape.frames) for canvas in canvases)
    if found or not lengths:
        return found
    return first_fitting(ClipShape(canvas, lengths[-1]) for canvas in canvases)


def _smaller(canvas: Canvas) -> Iterator[Canvas]:
    """Yields ever smaller canvases of about the same shape."""
    short = min(canvas.width, canvas.height)
    for side in range(short - CANVAS_STEP, _LEAST_SIDE - 1, -CANVAS_STEP):
        yield Canvas(nearest_side(canvas.width * side / short), nearest_side(canvas.height * side / short))
