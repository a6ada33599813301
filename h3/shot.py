"""The shot: what the user asked for, with the original media."""

from dataclasses import dataclass
from functools import cached_property

from PIL.Image import Image

from .geometry import DEFAULT_FRAMES, ClipShape, check_frames, check_ratio, choose_canvas, parse_ratio
from .media.pictures import Fit, Picture, fit_to_canvas


@dataclass(frozen=True, eq=False)
class Shot:
    shape: ClipShape
    first_frame: Picture | None = None
    last_frame: Picture | None = None
    references: tuple[object, ...] = ()

    @cached_property
    def _keyframes(self) -> dict[int, Picture]:
        given = {0: self.first_frame, self.shape.frames - 1: self.last_frame}
        fitted: dict[int, Picture] = {}
        for frame, picture in given.items():
            if picture is not None:
                # The model stretches the first picture that it is given and crops the second.
                fit = Fit.CROP if fitted else Fit.STRETCH
                fitted[frame] = fit_to_canvas(picture, self.shape.canvas, fit)
        return fitted

    @property
    def keyframes(self) -> dict[int, Image]:
        """Each keyframe on the canvas, by the frame that it anchors. Qwen and the VAE both get these."""
        return {frame: picture.image for frame, picture in self._keyframes.items()}

    @property
    def notes(self) -> list[str]:
        """A line for each thing done to the user's media."""
        return [note for picture in self._keyframes.values() for note in picture.notes]


def plan_shot(
    *,
    width: int = 0,
    height: int = 0,
    frames: int = DEFAULT_FRAMES,
    aspect_ratio: str = "16:9",
    megapixels: float = 0,
    allow_untrained_length: bool = False,
    first_frame: Picture | None = None,
    last_frame: Picture | None = None,
) -> Shot:
    """Check a request and settle its canvas. A side of 0 follows the first keyframe, else `aspect_ratio`."""
    check_frames(frames, allow_untrained_length)
    ratio = parse_ratio(aspect_ratio)
    for picture in (last_frame, first_frame):
        if picture is not None:
            check_ratio(picture.name, *picture.image.size)
            ratio = picture.image.width / picture.image.height
    return Shot(ClipShape(choose_canvas(width, height, ratio, megapixels), frames), first_frame, last_frame)
