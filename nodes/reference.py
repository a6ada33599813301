from itertools import count
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.errors import H3Error
from ..h3.media.files import Media
from ..h3.request.references import Reference, ReferenceSize, check_total
from ..h3.request.shot import Shot
from .host import media as host
from .media_inputs import mask_input, picked, start_input, video_sound_input
from .schema import ShotSocket, output, schema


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


NODES = [AddReference]
