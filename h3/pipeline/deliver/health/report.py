"""What the health meter found, as JSON values and as text."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class SegmentLevels:
    frames: int
    brightness: float  # mean luma, 0 to 255
    contrast: float  # the standard deviation of luma within a frame, averaged over the frames
    loudness: float | None  # RMS in dB of full scale

    def __str__(self) -> str:
        loudness = "no sound" if self.loudness is None else f"loudness {self.loudness:.1f} dB"
        return f"brightness {self.brightness:.1f}, contrast {self.contrast:.1f}, {loudness}"


@dataclass(frozen=True)
class HealthReport:
    """A clip's health measures and warnings. A measure is None where the clip gives nothing to take it from."""

    frames: int
    cell_cosine: float | None  # of the segment where it is lowest
    seam_ratio: float | None
    tile_ratio: float | None
    black_frames: int
    clipped_share: float | None
    segments: list[SegmentLevels]
    warnings: list[str]
    too_small: bool = False  # to tell a grid from the picture, so that the seam ratio never warns

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> list[str]:
        measures = {
            "adjacent-cell cosine": self.cell_cosine,
            "seam ratio": self.seam_ratio,
            "tile ratio": self.tile_ratio,
        }
        taken = [f"{name} {value:.2f}" for name, value in measures.items() if value is not None]
        verdict = "see the warnings" if self.warnings else "no fault found"
        if self.too_small:
            verdict += "; too small to check for a grid"
        lines = [f"Health: {verdict} ({', '.join(taken)})." if taken else f"Health: {verdict}."]
        for number, segment in enumerate(self.segments, start=1):
            lines.append(f"Clip {number}: {segment}." if len(self.segments) > 1 else f"Levels: {segment}.")
        return [*lines, *(f"Warning: {warning}" for warning in self.warnings)]
