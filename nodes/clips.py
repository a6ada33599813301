"""The nodes for a finished film: H3 Clips and H3 Redo."""

from typing import Any

from comfy_api.latest import io

from ..h3.base.reporting import H3Error
from ..h3.media import film_clips
from ..h3.pipeline.placements.redo import Redo
from ..h3.request.request import RedoRequest
from ..h3.request.shot import Shot
from .host.data import Latent, finished_film, to_latent
from .host.graph import TAKE_REDONE, has_no_redo
from .schema import ShotSocket, next_missing, option_inputs, output, schema

_MOST_CLIPS = 9999
_TAKING = {"keep first": film_clips.first, "keep only": film_clips.only, "remove": film_clips.without}
_REPLACE, _INSERT, _APPEND = "replace", "insert before", "append"


def _number_input(tooltip: str) -> io.Input:
    return io.Int.Input("clip_number", default=1, min=1, max=_MOST_CLIPS, tooltip=tooltip)


class Clips(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackClips",
            display_name="H3 Clips",
            description="Takes clips out of a finished film, or puts others in. Nothing is sampled.",
            inputs=[
                io.Latent.Input("samples", tooltip="The film, from its sampler or a file."),
                io.Combo.Input(
                    "action",
                    [*_TAKING, _REPLACE, _INSERT, _APPEND, TAKE_REDONE],
                    tooltip="What to do with that clip. keep first keeps it and all before it. take redone "
                    "gives the film from other, in which H3 Redo has made a clip again.",
                ),
                _number_input(
                    "Counted from 1, as H3 Load Latent lists them. The last two actions do not use it."
                ),
                io.Latent.Input(
                    "other",
                    optional=True,
                    lazy=True,
                    tooltip="The clip or film to put in, between cuts. It is made only if the action uses it.",
                ),
            ],
            outputs=[io.Latent.Output("samples", tooltip="The changed film.")],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def check_lazy_status(cls, action: str, **inputs: Any) -> list[str]:
        """Asks for `other` only if the action uses it, so that a sampler behind it does not run for nothing."""
        if "other" not in inputs or action in _TAKING or (action == TAKE_REDONE and has_no_redo(cls.hidden)):
            return []
        return next_missing(other=inputs["other"])

    @classmethod
    def execute(cls, samples: Latent, action: str, clip_number: int, **inputs: Any) -> io.NodeOutput:
        film, other = finished_film(samples), inputs.get("other")
        notes: list[str] = []
        if action in _TAKING:
            if "other" in inputs:
                notes.append(f"{action} puts nothing in, so other is not used.")
            film = _TAKING[action](film, clip_number, notes.append)
        elif action == TAKE_REDONE and ("other" not in inputs or has_no_redo(cls.hidden)):
            notes.append("No H3 Redo leads to other, so the film stays as it is.")
        elif other is None:
            raise H3Error(f"{action} needs a clip to put in. Connect it to other.")
        elif action == TAKE_REDONE:
            film = finished_film(other)
        elif action == _REPLACE:
            film = film_clips.replaced(film, clip_number, finished_film(other), notes.append)
        else:
            before = clip_number if action == _INSERT else None
            film = film_clips.joined(film, finished_film(other), before, notes.append)
        return output(to_latent(film), notes=[*film_clips.describe(film), *notes])


class RedoClip(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackRedo",
            display_name="H3 Redo",
            description="Makes a shot take the place of one clip of a finished film. Only that is sampled.",
            inputs=[
                ShotSocket.Input("shot", tooltip="The new clip. It takes the film's canvas and soundtrack."),
                io.Latent.Input("samples", tooltip="The film, from its sampler or a file."),
                _number_input("The clip to make again, counted from 1, as H3 Load Latent lists them."),
                io.Boolean.Input(
                    "keep_length",
                    default=True,
                    tooltip="The new clip is as long as the old. Off: as the shot, and later clips move.",
                ),
                *option_inputs(RedoRequest, ["drop_media"], optional=True),
            ],
            outputs=[ShotSocket.Output("shot", tooltip="The shot in that clip's place, for H3 Text Encode.")],
        )

    @classmethod
    def execute(
        cls, shot: Shot, samples: Latent, clip_number: int, keep_length: bool, drop_media: bool = False
    ) -> io.NodeOutput:
        film = finished_film(samples)
        placed = shot.placed(Redo(film, film_clips.index_of(film, clip_number), keep_length, drop_media))
        return output(placed, notes=placed.report(since=shot))
