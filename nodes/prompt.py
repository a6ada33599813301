from comfy_api.latest import io

from ..h3.request.prompt_structure import PromptFields, assemble_prompt
from ..h3.request.shot import Shot
from .schema import ShotSocket, output, schema

_REFERENCE_FIELDS = {
    "subjects": "With references: who and what they show, as in: <Subject 1> is the woman in <Picture 1>.",
    "summary": "With references: the clip in a sentence or two, and what each reference gives to it.",
    "retention": "With references: what must stay the same about each, and what may change.",
}


class Prompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackPrompt",
            display_name="H3 Prompt",
            description="Puts plain fields into the structure that H3 was trained on, for H3 Text Encode.",
            inputs=[
                ShotSocket.Input(
                    "shot", tooltip="The finished shot, for its length, keyframes and references."
                ),
                io.String.Input(
                    "description",
                    multiline=True,
                    tooltip="What is seen and said, at length. Speech: (S1) says <d>[English] Hello.</d> "
                    "A cut: [Shot 2] At 00:03.500,",
                ),
                io.String.Input(
                    "soundscape", multiline=True, tooltip="The sounds of the place and the action."
                ),
                io.String.Input(
                    "music", multiline=True, tooltip="Music that only the audience hears. Empty means none."
                ),
                *(
                    io.String.Input(name, multiline=True, optional=True, tooltip=tooltip)
                    for name, tooltip in _REFERENCE_FIELDS.items()
                ),
            ],
            outputs=[io.String.Output("prompt", tooltip="For the prompt of H3 Text Encode.")],
        )

    @classmethod
    def execute(cls, shot: Shot, **fields: str) -> io.NodeOutput:
        prompt, notes = assemble_prompt(PromptFields(**fields), shot)
        return output(prompt, notes=notes)


NODES = [Prompt]
