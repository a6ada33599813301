"""H3-Image's rules of size: the canvas that a picture is sampled on, and how its references are scaled."""

import math
from dataclasses import dataclass

from ..diffusion.geometry import CANVAS_STEP, CELL, Canvas, check_ratio, choose_canvas, nearest_side
from ..media.pictures import Fit, Picture, fit_to_canvas

LEAST_AREA = 2048**2  # that the model was made for
# The range of a reference's short edge. Qwen sees every reference at the least.
LEAST_EDGE, MOST_EDGE = 1024, 2048
MAX_PICTURE_REFERENCES = 16
PICTURE_LABEL = "Picture %d: "  # before each reference. The prompt still says <Picture 1>


@dataclass(frozen=True)
class PictureSize:
    """The size that was asked of a picture. A side of 0 follows `ratio`."""

    width: int
    height: int
    megapixels: float
    ratio: float
    follows_reference: bool  # the first one's shape is to replace `ratio`
    is_draft: bool  # it is sampled at its own size, however small

    @property
    def shown(self) -> Canvas:
        """The finished picture's size: by default the model's least area, and for a draft half the sides."""
        if self.width or self.height or self.megapixels:
            return choose_canvas(self.width, self.height, self.ratio, self.megapixels)
        usual = Canvas(*(nearest_side(math.sqrt(LEAST_AREA * shape)) for shape in (self.ratio, 1 / self.ratio)))
        return usual.halved() if self.is_draft else usual

    @property
    def sampled(self) -> Canvas:
        """The canvas that the picture is sampled on, which is enlarged to the model's least area."""
        shown = self.shown
        if self.is_draft or not (self.width or self.height or self.megapixels):
            return shown
        scale = max(1, math.sqrt(LEAST_AREA / (shown.width * shown.height)))
        return Canvas(nearest_side(shown.width * scale), nearest_side(shown.height * scale))

    def notes(self) -> list[str]:
        if self.sampled == self.shown:
            return []
        return [f"The picture is sampled at {self.sampled}, H3-Image's least area, and scaled to {self.shown}."]


def reference_views(picture: Picture) -> tuple[Picture, Picture]:
    """Returns a reference as the VAE sees it and as Qwen does. Neither follows the size of the result."""
    check_ratio(picture.name, *picture.image.size)
    encoded = _with_short_edge(picture, MOST_EDGE)
    width, height = encoded.image.size
    if width % CANVAS_STEP or height % CANVAS_STEP:
        # The VAE takes whole cells, and its latent is then cut to whole rows.
        cells = encoded.image.crop((0, 0, width - width % CELL, height - height % CELL))
        kept = Canvas(width - width % CANVAS_STEP, height - height % CANVAS_STEP)
        encoded = encoded.changed(cells, f"cut from {width}×{height} to {kept}, at its right and bottom")
    return encoded, _with_short_edge(picture, LEAST_EDGE)


def _with_short_edge(picture: Picture, most: int) -> Picture:
    edge = min(picture.image.size)
    if LEAST_EDGE <= edge <= most:
        return picture
    scale = min(max(edge, LEAST_EDGE), most) / edge
    canvas = Canvas(*(nearest_side(side * scale) for side in picture.image.size))
    return fit_to_canvas(picture, canvas, Fit.STRETCH)
