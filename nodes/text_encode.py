from typing import Any

from comfy_api.latest import io

from ..h3.conditioning import as_frames
from ..h3.prompts import check_prompt
from ..h3.shot import Shot
from .host.data import SHOT, with_extras
from .schema import CATEGORY, ShotSocket, next_missing, output


class TextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PackTextEncode",
            display_name="H3 Text Encode",
            category=CATEGORY,
            description="Shows the prompt and the shot's pictures to the text encoder.",
            inputs=[
                io.Clip.Input("clip", lazy=True, tooltip="H3's text encoder."),
                ShotSocket.Input("shot", tooltip="The clip that the prompt describes."),
                io.String.Input(
                    "prompt", multiline=True, tooltip="What is seen and heard, best in long English."
                ),
            ],
            outputs=[io.Conditioning.Output("text")],
        )

    @classmethod
    def check_lazy_status(cls, clip: Any, shot: Shot, prompt: str) -> list[str]:
        check_prompt(prompt)
        return next_missing(clip=clip)

    @classmethod
    def execute(cls, clip: Any, shot: Shot, prompt: str) -> io.NodeOutput:
        tokens = clip.tokenize(prompt, images=[as_frames(image) for image in shot.keyframes.values()])
        return output(with_extras(clip.encode_from_tokens_scheduled(tokens), {SHOT: shot}))


NODES = [TextEncode]
