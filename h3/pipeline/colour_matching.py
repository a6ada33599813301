"""Taking out the colour and contrast that creep in along a chain of continuations.

A continuation starts by repeating the end of the clip before, so the same frames exist twice, and whatever
differs between the two is drift. A change in the scene itself, such as a light going on, is left alone.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.progress import Note
from ..diffusion.geometry import grid_floor, latent_at
from ..media.film import Film, Segment
from ..media.pixels import LUMA
from ..models.video_vae import WINDOW_LATENTS
from .decoding import DecodeWindow, decode_frames

_PATCH = 8  # pixels to a side of what is averaged, so that grain and sharpness do not count as contrast
_FLAT = (2 / 255) ** 2  # a variance below which a picture tells nothing of contrast or saturation
_LEAST_CORRELATION = 0.5  # below it, the two do not show the same frames
_UNSEEN = 1 / 255  # a correction that moves the pixels by less than this, as a root mean square, is left out


class Grade(NamedTuple):
    """A colour correction: gains of luma and of chroma, then an RGB offset."""

    contrast: float = 1
    saturation: float = 1
    offset: tuple[float, ...] = (0, 0, 0)

    def __call__(self, pixels: Tensor) -> Tensor:
        luma, chroma = _split(pixels)
        return self.contrast * luma + self.saturation * chroma + pixels.new_tensor(self.offset)


def chain_grades(decode: DecodeWindow, film: Film, note: Note) -> list[Grade | None]:
    """For each segment, what brings it back to the first since the last cut. None leaves it as it is."""
    grades: list[Grade | None] = [None] * len(film.segments)
    if film.loops or (film.footage is not None and not film.footage.extends):
        note("Colour matching is on, and changes nothing in a loop or in an edited video.")
        return grades
    so_far, lines = Grade(), []
    for index, (before, segment) in enumerate(zip(film.segments, film.segments[1:], strict=False), start=1):
        if not segment.continues:
            so_far = Grade()
            continue
        shared = _shared_frames(decode, before, segment)
        if shared is None or not _are_alike(*shared):
            lines.append(f"Clip {index + 1} does not repeat the end of the one before, so it is not matched.")
            so_far = Grade()
            continue
        # Drifts too small to correct still add up.
        so_far = _fitted(so_far(shared[0]), repeated := shared[1])
        if (so_far(repeated) - repeated).square().mean().sqrt() > _UNSEEN:
            grades[index] = so_far
            brightness = 255 * float(_split(so_far(repeated) - repeated)[0].mean())
            lines.append(
                f"Clip {index + 1}: contrast {so_far.contrast - 1:+.0%}, "
                f"saturation {so_far.saturation - 1:+.0%}, brightness {brightness:+.1f} levels."
            )
    note(f"Colour matching is on, and corrects {len(grades) - grades.count(None)} of {len(grades)} clips.")
    for line in lines:
        note(line)
    return grades


def graded(frames: Iterable[Tensor], film: Film, grades: list[Grade | None], first: int) -> Iterator[Tensor]:
    """The film's frames from `first` on, each with its segment's grade."""
    starts = film.starts
    for number, frame in enumerate(frames, start=first):
        grade = grades[bisect_right(starts, number) - 1]
        yield frame if grade is None else grade(frame.float()).clamp_(0, 1)


def _shared_frames(decode: DecodeWindow, before: Segment, segment: Segment) -> tuple[Tensor, Tensor] | None:
    """Both clips' last window of the overlap. Each is decoded alone, so equal latents give equal colours."""
    if segment.overlap != grid_floor(segment.overlap):
        return None
    end = latent_at(segment.overlap)
    count = min(end, WINDOW_LATENTS, before.latents.video.shape[2])
    latents = before.latents.video[:, :, -count:], segment.latents.video[:, :, end - count : end]
    shown, repeated = (
        torch.cat([_colours(frame) for frame in decode_frames(decode, each)]) for each in latents
    )
    return shown, repeated


def _colours(frame: Tensor) -> Tensor:
    """As [patches, 3]."""
    return F.avg_pool2d(frame.float().permute(2, 0, 1), _PATCH).flatten(1).T.cpu().double()


def _are_alike(shown: Tensor, repeated: Tensor) -> bool:
    one, other = (colours - colours.mean(0) for colours in (shown, repeated))
    spread = (one.square().mean() + _FLAT) * (other.square().mean() + _FLAT)
    return bool((one * other).mean() + _FLAT >= _LEAST_CORRELATION * spread.sqrt())  # not if either has NaN


def _fitted(wanted: Tensor, found: Tensor) -> Grade:
    """By means and spreads. A regression would take every small difference of shape for lost contrast."""
    contrast, saturation = (
        float(((goal.var(0).mean() + _FLAT) / (own.var(0).mean() + _FLAT)).sqrt())
        for goal, own in zip(_split(wanted), _split(found), strict=True)
    )
    offset = (wanted - Grade(contrast, saturation)(found)).mean(0)
    return Grade(contrast, saturation, tuple(offset.tolist()))


def _split(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Luma, and what is left of each colour."""
    luma = (pixels * pixels.new_tensor(LUMA)).sum(-1, keepdim=True)
    return luma, pixels - luma
