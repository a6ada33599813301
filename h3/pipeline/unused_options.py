"""Finds the options of a single call that could do nothing there.

A batch is not checked so, since its options hold for whichever rows can use them.
"""

from collections.abc import Sequence

from ..base.reporting import H3Error, Note
from ..diffusion.geometry import choose_canvas, parse_ratio
from ..request.request import EXTENSION_OPTIONS, ShotRequest, TaskRequest
from ..request.shot import Shot
from .placements.bridge import Bridge
from .placements.edit import Edit
from .placements.extension import FilmExtension, VideoExtension
from .placements.redo import Redo


def check_joining(request: TaskRequest) -> None:
    """Refuses an option for joining two clips where there is no such join."""
    if not isinstance(request, ShotRequest):
        return
    given = request.changed()
    for name in EXTENSION_OPTIONS:
        if name in given and request.previous is None:
            raise H3Error(
                f"{name} is for a clip that follows another, and nothing comes before this one. Remove it, or "
                "use extend."
            )
    if request.cut and "overlap" in given:
        raise H3Error("A cut has no overlap. Remove cut or overlap.")


def check_fitting(request: TaskRequest, shots: Sequence[Shot], note: Note) -> None:
    """Notes an option for media that were not given, or for a canvas that is decided otherwise."""
    given, shot = request.changed(), shots[-1]
    if "reference_size" in given and not any(each.references for each in shots):
        note("reference_size is not used: there are no references.")
    is_fitted = any(each.first_frame or each.last_frame or each.guides for each in shots)
    if isinstance(shot.placement, Bridge):
        is_fitted |= shot.placement.fits_after
    if "fit" in given and not is_fitted and not isinstance(shot.placement, VideoExtension):
        note("fit is not used: there is no keyframe, guide or video to extend.")
    if not isinstance(request, ShotRequest):
        return
    place, canvas = shot.placement, shot.picture.shown if shot.picture else shot.shape.canvas
    is_in_film = isinstance(place, Redo | FilmExtension) or (isinstance(place, Edit) and place.source.film)
    is_in_film = is_in_film or (isinstance(place, Bridge) and len(place.videos) < 2)
    if "megapixels" in given and (request.width or request.height or is_in_film):
        note(f"megapixels is not used: the size that was given, or the film's, makes the canvas {canvas}.")
    if "aspect_ratio" in given:
        ratio = parse_ratio(str(request.aspect_ratio))
        is_sized = request.width and request.height
        asked = (
            canvas if shot.picture else choose_canvas(request.width, request.height, ratio, request.megapixels)
        )
        if is_sized or asked != canvas:
            note(f"aspect_ratio is not used: the size, a keyframe or the source makes the canvas {canvas}.")
