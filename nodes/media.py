"""The nodes that add media to a shot, H3 Reference and H3 Guide, and the inputs that they share."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import count
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.reporting import H3Error
from ..h3.diffusion.geometry import FPS, MAX_FRAMES
from ..h3.media.files import Media, starting_at
from ..h3.media.pictures import Picture
from ..h3.media.sound import Track
from ..h3.media.time_range import MAX_START_SECONDS
from ..h3.media.video import Video
from ..h3.request.media import Guide, Reference, ReferenceSize, check_total
from ..h3.request.shot import Shot
from .host import media as host
from .schema import RARE, ShotSocket, output, schema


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
    parts = []
    for part in given:
        if not isinstance(part, Picture):
            part = starting_at(part, start_time, "start_time")
        parts.append(part.muted() if isinstance(part, Video) and not video_sound else part)
    is_idle = start_time and all(isinstance(part, Picture) for part in parts)
    return parts, [f"A start_time of {start_time:g} does nothing for a picture."] if is_idle else []


class AddReference(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackReference",
            display_name="H3 Reference",
            description="Adds a picture, video or sound that the prompt can name. Needs the Ref2VA weights.",
            inputs=[
                ShotSocket.Input("shot", tooltip="References are numbered in the order that they are chained."),
                io.Combo.Input(
                    "size",
                    [size.value for size in ReferenceSize],
                    tooltip="match: at most the clip's area. max: more detail, and slower. "
                    "official: as max, but small pictures are enlarged, exactly as MiniMax does.",
                ),
                start_input(),
                io.Image.Input("image", optional=True, tooltip="Each picture of a batch is a reference."),
                mask_input("mask", "the image"),
                io.Video.Input("video", optional=True, tooltip="At any frame rate, with its own sound."),
                io.Audio.Input(
                    "audio", optional=True, tooltip="A voice or music. The shot needs a picture or video too."
                ),
                video_sound_input(),
            ],
            outputs=[ShotSocket.Output("shot", tooltip="The shot with these references added.")],
        )

    @classmethod
    def execute(
        cls,
        shot: Shot,
        size: str,
        start_time: float,
        image: Tensor | None = None,
        mask: Tensor | None = None,
        video: Any = None,
        audio: host.Audio | None = None,
        video_sound: bool = True,
    ) -> io.NodeOutput:
        names = (f"Reference {number}" for number in count(len(shot.references) + 1))
        pictures = host.count_pictures(image, mask, "A reference")
        tracks = host.count_tracks(audio, "A reference")
        check_total(len(shot.references) + pictures + (0 if video is None else 1) + tracks)
        given: list[Media] = []
        if image is not None:
            given += [host.to_picture(image, mask, index, next(names)) for index in range(pictures)]
        if video is not None:
            given.append(host.to_video(video, next(names)))
        if audio is not None:
            given += [host.to_track(audio, index, next(names)) for index in range(tracks)]
        if not given:
            raise H3Error("H3 Reference has nothing to add. Connect an image, a video or audio, or bypass it.")
        parts, notes = picked(given, start_time, video_sound)
        grown = shot.with_references(*(Reference(part, ReferenceSize(size)) for part in parts))
        return output(grown, notes=[*grown.report(since=shot), *notes])


class AddGuide(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackGuide",
            display_name="H3 Guide",
            description="Anchors a picture, a short clip or a sound at any frame of the clip.",
            inputs=[
                ShotSocket.Input("shot", tooltip="Chain several guides to anchor several moments."),
                io.Int.Input(
                    "frame",
                    default=0,
                    min=-MAX_FRAMES,
                    max=MAX_FRAMES - 1,
                    tooltip="The frame that it starts at, 24 to the second. -1 is the last.",
                ),
                start_input(),
                io.Image.Input("image", optional=True, tooltip="A picture; a batch is a clip at 24 fps."),
                mask_input("mask", "the image"),
                io.Video.Input("video", optional=True, tooltip="In place of an image. At any frame rate."),
                io.Audio.Input("audio", optional=True, tooltip="Alone, or as the image's or video's sound."),
                video_sound_input(),
            ],
            outputs=[ShotSocket.Output("shot", tooltip="The shot with this guide added.")],
        )

    @classmethod
    def execute(
        cls,
        shot: Shot,
        frame: int,
        start_time: float,
        image: Tensor | None = None,
        mask: Tensor | None = None,
        video: Any = None,
        audio: host.Audio | None = None,
        video_sound: bool = True,
    ) -> io.NodeOutput:
        name = f"Guide {len(shot.guides) + 1}"
        visual = _visual(image, mask, video, name)
        sound = host.first_track(audio, f"{name}, its sound" if visual else name)
        given = [part for part in (visual, sound) if part]
        if not given:
            raise H3Error("H3 Guide has nothing to anchor. Connect an image, a video or audio, or bypass it.")
        (media, *rest), notes = picked(given, start_time, video_sound)
        track = next((part for part in rest if isinstance(part, Track)), None)
        grown = shot.with_guides(Guide(media, frame, track))
        return output(grown, notes=[*grown.report(since=shot), *notes])


def _visual(image: Tensor | None, mask: Tensor | None, video: Any, name: str) -> Media | None:
    count = host.count_pictures(image, mask, name)
    if image is None:
        return None if video is None else host.to_video(video, name)
    if video is not None:
        raise H3Error(f"{name} has both an image and a video. Give each an H3 Guide of its own.")
    if count == 1:
        return host.to_picture(image, mask, 0, name)
    return host.to_clip(image, mask, Fraction(FPS), name)
