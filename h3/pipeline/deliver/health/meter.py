"""Measures a clip for H3's typical faults, frame by frame, and reports what it found."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ....base.scratch import drop_mapped_pages
from ....diffusion.geometry import CELL, FPS, SAMPLE_RATE, STILL_FRAMES, samples_in
from ....media.film import Film
from ....models.vae.video import tile_starts

MIN_CELL_COSINE = 0.3
MAX_SEAM_RATIO = 1.25
MAX_STILL_SEAM_RATIO = 1.4  # single clean frames reach 1.31
MAX_TILE_RATIO = 1.2
# On fewer lines than these, a clean picture's own edges pass for a fault: without the minimum, the test scenes
# warn of a grid in 55 of 3,420 clips, and of tiles in 19 of 540. `docs/health.md` has the rates with it.
MIN_GRID_LINES, MIN_TILE_EDGES = 24, 2

_BLACK_LUMA, _BLACK_FRACTION = 8, 0.999  # a frame is black when this much of it is no brighter than this
_FADE_FRAMES = FPS // 2  # fewer black frames than this can be a fade or a cut
_SILENT_DB, _FLOOR_DB = -60, -120
_FULL_SCALE, _MAX_CLIPPED_FRACTION = 0.999, 0.001
_LEVELS = np.arange(256, dtype=np.float64)
_FLOOR = 0.01  # levels added to both sides of a ratio, so that a flat picture gives 1
_VISIBLE = 0.25  # levels; on a nearly flat picture rounding alone gives large ratios
_OUTLIERS = 1 / 4  # the fraction of the grid's lines that may be real edges, such as a letterbox's

# For one axis of the picture: the mean absolute luma step from each line of pixels to the next.
Steps = NDArray[np.float64]


@dataclass(frozen=True)
class SegmentLevels:
    frames: int
    brightness: float  # mean luma, 0 to 255
    contrast: float  # the standard deviation of luma within a frame, averaged over the frames
    loudness: float | None  # RMS in dB of full scale

    def __str__(self) -> str:
        picture = f"brightness {self.brightness:.1f}, contrast {self.contrast:.1f}"
        if self.loudness is None:
            return picture
        return f"{picture}, loudness {self.loudness:.1f} dB"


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


class Contrast(NamedTuple):
    """A measure of a seam in the picture: the mean luma step across some lines, and on others to compare."""

    on: float
    beside: float

    @property
    def ratio(self) -> float:
        return (self.on + _FLOOR) / (self.beside + _FLOOR)

    def exceeds(self, limit: float) -> bool:
        return self.ratio > limit and self.on - self.beside > _VISIBLE


@dataclass
class _Sums:
    """Running sums of brightness, contrast and sound energy over one segment."""

    frames: int = 0
    brightness: float = 0
    contrast: float = 0
    samples: int = 0
    energy: float = 0

    def levels(self) -> SegmentLevels:
        loudness = _decibels(self.energy / self.samples) if self.samples else None
        return SegmentLevels(self.frames, self.brightness / self.frames, self.contrast / self.frames, loudness)


class HealthMeter:
    """A meter of a clip's health, by running sums. Given the `film`, it also measures latents and segments."""

    def __init__(self, film: Film | None = None) -> None:
        self._film = film
        self._cuts = film.starts[1:] if film else []  # the frames at which one segment gives way to the next
        self._segments = [_Sums() for _ in range(len(self._cuts) + 1)]
        self._steps: list[Steps] = []
        self._frames = self._black_frames = self._sound_position = self._clipped = 0
        self.is_sound_kept = False  # it is the user's own video's, so nothing in it is the model's fault

    def add_frame(self, frame: NDArray[np.uint8]) -> None:
        """Measures the next frame: [height, width, 3] RGB, of the same size as the others."""
        image = Image.fromarray(frame).convert("L")
        fractions = np.array(image.histogram()) / (image.width * image.height)
        brightness = float(fractions @ _LEVELS)
        sums = self._segments[sum(cut <= self._frames for cut in self._cuts)]
        sums.frames += 1
        sums.brightness += brightness
        sums.contrast += math.sqrt(fractions @ (_LEVELS - brightness) ** 2)
        if fractions[: _BLACK_LUMA + 1].sum() >= _BLACK_FRACTION:
            self._black_frames += 1
        self._frames += 1

        luma = np.asarray(image)
        steps = [_line_steps(luma), _line_steps(luma.T)]
        self._steps = [old + new for old, new in zip(self._steps, steps, strict=True)] if self._steps else steps

    def add_sound(self, sound: NDArray[np.float32], rate: int = SAMPLE_RATE) -> None:
        """Measures the sound or its next piece, as [channels, samples]. `rate` places a film's joins."""
        cuts = [max(0, samples_in(cut, rate) - self._sound_position) for cut in self._cuts]
        for sums, part in zip(self._segments, np.split(sound, cuts, axis=1), strict=True):
            heard = np.abs(np.nan_to_num(part)).clip(max=1)
            sums.samples += heard.size
            sums.energy += float(np.square(heard).sum(dtype=np.float64))
            self._clipped += int(np.count_nonzero(heard >= _FULL_SCALE))
        self._sound_position += sound.shape[1]

    def report(self) -> HealthReport:
        """Returns the health report for all the frames and sound measured so far."""
        cosines = []
        for segment in self._film.segments if self._film else ():
            cosines.append(cell_cosine(segment.latents.video))
            drop_mapped_pages()
        axes = [steps / self._frames for steps in self._steps]
        grid, edges = (seams(axes), tile_edges(axes)) if axes else (None, [])
        too_small = bool(axes) and sum(len(steps) // CELL for steps in axes) < MIN_GRID_LINES
        samples = sum(sums.samples for sums in self._segments)
        return HealthReport(
            frames=self._frames,
            cell_cosine=min(filter(math.isfinite, cosines), default=None),
            seam_ratio=None if grid is None else grid.ratio,
            tile_ratio=median(edge.ratio for edge in edges) if edges else None,
            black_frames=self._black_frames,
            clipped_share=self._clipped / samples if samples else None,
            segments=[sums.levels() for sums in self._segments if sums.frames],
            warnings=[
                *_latent_warnings(cosines),
                *self._seam_warnings(None if too_small else grid, axes),
                *_tile_warnings(edges, axes),
                *self._black_warnings(),
                *self._sound_warnings(samples),
            ],
            too_small=too_small,
        )

    def _seam_warnings(self, grid: Contrast | None, axes: list[Steps]) -> Iterator[str]:
        limit = MAX_SEAM_RATIO if self._frames > STILL_FRAMES else MAX_STILL_SEAM_RATIO
        if grid is None or not grid.exceeds(limit):
            return
        rest = seams(axes, without_outliers=True)
        if rest and rest.exceeds(limit):
            yield (
                f"The picture shows a {CELL} px grid (seam ratio {grid.ratio:.2f}, above {limit}). Likely "
                "causes: the wrong DiT for the task (references need Ref2VA, all else FL2VA), too few steps, "
                "or a LoRA that is too strong."
            )

    def _black_warnings(self) -> Iterator[str]:
        if self._black_frames >= _FADE_FRAMES or 2 * self._black_frames > self._frames:
            yield (
                f"{self._black_frames} of {self._frames} frames are black. Unless the prompt asks for that, "
                "likely causes: an approximate attention kernel, or a damaged video VAE."
            )

    def _sound_warnings(self, samples: int) -> Iterator[str]:
        if not samples or self.is_sound_kept:
            return
        is_own = self._film is not None and self._film.soundtrack is not None
        loudness = _decibels(sum(sums.energy for sums in self._segments) / samples)
        if loudness < _SILENT_DB:
            cause = "a prompt that describes no sound, or a damaged audio VAE"
            yield (
                f"The sound is silent ({loudness:.0f} dB). Likely cause: "
                f"{'this part of the soundtrack is silent' if is_own else cause}."
            )
        if self._clipped > _MAX_CLIPPED_FRACTION * samples:
            cause = "too few steps, a LoRA that is too strong, or a cache that skips steps"
            yield (
                f"The sound clips ({self._clipped / samples:.1%} of its samples are at full scale). "
                f"Likely cause: {'the soundtrack itself is too loud' if is_own else cause}."
            )


def seams(axes: Sequence[Steps], without_outliers: bool = False) -> Contrast | None:
    """Measures a grid in the picture: the luma steps between latent cells against those within them."""
    on = np.concatenate([steps[CELL - 1 :: CELL] for steps in axes])
    beside = np.concatenate([np.delete(steps, np.s_[CELL - 1 :: CELL]) for steps in axes])
    if not len(on):
        return None
    if without_outliers:
        on, beside = (np.sort(s)[: max(1, math.floor(len(s) * (1 - _OUTLIERS)))] for s in (on, beside))
    return Contrast(float(on.mean()), float(beside.mean()))


def tile_edges(axes: Sequence[Steps], distances: Sequence[int] = (CELL, 2 * CELL)) -> list[Contrast]:
    """Compares the luma step at each VAE tile's start with nearby lines: by default, those on a 16 px grid."""
    if any((len(steps) + 1) % CELL for steps in axes):
        return []  # not a size that the VAE makes
    edges = []
    for steps in axes:
        for start in tile_starts((len(steps) + 1) // CELL)[1:]:
            line = start * CELL - 1
            around = [line + side * distance for distance in distances for side in (-1, 1)]
            edges.append(Contrast(float(steps[line]), float(steps[[at for at in around if at >= 0]].mean())))
    return edges


@torch.no_grad()
def cell_cosine(video: Tensor) -> float:
    """Returns the mean cosine of a video latent's cells with their right and lower neighbours: 0 for noise."""
    means = []
    for frame in video[0].unbind(1):
        unit = F.normalize(frame.float(), dim=0)
        pairs = (unit[:, :, 1:] * unit[:, :, :-1], unit[:, 1:] * unit[:, :-1])
        means.append(torch.cat([pair.sum(0).flatten() for pair in pairs]).mean())
    return torch.stack(means).mean().item()


def _latent_warnings(cosines: list[float]) -> Iterator[str]:
    for number, cosine in enumerate(cosines, start=1):
        subject = "The video latent" if len(cosines) == 1 else f"The video latent of segment {number}"
        if not math.isfinite(cosine):
            yield f"{subject} holds NaN or infinity. Likely cause: overflow in float16 while sampling."
        elif cosine < MIN_CELL_COSINE:
            yield (
                f"{subject} looks like noise (adjacent-cell cosine {cosine:.2f}, below {MIN_CELL_COSINE}). "
                "Likely causes: sampling that stopped early or never ran, or random or damaged weights."
            )


def _tile_warnings(edges: list[Contrast], axes: list[Steps]) -> Iterator[str]:
    # A tile's edge is one pixel wide. Detail that only happens to lie there raises the lines next to it too.
    pairs = zip(edges, tile_edges(axes, distances=(1, 2)), strict=True)
    marked = sum(far.exceeds(MAX_TILE_RATIO) and near.exceeds(MAX_TILE_RATIO) for far, near in pairs)
    if len(edges) >= MIN_TILE_EDGES and 2 * marked > len(edges):
        ratio = median(edge.ratio for edge in edges)
        yield (
            f"The picture has lines where the VAE's tiles start (tile ratio {ratio:.2f}, above "
            f"{MAX_TILE_RATIO}). Likely causes: tiles that were not blended, or a damaged video VAE."
        )


def _line_steps(luma: NDArray[np.uint8]) -> Steps:
    steps = np.maximum(luma[1:], luma[:-1]) - np.minimum(luma[1:], luma[:-1])  # stays in 8 bits, for speed
    return steps.sum(axis=1, dtype=np.uint32) / luma.shape[1]


def _decibels(power: float) -> float:
    return max(_FLOOR_DB, 10 * math.log10(power)) if power else _FLOOR_DB
