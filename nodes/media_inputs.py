"""The inputs that the nodes for pictures, video and sound share: a mask, a start time and video_sound."""

from collections.abc import Sequence

from comfy_api.latest import io

from ..h3.media.files import Media, starting_at
from ..h3.media.pictures import Picture
from ..h3.media.video import Video
from ..h3.media.window import MAX_START_SECONDS
from .schema import RARE


def mask_input(name: str, picture: str) -> io.Input:
    return io.Mask.Input(
        name, optional=True, tooltip=f"The transparent parts of {picture}, from Load Image. They become white."
    )


def start_input() -> io.Input:
    return io.Float.Input(
        "start_time",
        default=0,
        min=0,
        max=MAX_START_SECONDS,
        step=0.01,
        tooltip="Seconds to skip at the start of the video or sound. Only the part that is used is read.",
    )


def video_sound_input() -> io.Input:
    return io.Boolean.Input("video_sound", default=True, **RARE, tooltip="Use the video's own sound too.")


def picked(given: Sequence[Media], start_time: float, video_sound: bool) -> tuple[list[Media], list[str]]:
    """Applies a node's start_time and video_sound to its media, and returns the media with any notes."""
    parts = [
        part if isinstance(part, Picture) else starting_at(part, start_time, "start_time") for part in given
    ]
    parts = [part.muted() if isinstance(part, Video) and not video_sound else part for part in parts]
    is_idle = start_time and all(isinstance(part, Picture) for part in parts)
    return parts, [f"A start_time of {start_time:g} does nothing for a picture."] if is_idle else []
