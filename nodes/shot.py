from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.diffusion.geometry import (
    CANVAS_STEP,
    DEFAULT_FRAMES,
    FPS,
    GROUP_FRAMES,
    MAX_FRAMES,
    MAX_SIDE,
    MAX_TRAINED_FRAMES,
    MIN_TRAINED_FRAMES,
    STILL_FRAMES,
    check_grid,
)
from ..h3.media.pictures import Fit
from ..h3.request.request import NewRequest
from ..h3.request.shot import plan_shot
from .host.media import Audio, first_picture, first_track
from .media import mask_input
from .schema import RARE, ShotSocket, option_inputs, output, schema, verdict

_RATIOS = ["16:9", "9:16", "1:1", "4:3", "3:4", "3:2", "2:3", "21:9"]


class Shot(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackShot",
            display_name="H3 Shot",
            description="Describes the clip: its canvas, its length, and its first and last pictures.",
            inputs=[
                *option_inputs(NewRequest, ["width", "height"], min=0, max=MAX_SIDE, step=CANVAS_STEP),
                io.Int.Input(
                    "num_frames",
                    default=DEFAULT_FRAMES,
                    min=STILL_FRAMES,
                    max=MAX_FRAMES,
                    step=GROUP_FRAMES,
                    # Read by js/frames.js, which takes the grid itself from min and step.
                    extra_dict={"fps": FPS, "trained": [MIN_TRAINED_FRAMES, MAX_TRAINED_FRAMES]},
                    tooltip="17k+5 frames at 24 fps. H3 was trained on 107 to 362. 5 makes a still.",
                ),
                io.Combo.Input(
                    "aspect_ratio", _RATIOS, tooltip="The canvas's shape, without a size or a keyframe."
                ),
                *option_inputs(NewRequest, ["megapixels"], min=0, max=MAX_SIDE**2 / 1e6, step=0.05),
                *option_inputs(NewRequest, ["allow_untrained_length"], **RARE),
                io.Image.Input("first_frame", optional=True, tooltip="A picture for the clip to start on."),
                io.Image.Input("last_frame", optional=True, tooltip="A picture for the clip to end on."),
                mask_input("first_mask", "first_frame"),
                mask_input("last_mask", "last_frame"),
                *option_inputs(NewRequest, ["fit"], **RARE),
                io.Audio.Input(
                    "soundtrack",
                    optional=True,
                    tooltip="Your own sound. The picture is made against it, and the video carries it.",
                ),
                io.Boolean.Input(
                    "length_from_soundtrack",
                    default=False,
                    optional=True,
                    tooltip="Ignore num_frames, and last as long as what is left of the soundtrack.",
                ),
            ],
            outputs=[
                ShotSocket.Output(
                    "shot", tooltip="For H3 Text Encode, or first for references, guides or H3 Extend."
                )
            ],
        )

    @classmethod
    def validate_inputs(cls, num_frames: int | None) -> bool | str:
        """Checks that the frame count is 17k+5 before anything runs.

        A linked input is None here, and is checked later. So is an untrained length, because ComfyUI lists a
        refusal once for each input that is named here.
        """
        return num_frames is None or verdict(lambda: check_grid(num_frames))

    @classmethod
    def execute(
        cls,
        num_frames: int,
        first_frame: Tensor | None = None,
        last_frame: Tensor | None = None,
        first_mask: Tensor | None = None,
        last_mask: Tensor | None = None,
        fit: str = Fit.AUTO.value,
        soundtrack: Audio | None = None,
        **framing: Any,
    ) -> io.NodeOutput:
        shot = plan_shot(
            **framing,
            frames=num_frames,
            first_frame=first_picture(first_frame, first_mask, "The first frame"),
            last_frame=first_picture(last_frame, last_mask, "The last frame"),
            fit=Fit(fit),
            soundtrack=first_track(soundtrack, "The soundtrack"),
        )
        # H3 Extend or H3 Edit may still change the size, so H3 Text Encode reports that.
        return output(shot, notes=shot.notes)
