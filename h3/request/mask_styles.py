"""Tells from a mask's pixels how it marks the edit: by white, colours, numbers, paint or an erased part."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from ..base.reporting import H3Error
from .mask_frames import NAME, MaskFrame, Plane

BLACK, WHITE = 16, 239  # levels. Compression leaves a mask's black and white this far off
_TINT = 32  # a colour's channels differ by more than this
_SHADE = 8  # the values of one colour differ by no more than this
_HIGHEST_NUMBER = 64  # of an object. A higher value is grey
_FEW_COLOURS = 32
_BLOCK = 8  # pixels, over which compression spreads an edge
_SAMPLES = 4096
_REMEDY = "Save it as white on black, with white where the edit is."


class Style(NamedTuple):
    """One way in which a mask image marks the area to edit, such as white on black or erased alpha."""

    words: str  # which complete "read as"
    levels: Callable[[MaskFrame], Plane]  # the edit's strength at each pixel


class _Unclear(NamedTuple):
    cause: str


def _grey(frame: MaskFrame) -> Plane:
    levels = np.minimum(frame.brightness, frame.alpha)
    return _without_ringing(levels, 4) if frame.is_lossy else levels


def _coloured(frame: MaskFrame) -> Plane:
    return (_without_ringing(np.minimum(frame.brightness, frame.alpha), 2) > _TINT) * np.uint8(255)


_GREY = Style("white on black", _grey)
_COLOURS = Style("colours on black, which are all edited", _coloured)
_NUMBERS = Style("numbered objects, which are all edited", lambda frame: (frame.brightness > 0) * np.uint8(255))
_GREY_PAINT = Style("paint on transparency, where the paint is edited", _grey)
_COLOURED_PAINT = Style(_GREY_PAINT.words, _coloured)
_ERASED = Style("a picture whose transparent part is edited", lambda frame: ~frame.alpha)
_ERASED_BLACK = Style(
    "black whose white or transparent part is edited", lambda frame: np.maximum(frame.brightness, ~frame.alpha)
)

_PHOTO = _Unclear("looks like a photo with nothing erased, so it does not show what to edit")
_NO_BLACK = _Unclear("has several colours and no black, so any of them may be the background")
_BLACK_PAINT = _Unclear("is black on transparency, so either the black or the rest may be the part to edit")
_PAINT_OR_HOLE = _Unclear("may be paint on transparency or a drawing with a part erased, which are opposites")
_BLANK = _Unclear("has a wholly transparent frame, in which either nothing was painted or all was erased")

_Vote = Style | _Unclear


def style_of(frames: Iterable[MaskFrame]) -> tuple[Style, int]:
    """Returns the style of a whole mask, and its number of frames. Refuses one that may be read in two ways.

    The frames vote, since one in which the object is absent or fills all would fit several styles.
    """
    layered, opaque = Counter[_Vote](), Counter[_Vote]()
    count, peak, has_blank, has_colour = 0, 0, False, False
    for frame in frames:
        count += 1
        if frame.alpha.max() <= BLACK:
            has_blank = True
        elif frame.alpha.min() < WHITE:
            layered[_layer_vote(frame)] += 1
        elif _is_coloured(frame.colours):
            has_colour = True
            opaque[_colour_vote(frame)] += 1
        else:
            brightest = int(frame.brightness.max())
            peak = max(peak, brightest)
            if 0 < brightest <= _HIGHEST_NUMBER and _holds_numbers(frame):
                opaque[_NUMBERS] += 1
            elif brightest > BLACK:
                opaque[_GREY] += 1
    if layered:
        vote = layered.most_common(1)[0][0]
        if vote is _GREY_PAINT and layered[_COLOURED_PAINT]:
            vote = _COLOURED_PAINT
    elif has_blank:
        vote = _BLANK
    elif has_colour:
        choices: list[_Vote] = [_PHOTO, _NO_BLACK, _COLOURS]
        vote = max(choices, key=lambda each: opaque[each])
    else:
        vote = _NUMBERS if peak <= _HIGHEST_NUMBER and opaque[_NUMBERS] > opaque[_GREY] else _GREY
    if isinstance(vote, _Unclear):
        raise H3Error(f"{NAME} {vote.cause}. {_REMEDY}")
    return vote, count


def _holds_numbers(frame: MaskFrame) -> bool:
    """Says whether a dark frame has objects' numbers on 0, and not noise or a soft, dark grey."""
    values = frame.brightness
    if frame.is_lossy or frame.is_rounded:
        return False
    peak = int(values.max())
    if peak == 1:
        return True
    steps = np.abs(np.diff(values.astype(np.int16)))
    if values.min() > 0 or np.count_nonzero(steps) > steps.size / 4:
        return False
    has_hard_edge = 2 * steps.max(initial=0) >= peak
    return peak <= BLACK or bool(has_hard_edge and np.median(values[values > 0]) <= BLACK)


def _colour_vote(frame: MaskFrame) -> _Vote:
    if not _is_flat(frame, frame.alpha > 0):
        return _PHOTO
    is_painted = frame.brightness > _TINT
    if is_painted.mean() > 0.99 and not _is_one_colour(_sample(frame, is_painted)):
        return _NO_BLACK
    return _COLOURS


def _layer_vote(frame: MaskFrame) -> _Vote:
    """Judges whether a mask with transparency is paint on a clear layer, or a picture with a part erased."""
    alpha = frame.alpha
    is_solid = alpha >= alpha.max() - BLACK
    shown = _sample(frame, is_solid)
    is_black, is_white = shown.max(0) <= BLACK, shown.min(0) >= 255 - _TINT
    # Paint seldom reaches far along the picture's edge, and neither does a hole.
    edge = (np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]]) > BLACK).mean()
    hidden = _sample(frame, alpha <= BLACK)
    if is_white.all() and not _hides_picture(shown, hidden):
        return _GREY_PAINT
    if is_black.mean() > 0.5 and (is_black | is_white).mean() > 0.98 and not _is_coloured(shown):
        return _ERASED_BLACK if edge >= 0.5 else _BLACK_PAINT
    if not _is_flat(frame, is_solid):
        may_be_blurred_paint = frame.is_lossy and is_solid.mean() < 0.05
        return _PAINT_OR_HOLE if may_be_blurred_paint else _ERASED
    has_several, surrounds = not _is_one_colour(shown), edge > 0.9
    if _hides_picture(shown, hidden):
        is_sure = edge > 0.5 or not (frame.is_lossy or _is_one_colour(hidden))
        return _ERASED if is_sure else _PAINT_OR_HOLE
    if surrounds:
        return _ERASED if has_several else _PAINT_OR_HOLE
    if (shown.max(0) <= _TINT).mean() > 0.05:
        return _BLACK_PAINT
    fits_objects = frame.is_lossy or (_is_coloured(shown) and _has_few_colours(shown))
    if has_several and (edge > 0.5 or not fits_objects):
        return _PAINT_OR_HOLE
    return _COLOURED_PAINT if _is_coloured(shown) else _GREY_PAINT


def _hides_picture(shown: NDArray[np.uint8], hidden: NDArray[np.uint8]) -> bool:
    """Says whether the picture goes on under the transparency, as ComfyUI's mask editor leaves it.

    Under a layer's transparency there is black, white, or the paint's one colour.
    """
    if not hidden.size or _is_one_colour(np.concatenate([shown, hidden], axis=1)):
        return False
    return bool(((hidden.max(0) > BLACK) & (hidden.min(0) < WHITE)).mean() > 0.5)


def _is_flat(frame: MaskFrame, where: NDArray[np.bool_]) -> bool:
    """Says whether a part of a frame has a few colours or even areas, as paint has and a photo has not."""
    if _has_few_colours(_sample(frame, where)):
        return True
    step = max(1, where.shape[1] // 128)
    colours, where = frame.colours[:, ::step, ::step].astype(np.int16), where[::step, ::step]
    is_even = np.abs(np.diff(colours)).max(0) <= 2
    is_inside = where[:, 1:] & where[:, :-1]
    return bool(np.count_nonzero(is_even & is_inside) >= 0.6 * np.count_nonzero(is_inside))


def _sample(frame: MaskFrame, where: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Returns some thousands of the pixels in a part of a frame, as [channels, pixels]."""
    places = np.flatnonzero(where)
    # Not a fixed stride, which could fall on the same few columns in each row.
    picked = np.random.default_rng(0).choice(places, min(len(places), _SAMPLES), replace=False)
    return frame.colours.reshape(len(frame.colours), -1)[:, picked]


def _is_coloured(colours: NDArray[np.uint8]) -> bool:
    return len(colours) > 1 and bool(np.ptp(colours, axis=0).max() > _TINT)


def _has_few_colours(colours: NDArray[np.uint8]) -> bool:
    return bool(np.unique(colours, axis=1).shape[1] <= _FEW_COLOURS)


def _is_one_colour(colours: NDArray[np.uint8]) -> bool:
    return bool(np.ptp(colours, axis=1).max() <= _SHADE)


def _without_ringing(levels: Plane, ratio: int) -> Plane:
    """Clears the pixels that are `ratio` times darker than one nearby, as compression leaves beside an edge."""
    if np.count_nonzero(Image.fromarray(levels).histogram()) <= _BLOCK:  # too clean to have been compressed
        return levels
    peaks = levels
    for axis in 1, 0:
        peaks = np.maximum.reduceat(peaks, np.arange(0, peaks.shape[axis], _BLOCK), axis)
    least = np.asarray(Image.fromarray(peaks).filter(ImageFilter.MaxFilter(3))) // ratio
    least = least.repeat(_BLOCK, 0).repeat(_BLOCK, 1)[: levels.shape[0], : levels.shape[1]]
    return levels * (levels >= least)
