from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.base.identity import file_stamp, path_identity
from ..h3.request.prompt_structure import review_request
from ..h3.request.shot import Shot
from .encoding import encode_texts
from .host import catalogue, data
from .host.clip_use import Asked, token_notes
from .host.lists import ListAhead
from .schema import RARE, ShotSocket, fingerprint, next_missing, output, schema


class _Inputs(NamedTuple):
    clip: Any
    shot: Shot
    prompt: str
    cache: bool


def _encode_all(items: Sequence[_Inputs]) -> list[tuple[data.Conditioning, list[str]]]:
    """Encodes each item to its conditioning and notes. Neighbours with one CLIP share a read of its weights."""
    results: list[tuple[data.Conditioning, list[str]]] = []
    for (clip, cache), alike in groupby(items, lambda item: (item.clip, item.cache)):
        asked, notes = [], []
        for _, shot, prompt, _ in alike:
            size = f"{shot.shape}, {shot.shape.rows:,} rows."
            notes.append([size, *review_request(prompt, shot), *token_notes(clip, prompt)])
            asked.append(Asked(prompt, shot, notes[-1].append))
        results += zip(encode_texts(clip, asked, cache), notes, strict=True)
    return results


_LIST = ListAhead(_encode_all)


class TextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackTextEncode",
            display_name="H3 Text Encode",
            description="Checks the prompt, then encodes it with the keyframes and references.",
            inputs=[
                io.Clip.Input("clip", lazy=True, tooltip="H3's text encoder."),
                ShotSocket.Input("shot", tooltip="The clip that the prompt describes."),
                io.String.Input(
                    "prompt", multiline=True, tooltip="What is seen and heard, best in long English."
                ),
                io.Boolean.Input(
                    "cache",
                    default=True,
                    **RARE,
                    tooltip="Keep the result on disk, so that the same prompt never runs the encoder again.",
                ),
            ],
            outputs=[
                io.Conditioning.Output("text", tooltip="The encoded prompt and its shot, for H3 Conditioning.")
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, prompt: str | None = None, **_: object) -> object:
        """Fingerprints the prompt's embedding files, so that the node runs again when one changes.

        A linked prompt is None here, and could name any of them.
        """
        embeddings = catalogue.embeddings()
        if prompt is None:
            return [path_identity(path, file_stamp) for path in embeddings.files().values()]
        return fingerprint(lambda: embeddings.named_in(prompt))

    @classmethod
    def check_lazy_status(cls, clip: Any, shot: Shot, prompt: str, cache: bool = True) -> list[str]:
        if shot.open_lengths is not None and shot.soundtrack is None:
            raise H3Error(
                "length_from_soundtrack is set, but there is no soundtrack. Connect one, or unset it."
            )
        review_request(prompt, shot)
        catalogue.embeddings().named_in(prompt)
        if clip is not None:
            _LIST.expect(_Inputs(clip, shot, prompt, cache))
        return next_missing(clip=clip)

    @classmethod
    def execute(cls, clip: Any, shot: Shot, prompt: str, cache: bool = True) -> io.NodeOutput:
        text, notes = _LIST.result(_Inputs(clip, shot, prompt, cache))
        return output(text, notes=notes)
