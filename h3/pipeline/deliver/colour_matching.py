"""Takes out the drift in colour and contrast that creeps in along a chain of continuations.

A continuation starts by repeating the end of the clip before, so the same frames exist twice, and whatever
differs between the two is drift. A change in the scene itself, such as a light going on, is left alone.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.reporting import Note
from ...diffusion.geometry import grid_floor, latent_at
from ...media.film import Film, Segment
from ...media.pixels import LUMA
from ...models.vae.video import WINDOW_LATENTS
from .decoding import DecodeFrames, decode_frames

_PATCH = 8  # pixels to a side of what is averaged, so that grain and sharpness do not count as contrast
_FLAT = (3 / 255) ** 2  # a variance below which a picture tells nothing of contrast or saturation
_LEAST_CORRELATION = 0.5  # below it, the two do not show the same frames
# As root mean squares, a correction must move the pixels by this much, and by this share of what it leaves
# unexplained at the joins. A repeat is never exact, and a fit to that alone moves them by a part of it.
_LEAST_CHANGE, _LEAST_SHARE = 1 / 255, 1 / 4
_ROUNDS, _OUTLIER = 4, 2  # of the fit. A patch that misses by twice the usual counts half in the next


class Grade(NamedTuple):
    """A colour correction: gains of luma and of chroma, then an RGB offset."""

    contrast: float = 1
    saturation: float = 1
    offset: tuple[float, ...] = (0, 0, 0)

    def __call__(self, pixels: Tensor) -> Tensor:
        luma, chroma = _split(pixels)
        return self.contrast * luma + self.saturation * chroma + pixels.new_tensor(self.offset)

    def after(self, first: "Grade") -> "Grade":
        offset = self(torch.tensor(first.offset, dtype=torch.float64)).tolist()
        return Grade(self.contrast * first.contrast, self.saturation * first.saturation, tuple(offset))


def chain_grades(decode: DecodeFrames, film: Film, note: Note, frames: int) -> list[Grade | None]:
    """Returns each segment's colour correction towards its scene's first segment, or None if it gets none.

    Only those that start within the film's first `frames` are measured.
    """
    grades: list[Grade | None] = [None] * len(film.segments)
    if film.loops or (film.footage is not None and not film.footage.extends):
        note("Colour matching is on, and changes nothing in a loop or in an edited video.")
        return grades
    lines, shown_clips = [], bisect_left(film.starts, frames)
    for scene in film.scenes:
        so_far, unexplained = Grade(), 0.0
        for index in range(scene.start + 1, min(scene.stop, shown_clips)):
            shared = _shared_frames(decode, film.segments[index - 1], film.segments[index])
            if shared is None or not _are_alike(*shared):
                lines.append(
                    f"Clip {index + 1} does not repeat the end of the one before, so it is not matched."
                )
                so_far, unexplained = Grade(), 0.0
                continue
            # Drifts too small to correct still add up.
            shown, repeated = shared
            step = _fitted(shown, repeated)
            so_far = so_far.after(step)
            change = so_far(repeated) - repeated
            unexplained = math.hypot(unexplained, _size(step(repeated) - shown))
            if grades[index - 1] or _size(change) > max(_LEAST_CHANGE, _LEAST_SHARE * unexplained):
                grades[index] = so_far
                lines.append(
                    f"Clip {index + 1}: contrast {so_far.contrast - 1:+.0%}, saturation "
                    f"{so_far.saturation - 1:+.0%}, brightness {255 * _split(change)[0].mean():+.1f} levels."
                )
    note(f"Colour matching is on, and corrects {len(grades) - grades.count(None)} of {shown_clips} clips.")
    for line in lines:
        note(line)
    return grades


def graded(frames: Iterable[Tensor], film: Film, grades: list[Grade | None], first: int) -> Iterator[Tensor]:
    """Applies each segment's colour correction to the film's frames, which start at frame `first`."""
    starts = film.starts
    for number, frame in enumerate(frames, start=first):
        grade = grades[bisect_right(starts, number) - 1]
        yield frame if grade is None else grade(frame.float()).clamp_(0, 1)


def _shared_frames(decode: DecodeFrames, before: Segment, segment: Segment) -> tuple[Tensor, Tensor] | None:
    """Decodes the end of two clips' overlap from each clip, as patch colours to compare.

    Each is decoded alone, so equal latents give equal colours.
    """
    shared = segment.overlap + before.spare - before.unshared
    if shared != grid_floor(shared):
        return None
    end, reach = latent_at(shared), latent_at(before.reach)
    count = min(end, WINDOW_LATENTS, reach)
    shown = _colours(decode, before.latents.video[:, :, reach - count : reach])
    repeated = _colours(decode, segment.latents.video[:, :, end - count : end])
    return shown, repeated


def _colours(decode: DecodeFrames, video: Tensor) -> Tensor:
    """Decodes a video latent, and returns the mean colour of each patch of each frame, as [patches, 3]."""
    patches = (F.avg_pool2d(frame.float().permute(2, 0, 1), _PATCH) for frame in decode_frames(decode, video))
    return torch.cat([means.flatten(1).T.cpu().double() for means in patches])


def _are_alike(shown: Tensor, repeated: Tensor) -> bool:
    one, other = (colours - colours.mean(0) for colours in (shown, repeated))
    spread = (one.square().mean() + _FLAT) * (other.square().mean() + _FLAT)
    return bool((one * other).mean() + _FLAT >= _LEAST_CORRELATION * spread.sqrt())  # not if either has NaN


def _fitted(wanted: Tensor, found: Tensor) -> Grade:
    """Fits the colour correction that takes `found` to `wanted`, by their means and spreads.

    A regression would take every small difference of shape for lost contrast.
    """
    weights = torch.ones_like(wanted[:, :1])
    for _ in range(_ROUNDS):
        weights /= weights.sum()
        contrast, saturation = (
            _gain(*pair, weights) for pair in zip(_split(wanted), _split(found), strict=True)
        )
        misses = wanted - Grade(contrast, saturation)(found)
        offset = (weights * misses).sum(0)
        squares = (misses - offset).square().mean(1, keepdim=True)
        weights = 1 / (1 + squares / (_OUTLIER**2 * squares.mean() + _LEAST_CHANGE**2))
    return Grade(contrast, saturation, tuple(offset.tolist()))


def _gain(wanted: Tensor, found: Tensor, weights: Tensor) -> float:
    goal, own = (float((weights * (x - (weights * x).sum(0)).square()).sum(0).mean()) for x in (wanted, found))
    return math.sqrt(goal / own) if min(goal, own) > _FLAT else 1


def _size(difference: Tensor) -> float:
    return float(difference.square().mean().sqrt())


def _split(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Splits RGB pixels into luma and chroma, which is what is left of each colour."""
    luma = (pixels * pixels.new_tensor(LUMA)).sum(-1, keepdim=True)
    return luma, pixels - luma
