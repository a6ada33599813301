"""The part of a video or a sound that the user picked."""

from dataclasses import dataclass
from fractions import Fraction

from ..base.reporting import H3Error

MAX_START_SECONDS = 86_400


@dataclass(frozen=True)
class TimeRange:
    start: Fraction = Fraction(0)
    seconds: Fraction | None = None  # None runs to the end

    def narrowed(self, name: str, start: float, seconds: float | None = None) -> "TimeRange":
        """Returns a shorter part of this time range. `start` counts from this range's own start."""
        if not 0 <= start <= MAX_START_SECONDS:
            raise H3Error(
                f"{name}: a start time of {start:g} s is out of range. Use 0 to {MAX_START_SECONDS:,}."
            )
        skipped = _exact(start)
        lengths = [] if seconds is None else [_exact(seconds)]
        if self.seconds is not None:
            lengths.append(max(self.seconds - skipped, Fraction(0)))
        return TimeRange(self.start + skipped, min(lengths, default=None))

    def describe_overrun(self, name: str, length: Fraction) -> str:
        return f"{name} lasts {float(length):.2f} s, so a start at {float(self.start):g} s is past its end."

    def describe_cut(self, seconds: float) -> str:
        return f"cut to the part from {float(self.start):.2f} to {self.start + seconds:.2f} s"


WHOLE = TimeRange()


def _exact(seconds: float) -> Fraction:
    return Fraction(seconds).limit_denominator(1_000_000)
