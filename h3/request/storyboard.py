"""Lays out several shots as one film, before any of them is sampled."""

from collections.abc import Sequence

from ..base.errors import H3Error
from .shot import Shot


def place_shots(shots: Sequence[tuple[Shot, int]]) -> list[Shot]:
    """Places each shot in the film and its soundtrack, given its overlap with the shot before."""
    placed = [shots[0][0]]
    if placed[0].edit is not None or placed[0].redo is not None:
        raise H3Error("Shot 1 changes a finished film. Sample it first, and extend the result.")
    for number, (shot, overlap) in enumerate(shots[1:], start=2):
        try:
            placed.append(shot.following(placed[-1], overlap))
        except H3Error as error:
            raise H3Error(f"Shot {number} cannot follow shot {number - 1}. {error}") from None
        # Qwen has seen them already, cut to the length that the shot had alone.
        lengths = ([item.seconds for item in each.conformed_references] for each in (shot, placed[-1]))
        if next(lengths) != next(lengths):
            raise H3Error(
                f"Shot {number} takes its length from the soundtrack, which cuts its references differently "
                "at its place in the film. Give it a length of its own."
            )
    return placed
