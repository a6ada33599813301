from typing import Any

from comfy_api.latest import io

from ..h3.prompt_structure import review_request
from ..h3.shot import Shot
from .host.clip import encode_prompt, token_notes
from .host.data import SHOT, with_extras
from .schema import CATEGORY, ShotSocket, next_missing, output


class TextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PackTextEncode",
            display_name="H3 Text Encode",
            category=CATEGORY,
            description="Checks the prompt, then encodes it with the keyframes and references.",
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
        review_request(prompt, shot)
        return next_missing(clip=clip)

    @classmethod
    def execute(cls, clip: Any, shot: Shot, prompt: str) -> io.NodeOutput:
        notes = review_request(prompt, shot) + token_notes(clip, prompt)
        return output(with_extras(encode_prompt(clip, prompt, shot.shown()), {SHOT: shot}), notes=notes)


NODES = [TextEncode]
