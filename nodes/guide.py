from fractions import Fraction
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.errors import H3Error
from ..h3.diffusion.geometry import FPS, MAX_FRAMES
from ..h3.media.files import Media
from ..h3.media.sound import Track
from ..h3.request.guides import Guide
from ..h3.request.shot import Shot
from .host import media as host
from .media_inputs import mask_input, picked, start_input, video_sound_input
from .schema import ShotSocket, output, schema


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
        given = [
            part for part in (visual, host.first_track(audio, f"{name}, its sound" if visual else name)) if part
        ]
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
    return (
        host.to_picture(image, mask, 0, name) if count == 1 else host.to_clip(image, mask, Fraction(FPS), name)
    )


NODES = [AddGuide]
