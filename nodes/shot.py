"""The nodes that describe a shot and add media to it: H3 Shot, H3 Reference and H3 Guide."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.reporting import H3Error
from ..h3.diffusion.geometry import (
    CANVAS_STEP,
    DEFAULT_FRAMES,
    FPS,
    MAX_FRAMES,
    MAX_SIDE,
    MAX_TRAINED_FRAMES,
    MIN_TRAINED_FRAMES,
    check_grid,
)
from ..h3.diffusion.schedule import PRESETS
from ..h3.media.files import Media, starting_at
from ..h3.media.pictures import Fit, Picture
from ..h3.media.sound import Track
from ..h3.media.time_range import MAX_START_SECONDS
from ..h3.media.video import Video
from ..h3.request.media import Guide, Reference, ReferenceSize, check_total
from ..h3.request.request import NewRequest
from ..h3.request.shot import Shot, plan_picture, plan_shot
from .host import media as host
from .host.graph import audio_file, image_file
from .schema import RARE, ShotSocket, frames_input, option_inputs, output, schema, time_input, verdict

_RATIOS = ["16:9", "9:16", "1:1", "4:3", "3:4", "3:2", "2:3", "21:9"]
_NO_PRESET = "none"


def _mask_input(name: str, picture: str) -> io.Input:
    return io.Mask.Input(
        name, optional=True, tooltip=f"The transparent parts of {picture}, from Load Image. They become white."
    )


class NewShot(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackShot",
            display_name="H3 Shot",
            description="Describes the clip: its canvas, its length, and its first and last pictures.",
            inputs=[
                *option_inputs(NewRequest, ["width", "height"], min=0, max=MAX_SIDE, step=CANVAS_STEP),
                frames_input(
                    "num_frames",
                    DEFAULT_FRAMES,
                    MAX_FRAMES,
                    "17k+5 frames at 24 fps. H3 was trained on 107 to 362. 5 makes a still.",
                    # Read by js/frames.js, which takes the grid itself from min and step.
                    extra_dict={"fps": FPS, "trained": [MIN_TRAINED_FRAMES, MAX_TRAINED_FRAMES]},
                ),
                io.Combo.Input(
                    "aspect_ratio", _RATIOS, tooltip="The canvas's shape, without a size or a keyframe."
                ),
                *option_inputs(NewRequest, ["megapixels"], min=0, max=MAX_SIDE**2 / 1e6, step=0.05),
                *option_inputs(NewRequest, ["allow_untrained_length"], **RARE),
                io.Image.Input("first_frame", optional=True, tooltip="A picture for the clip to start on."),
                io.Image.Input("last_frame", optional=True, tooltip="A picture for the clip to end on."),
                _mask_input("first_mask", "first_frame"),
                _mask_input("last_mask", "last_frame"),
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
                io.Combo.Input(
                    "preset",
                    [_NO_PRESET, *PRESETS],
                    optional=True,
                    tooltip="draft: a quick look at half the sides, for H3 Refine to finish. fast: the clip in "
                    "about a third of the work. Both are approximate, and choose only what is left open here "
                    "and in H3 Sampler.",
                ),
                *option_inputs(
                    NewRequest, ["soundtrack_start"], optional=True, min=0, max=MAX_START_SECONDS, step=0.001
                ),
                *option_inputs(NewRequest, ["pad_soundtrack"], **RARE),
                *option_inputs(NewRequest, ["exact_seconds"], optional=True, max=MAX_FRAMES // FPS, step=0.001),
                io.Boolean.Input(
                    "picture",
                    default=False,
                    optional=True,
                    tooltip="Ignore num_frames, and make one picture with H3-Image. H3 Reference adds the "
                    "pictures to edit.",
                ),
            ],
            outputs=[
                ShotSocket.Output(
                    "shot", tooltip="For H3 Text Encode, or first for references, guides or H3 Extend."
                )
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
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
        soundtrack: host.Audio | None = None,
        preset: str = _NO_PRESET,
        exact_seconds: float = 0,
        picture: bool = False,
        **framing: Any,
    ) -> io.NodeOutput:
        chosen = None if preset == _NO_PRESET else preset
        if picture:
            asked = framing | {"first_frame": first_frame, "last_frame": last_frame, "soundtrack": soundtrack}
            asked["exact_seconds"] = exact_seconds or None
            shot = plan_picture(asked, framing["aspect_ratio"] != NewRequest.aspect_ratio, chosen)
            return output(shot)
        first_file, last_file = image_file(cls.hidden, "first_frame"), image_file(cls.hidden, "last_frame")
        shot = plan_shot(
            **framing,
            frames=num_frames,
            first_frame=host.first_picture(first_frame, first_mask, "The first frame", first_file),
            last_frame=host.first_picture(last_frame, last_mask, "The last frame", last_file),
            fit=Fit(fit),
            preset=chosen,
            soundtrack=host.first_track(soundtrack, "The soundtrack", audio_file(cls.hidden, "soundtrack")),
            exact_seconds=exact_seconds or None,
        )
        # H3 Extend or H3 Edit may still change the size, so H3 Text Encode reports that.
        return output(shot, notes=shot.notes)


def _start_input() -> io.Input:
    tooltip = "Seconds to skip at the start of the video or sound. Only the part that is used is read."
    return time_input("start_time", tooltip)


def _video_sound_input() -> io.Input:
    return io.Boolean.Input("video_sound", default=True, **RARE, tooltip="Use the video's own sound too.")


def _picked(given: Sequence[Media], start_time: float, video_sound: bool) -> tuple[list[Media], list[str]]:
    """Applies a node's start_time and video_sound to its media, and returns the media with any notes."""
    parts = []
    for part in given:
        if not isinstance(part, Picture):
            part = starting_at(part, start_time, "start_time")
        parts.append(part.muted() if isinstance(part, Video) and not video_sound else part)
    if start_time and all(isinstance(part, Picture) for part in parts):
        return parts, [f"A start_time of {start_time:g} does nothing for a picture."]
    return parts, []


class AddReference(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackReference",
            display_name="H3 Reference",
            description="Adds a picture, video or sound that the prompt can name. Needs Ref2VA or H3-Image.",
            inputs=[
                ShotSocket.Input("shot", tooltip="References are numbered in the order that they are chained."),
                io.Combo.Input(
                    "size",
                    [size.value for size in ReferenceSize],
                    tooltip="match: at most the clip's area. max: more detail, and slower. "
                    "official: as max, but small pictures are enlarged, exactly as MiniMax does.",
                ),
                _start_input(),
                io.Image.Input("image", optional=True, tooltip="Each picture of a batch is a reference."),
                _mask_input("mask", "the image"),
                io.Video.Input("video", optional=True, tooltip="At any frame rate, with its own sound."),
                io.Audio.Input(
                    "audio", optional=True, tooltip="A voice or music. The shot needs a picture or video too."
                ),
                _video_sound_input(),
            ],
            outputs=[ShotSocket.Output("shot", tooltip="The shot with these references added.")],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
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
        check_total(
            len(shot.references) + pictures + (0 if video is None else 1) + tracks, shot.shape.is_picture
        )
        given: list[Media] = []
        if image is not None:
            file = image_file(cls.hidden, "image")
            colours = host.file_colours(image, file)
            for index in range(pictures):
                picture = host.to_picture(image, mask, index, next(names), colours)
                given.append(replace(picture, file=file if pictures == 1 else None))
        if video is not None:
            given.append(host.to_video(video, next(names)))
        if audio is not None:
            file = audio_file(cls.hidden, "audio")
            given += [replace(host.to_track(audio, index, next(names)), file=file) for index in range(tracks)]
        if not given:
            raise H3Error("H3 Reference has nothing to add. Connect an image, a video or audio, or bypass it.")
        parts, notes = _picked(given, start_time, video_sound)
        grown = shot.with_references(*(Reference(part, ReferenceSize(size)) for part in parts))
        return output(grown, notes=[*grown.report(since=shot), *notes])


class AddGuide(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackGuide",
            display_name="H3 Guide",
            description="Anchors a picture, a short clip or a sound at any frame of the clip.",
            inputs=[
                ShotSocket.Input("shot", tooltip="Chain several guides to anchor several moments."),
                io.Int.Input(
                    "frame",
                    default=0,
                    min=-MAX_FRAMES,
                    max=MAX_FRAMES - 1,
                    tooltip="The frame that it starts at, 24 to the second. -1 is the last.",
                ),
                _start_input(),
                io.Image.Input("image", optional=True, tooltip="A picture; a batch is a clip at 24 fps."),
                _mask_input("mask", "the image"),
                io.Video.Input("video", optional=True, tooltip="In place of an image. At any frame rate."),
                io.Audio.Input("audio", optional=True, tooltip="Alone, or as the image's or video's sound."),
                _video_sound_input(),
            ],
            outputs=[ShotSocket.Output("shot", tooltip="The shot with this guide added.")],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        shot: Shot,
        frame: int,
        start_time: float,
        image: Tensor | None = None,
        mask: Tensor | None = None,
        video: Any = None,
        audio: host.Audio | None = None,
        video_sound: bool = True,
    ) -> io.NodeOutput:
        name = f"Guide {len(shot.guides) + 1}"
        visual = _visual(image, mask, video, name, image_file(cls.hidden, "image"))
        sound = host.first_track(
            audio, f"{name}, its sound" if visual else name, audio_file(cls.hidden, "audio")
        )
        given = [part for part in (visual, sound) if part]
        if not given:
            raise H3Error("H3 Guide has nothing to anchor. Connect an image, a video or audio, or bypass it.")
        (media, *rest), notes = _picked(given, start_time, video_sound)
        track = next((part for part in rest if isinstance(part, Track)), None)
        grown = shot.with_guides(Guide(media, frame, track))
        return output(grown, notes=[*grown.report(since=shot), *notes])


def _visual(
    image: Tensor | None, mask: Tensor | None, video: Any, name: str, file: Path | None
) -> Media | None:
    count = host.count_pictures(image, mask, name)
    if image is None:
        return None if video is None else host.to_video(video, name)
    if video is not None:
        raise H3Error(f"{name} has both an image and a video. Give each an H3 Guide of its own.")
    colours = host.file_colours(image, file)
    if count == 1:
        return replace(host.to_picture(image, mask, 0, name, colours), file=file)
    return host.to_clip(image, mask, Fraction(FPS), name, colours=colours)
