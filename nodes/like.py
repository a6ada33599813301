"""H3 Like: the shot, the prompt and the seed that made a file, to start from on the canvas."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.reporting import H3Error
from ..h3.pipeline.remake.one_shot import recorded_shot
from .host.graph import image_file
from .host.media import video_file
from .host.training import input_folder
from .schema import ShotSocket, output, schema


class Like(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackLike",
            display_name="H3 Like",
            description="Starts from the settings in a video or a picture that H3 Pack made.",
            inputs=[
                io.Video.Input("video", optional=True, tooltip="Straight from Load Video."),
                io.Image.Input(
                    "image", optional=True, tooltip="In place of a video, straight from Load Image."
                ),
            ],
            outputs=[
                ShotSocket.Output("shot", tooltip="With its media, which are looked for in the input folder."),
                io.String.Output("prompt", tooltip="For the prompt of H3 Text Encode."),
                io.Int.Output("seed", tooltip="For H3 Sampler."),
                io.Int.Output("steps", tooltip="For H3 Sampler."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, video: Any = None, image: Tensor | None = None) -> io.NodeOutput:
        path = image_file(cls.hidden, "image") if video is None else video_file(video)
        if path is None or (video is not None and image is not None):
            raise H3Error("H3 Like reads one file. Connect either Load Video or Load Image straight to it.")
        notes: list[str] = []
        (prompt, shot), request = recorded_shot(path, [path.parent, input_folder()], notes.append)
        return output(shot, prompt, request.seed, request.steps or 0, notes=notes)
