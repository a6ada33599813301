"""The nodes that write prompts: H3 Prompt and H3 Prompt List."""

from comfy_api.latest import io

from ..h3.request.cells import to_seeds
from ..h3.request.prompt_structure import PromptFields, assemble_prompt
from ..h3.request.shot import Shot
from ..h3.request.shot_list import (
    UNTITLED,
    check_clip_count,
    check_prompts,
    clip_name,
    read_shot_list,
    title_of,
    typed_shot_list,
)
from .host.training import datasets, find_dataset
from .schema import ShotSocket, fingerprint, output, schema, verdict

TYPED = "the prompts below"
_COLUMNS = "prompt", "seed", "seeds", "output"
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


def list_inputs(name: str, tooltip: str) -> list[io.Input]:
    """Builds the inputs for a list of prompts, which is either a file or typed."""
    return [
        io.Combo.Input(name, [TYPED, *datasets()], tooltip=tooltip),
        io.String.Input("prompts", multiline=True, tooltip="One on each line, unless a file is picked."),
    ]


class PromptList(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackPromptList",
            display_name="H3 Prompt List",
            description="Makes the nodes after it run once for each prompt and seed of a list.",
            inputs=[
                *list_inputs("file", "A .txt, .csv or .jsonl in the input folder."),
                io.String.Input(
                    "seeds",
                    default="0",
                    tooltip="For the rows that give none. Each makes a clip of every prompt: 1, 5, 8-11.",
                ),
            ],
            outputs=[
                io.String.Output("prompt", is_output_list=True, tooltip="For H3 Text Encode or H3 Prompt."),
                io.Int.Output("seed", is_output_list=True, tooltip="For H3 Sampler."),
                io.String.Output("filename_prefix", is_output_list=True, tooltip="For Save Video."),
            ],
        )

    @classmethod
    def validate_inputs(cls, seeds: str | None) -> bool | str:
        return seeds is None or verdict(lambda: to_seeds("seeds", seeds))

    @classmethod
    def fingerprint_inputs(cls, file: str, **_: object) -> object:
        return fingerprint(lambda: [] if file == TYPED else [find_dataset(file, datasets())], file)

    @classmethod
    def execute(cls, file: str, prompts: str, seeds: str) -> io.NodeOutput:
        notes: list[str] = []
        if file == TYPED:
            rows, title = typed_shot_list(prompts, notes.append, _COLUMNS), UNTITLED
        else:
            path = find_dataset(file, datasets())
            rows, title = read_shot_list(path, notes.append, _COLUMNS), title_of(path)
        shared = {"seeds": to_seeds("seeds", seeds)}
        check_prompts(rows)
        check_clip_count(rows, shared)
        clips = []
        for number, row in enumerate(rows, start=1):
            given = row.over(shared)
            own = given.get("output", "").removesuffix(".mp4")
            own_seeds = given.get("seeds") or [given["seed"]]
            for seed in own_seeds:
                name = clip_name(title, number, own, seed if len(own_seeds) > 1 else None)
                clips.append((given["prompt"], seed, f"batch/{name}"))
        count = f"Prompts: {len(rows)}. Clips: {len(clips)}."
        return output(*map(list, zip(*clips, strict=True)), notes=[count, *notes])
