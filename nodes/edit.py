from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.reporting import H3Error
from ..h3.media.time_range import MAX_START_SECONDS
from ..h3.media.video import Video
from ..h3.pipeline.placements.edit import Editing
from ..h3.request.edit import KEEP_CHOICES, NAME, EditScope, film_source, video_source
from ..h3.request.edit_mask import read_mask
from ..h3.request.request import EditRequest
from ..h3.request.shot import Shot
from .host.data import Latent, finished_film
from .host.media import to_video
from .schema import ShotSocket, option_inputs, output, schema

_NEITHER = "neither"


def _time_input(name: str, tooltip: str) -> io.Input:
    return io.Float.Input(name, default=0, min=0, max=MAX_START_SECONDS, step=0.01, tooltip=tooltip)


class Edit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackEdit",
            display_name="H3 Edit",
            description="Retakes, inpaints, restyles or loops a video or a clip, or gives it new sound.",
            inputs=[
                ShotSocket.Input("shot", tooltip="Its size and length are those that are sampled at a time."),
                _time_input("start_time", "The second of the source at which the edit starts."),
                _time_input("end_time", "The second at which it ends. 0 is the source's end."),
                io.Combo.Input(
                    "keep",
                    [_NEITHER, *KEEP_CHOICES],
                    tooltip="The stream to leave as it is. Keep the picture to add or replace sound.",
                ),
                io.Video.Input("video", optional=True, tooltip="The source: any video, of any length."),
                io.Latent.Input(
                    "samples", optional=True, tooltip="In place of a video: a clip from its sampler or a file."
                ),
                io.Mask.Input(
                    "mask", optional=True, tooltip="The region to edit: one mask, or one for each frame."
                ),
                *option_inputs(EditRequest, ["outside", "loop"], optional=True),
            ],
            outputs=[ShotSocket.Output("shot", tooltip="The shot that makes this edit, for H3 Text Encode.")],
        )

    @classmethod
    def execute(
        cls,
        shot: Shot,
        start_time: float,
        end_time: float,
        keep: str,
        video: Any = None,
        samples: Latent | None = None,
        mask: Tensor | None = None,
        outside: bool = False,
        loop: bool = False,
    ) -> io.NodeOutput:
        if (samples is None) == (video is None):
            raise H3Error("H3 Edit works on one source. Connect either a video or samples.")
        if samples is not None:
            source = film_source(finished_film(samples))
        elif isinstance(media := to_video(video, NAME), Video):
            source = video_source(media)
        else:
            raise H3Error(f"{NAME} has no moving picture. Connect a video.")
        region = None if mask is None else read_mask(mask.reshape(-1, *mask.shape[-2:], 1), source.rate)
        kept = None if keep == _NEITHER else keep
        scope = EditScope(source, start_time or None, end_time or None, region, kept, outside, loop)
        edited = shot.placed(Editing(scope))
        return output(
            edited, notes=[f"{edited.shape}, {edited.shape.rows:,} rows.", *edited.report(since=shot)]
        )
