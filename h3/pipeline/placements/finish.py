"""The options of a refinement: the size to enlarge a draft to, the way to enlarge, and the open 2K stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import CANVAS_STEP, Canvas, choose_canvas, nearest_side
from ...diffusion.schedule import DRAFT, Recipe
from ...weights.upscaler import WHERE_TO_GET, UpscalerPart
from ..encode.upscaling import check_factors

_USUAL_SCALE, _DRAFT_SCALE = 1.5, 2
_2K = Canvas(2560, 1440)
_LIKE_2K = 1.02  # H3's own 1344×768 is 1.6% from 16:9, and the stage was trained to stretch it
_UNSEEN_STRETCH = 0.005


@dataclass(frozen=True)
class Finish:
    """The options of a refinement. With no size and no scale, the draft and the model's recipe decide."""

    width: int = 0
    height: int = 0
    scale: float | None = None
    upscaler: UpscalerPart | None = None
    is_2k: bool = False  # the open 2K stage, which sees no media and hears silence
    drops_media: bool = False  # a clip need not have the references that made it

    def __post_init__(self) -> None:
        if self.scale is not None and (self.width or self.height):
            raise H3Error("scale and width or height both set the size. Give one.")
        if self.is_2k and self.upscaler is None:
            raise H3Error(f"The open 2K stage was trained on the latent upscaler's output. {WHERE_TO_GET}")

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuses a model with the 2K LoRA if the refinement was planned without it, or the reverse."""
        if recipe.is_finishing != self.is_2k:
            raise H3Error("The open 2K stage needs the model with its LoRA at both H3 Refine and H3 Sampler.")

    def size(self, own: tuple[int, int], settings: dict[str, Any]) -> tuple[float, float]:
        """Returns the size that a draft is enlarged to, which may be off the 32 px grid.

        `settings` are its own.
        """
        ratio = own[0] / own[1]
        if self.width or self.height:
            choose_canvas(self.width, self.height, ratio)  # which checks the sides
            return self.width or self.height * ratio, self.height or self.width / ratio
        scale = self.scale or (_DRAFT_SCALE if settings.get("preset") == DRAFT else _USUAL_SCALE)
        if self.is_2k and self.scale is None:
            for width, height in (_2K.width, _2K.height), (_2K.height, _2K.width):
                if 1 / _LIKE_2K < ratio * height / width < _LIKE_2K:
                    return width, height
            scale = math.sqrt(_2K.width * _2K.height / (own[0] * own[1]))
        return own[0] * scale, own[1] * scale

    def canvas(self, own: Canvas, settings: dict[str, Any], note: Note) -> Canvas:
        """Returns the canvas to enlarge a film to, with a note if its shape differs."""
        canvas = Canvas(*map(nearest_side, self.size((own.width, own.height), settings)))
        self.check_grows(own, canvas)
        if self.upscaler is not None:
            check_factors(own, canvas)
        stretch = canvas.width * own.height / (canvas.height * own.width)
        if (self.width and self.height) or (self.is_2k and self.scale is None):
            for line in self.stretch_notes((own.width, own.height), (canvas.width, canvas.height)):
                note(line)
        elif stretch != 1:
            steps = math.gcd(own.width, own.height) // CANVAS_STEP
            scale = max(steps + 1, round(canvas.width / own.width * steps)) / steps
            note(
                f"Sides are multiples of {CANVAS_STEP}, so {own} becomes {canvas}, which changes the shape: "
                f"the picture gets {abs(stretch - 1):.1%} {'wider' if stretch > 1 else 'narrower'}. A scale "
                f"of {scale:.3g} keeps it."
            )
        if canvas != own:
            note(self.describe(own, canvas))
        return canvas

    def check_grows(self, own: Canvas, canvas: Canvas) -> None:
        if canvas.width < own.width or canvas.height < own.height:
            raise H3Error(
                f"Refining enlarges, and {canvas} is smaller than the source's {own}. Give a larger size."
            )

    def stretch_notes(self, own: tuple[int, int], size: tuple[int, int]) -> list[str]:
        """Returns a note if the size to make has another shape than the source, by more than a rounding."""
        stretch = size[0] * own[1] / (size[1] * own[0])
        if abs(stretch - 1) < _UNSEEN_STRETCH:
            return []
        return [
            f"{size[0]}×{size[1]} has another shape than {own[0]}×{own[1]}: the picture gets "
            f"{abs(stretch - 1):.1%} {'wider' if stretch > 1 else 'narrower'}."
        ]

    def note_loras(self, settings: dict[str, Any], names: Sequence[str], note: Note) -> None:
        """Tells the user which of a draft's LoRAs the refinement lacks, since its look may depend on them."""
        had = settings.get("loras")
        entries = [each for each in had if isinstance(each, list) and each] if isinstance(had, list) else []
        missing = [str(name) for name, *_ in entries if name not in names]
        if missing and not self.is_2k:  # which takes no other few-step LoRA
            note(f"The draft was made with {', '.join(missing)}, and is finished without. --lora adds one.")

    def describe(self, own: Canvas, canvas: Canvas) -> str:
        if self.upscaler is None:
            return f"{own} is enlarged to {canvas} through pixels."
        return f"{own} is enlarged to {canvas} by {self.upscaler.weights.path.name}."
