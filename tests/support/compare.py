"""Comparing results, each with a control that shows the comparison could have failed."""

import torch

from comfyui_h3.h3.diffusion.geometry import CELL
from comfyui_h3.h3.models.vae.video import TILE_CELLS, tile_starts

CONTROL_MARGIN = 50
LEAST_TOLERANCE = 1e-6  # for the control of an exact comparison, which anything would pass with a margin of 0


def distance(ours, theirs):
    """The largest difference between two tensors, or between two sequences of them."""
    if isinstance(ours, tuple | list):
        return max(distance(*pair) for pair in zip(ours, theirs, strict=True))
    ours, theirs = (torch.as_tensor(side).detach().double() for side in (ours, theirs))
    assert ours.shape == theirs.shape
    difference = (ours - theirs).abs()
    assert difference.isfinite().all()
    return difference.max().item()


def assert_matches(ours, theirs, tolerance, control):
    """`control` is our result with the input under test changed. It must miss by far, in every stream."""
    assert distance(ours, theirs) <= tolerance
    pairs = zip(control, theirs, strict=True) if isinstance(control, tuple | list) else [(control, theirs)]
    for pair in pairs:
        assert distance(*pair) >= CONTROL_MARGIN * max(tolerance, LEAST_TOLERANCE)


def told(notes, *words):
    """Whether exactly one note has all these words."""
    return sum(all(word in note for word in words) for note in notes) == 1


def outside_crossings(frames):
    """The pixels of [frames, height, width, 3] that lie in one or two of the decoder's tiles.

    Where more meet, the reference leaves a step and we do not.
    """
    counts = [torch.zeros(side) for side in frames.shape[1:3]]
    for count in counts:
        for start in tile_starts(len(count) // CELL):
            count[CELL * start : CELL * (start + TILE_CELLS)] += 1
    return frames[:, torch.outer(*counts) <= 2]
