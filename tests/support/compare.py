"""Comparing results, each with a control that shows the comparison could have failed."""

import torch

CONTROL_MARGIN = 50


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
        assert distance(*pair) >= CONTROL_MARGIN * tolerance


def told(notes, *words):
    """Whether exactly one note has all these words."""
    return sum(all(word in note for word in words) for note in notes) == 1
