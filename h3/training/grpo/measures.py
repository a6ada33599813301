"""The rewards that need no model. `docs/training.md` defines them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...diffusion.geometry import samples_in
from ...media.film import Film, Segment
from ...pipeline.deliver.health.meter import HealthMeter
from .rewards import DecodedClip

_TARGET_DB, _DB_PER_POINT, _FLOOR_POWER = -20, 20, 1e-12
_HEALTHY_COSINE = 0.6  # twice the level that warns; smoother than this is no better


def sharpness(clip: DecodedClip) -> float:
    def laplacian(luma: NDArray[np.float32]) -> NDArray[np.float32]:
        return luma[:-2, 1:-1] + luma[2:, 1:-1] + luma[1:-1, :-2] + luma[1:-1, 2:] - 4 * luma[1:-1, 1:-1]

    return float(np.mean([np.abs(laplacian(luma)).mean() for luma in _lumas(clip)]))


def motion(clip: DecodedClip) -> float:
    return float(_changes(clip).mean())


def loudness(clip: DecodedClip) -> float:
    """Scores how near a clip's loudness is to a usual level. Rewarding loudness itself would cause clipping."""
    level = 10 * np.log10(max(float(np.square(clip.sound).mean()), _FLOOR_POWER))
    return float(-abs(level - _TARGET_DB) / _DB_PER_POINT)


def sync(clip: DecodedClip) -> float:
    """Scores how well a clip's sound rises on the frames at which its picture changes, as a correlation."""
    edges = [samples_in(frame) for frame in range(1, len(clip.frames))]
    levels = [np.sqrt(np.square(part).mean()) for part in np.split(clip.sound, edges, axis=1)]
    onsets, changes = np.diff(levels).clip(min=0), _changes(clip)
    return float(np.corrcoef(onsets, changes)[0, 1]) if np.ptp(onsets) and np.ptp(changes) else 0.0


def health(clip: DecodedClip) -> float:
    """Scores a clip by the health meter: 0 without faults, and less for each fault that it measures."""
    meter = HealthMeter(Film((Segment(clip.latents),)))
    for frame in clip.frames:
        meter.add_frame(frame)
    meter.add_sound(clip.sound)
    report = meter.report()
    faults = (
        _HEALTHY_COSINE - (report.cell_cosine or 0),
        (report.seam_ratio or 1) - 1,
        (report.tile_ratio or 1) - 1,
        report.black_frames / report.frames,
        report.clipped_share or 0,
    )
    return -sum(max(0.0, fault) for fault in faults)


def _lumas(clip: DecodedClip) -> Iterator[NDArray[np.float32]]:
    return (np.asarray(Image.fromarray(frame).convert("L")) / np.float32(255) for frame in clip.frames)


def _changes(clip: DecodedClip) -> NDArray[np.float32]:
    return np.array([np.abs(later - earlier).mean() for earlier, later in pairwise(_lumas(clip))])
