"""The nodes that place a shot after another clip or over it: H3 Extend, H3 Join and H3 Edit."""

import re
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.reporting import H3Error
from ..h3.diffusion.geometry import DEFAULT_OVERLAP, FPS, MAX_OVERLAP, overlap_of
from ..h3.media.film import Film
from ..h3.media.soundtrack import resampling_notes
from ..h3.media.video import Video
from ..h3.pipeline.placements.bridge_plan import FIRST, SECOND, Bridging, bridge_source
from ..h3.pipeline.placements.edit_plan import Editing
from ..h3.pipeline.placements.extension import after_film, after_video, check_same_references, place_shots
from ..h3.pipeline.placements.new import Task
from ..h3.pipeline.placements.widening import Widening
from ..h3.request.cells import to_number
from ..h3.request.edit import KEEP_CHOICES, NAME, EditSource, film_source, video_source
from ..h3.request.edit_mask import read_mask
from ..h3.request.request import EditRequest
from ..h3.request.shot import Shot
from .host import data
from .host.data import Latent, finished_film
from .host.graph import image_file
from .host.media import to_video
from .schema import ShotSocket, frames_input, option_inputs, output, schema, time_input, verdict

CUT, CONTINUATION = "cut", "continuation"
_SOCKETS = [f"text_{number}" for number in range(1, 7)]
_NEITHER = "neither"


def _overlap_input() -> io.Input:
    tooltip = "How many last frames, with their sound, guide the next clip: 17k+5."
    return frames_input("overlap", DEFAULT_OVERLAP, MAX_OVERLAP, tooltip)


def _end_of_bridge(samples: Latent | None, video: Any, name: str) -> EditSource:
    if samples is not None and video is not None:
        raise H3Error("A bridge leads into one clip. Connect either next_samples or next_video.")
    source = to_video(video, name) if samples is None else finished_film(samples)
    if not isinstance(source, Film | Video):
        raise H3Error(f"{name} has no moving picture. Use a picture as a shot's first or last frame.")
    return bridge_source(source)


class Extend(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackExtend",
            display_name="H3 Extend",
            description="Makes a shot go on from a finished clip or any video, or bridge it to another.",
            inputs=[
                ShotSocket.Input("shot", tooltip="The next clip. Its frames include the overlap."),
                _overlap_input(),
                io.Boolean.Input(
                    "keep_previous",
                    default=True,
                    tooltip="Decode gives the whole film. Off: only the new part.",
                ),
                io.Latent.Input(
                    "samples", optional=True, tooltip="The clip before, from its sampler or a file."
                ),
                io.Video.Input("video", optional=True, tooltip="In place of samples: any video."),
                io.Boolean.Input(
                    "cut",
                    default=False,
                    optional=True,
                    tooltip="A hard cut: the new clip shares only the film's canvas and soundtrack.",
                ),
                io.Latent.Input(
                    "next_samples", optional=True, tooltip="A clip to lead into. The shot is then a bridge."
                ),
                io.Video.Input("next_video", optional=True, tooltip="In place of next_samples: any video."),
            ],
            outputs=[
                ShotSocket.Output("shot", tooltip="The shot that goes on from that clip, for H3 Text Encode.")
            ],
        )

    @classmethod
    def validate_inputs(cls, overlap: int | None) -> bool | str:
        return overlap is None or verdict(lambda: overlap_of(overlap))

    @classmethod
    def execute(
        cls,
        shot: Shot,
        overlap: int,
        keep_previous: bool,
        samples: Latent | None = None,
        video: Any = None,
        cut: bool = False,
        next_samples: Latent | None = None,
        next_video: Any = None,
    ) -> io.NodeOutput:
        if (samples is None) == (video is None):
            raise H3Error("H3 Extend goes on from one clip. Connect either samples or a video.")
        if next_samples is not None or next_video is not None:
            if cut or not keep_previous:
                raise H3Error("A bridge joins its two clips into one. Switch cut off, and keep_previous on.")
            ends = _end_of_bridge(samples, video, FIRST), _end_of_bridge(next_samples, next_video, SECOND)
            bridge = shot.placed(Bridging(*ends, overlap))
            return output(bridge, notes=[f"{bridge.shape}.", *bridge.report(since=shot)])
        if samples is not None:
            previous = after_film(finished_film(samples), overlap, keep_previous, cut)
        elif isinstance(media := to_video(video, "The video to extend"), Video):
            previous = after_video(media, overlap, keep_previous, cut)
        else:
            raise H3Error("The video to extend has no moving picture. Use a picture as the shot's first frame.")
        longer = shot.placed(previous)
        seconds, rate = longer.placement.result_length(longer)
        added, total = int(longer.new_frames * rate / previous.pace), round(seconds * rate)
        summary = f"{longer.shape}. It adds {added} frames, which makes {total} ({float(seconds):.2f} s)."
        return output(longer, notes=[summary, *longer.report(since=shot)])


class Join(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A shot from H3 Text Encode, or several from another H3 Join."
        return schema(
            node_id="H3PackJoin",
            display_name="H3 Join",
            description="Makes one film of several shots, for one H3 Conditioning and one H3 Sampler.",
            inputs=[
                io.Combo.Input(
                    "join",
                    [CUT, CONTINUATION],
                    tooltip="After a cut, a shot stands alone. A continuation goes on from the shot before.",
                ),
                _overlap_input(),
                *(io.Conditioning.Input(name, optional=True, tooltip=tooltip) for name in _SOCKETS),
                io.String.Input(
                    "exact_seconds",
                    default="",
                    optional=True,
                    tooltip="How long each shot lasts in the film: one number for all, or one each, as in "
                    "6, 4.5, 6. Empty or 0 leaves a shot as it is.",
                ),
            ],
            outputs=[io.Conditioning.Output("text", tooltip="All the shots, for H3 Conditioning or H3 Join.")],
        )

    @classmethod
    def validate_inputs(cls, overlap: int | None) -> bool | str:
        return overlap is None or verdict(lambda: overlap_of(overlap))

    @classmethod
    def execute(
        cls, join: str, overlap: int, exact_seconds: str = "", **texts: data.Conditioning | None
    ) -> io.NodeOutput:
        parts = []
        for name in _SOCKETS:
            text = texts.get(name)
            if text is None:
                continue
            own = data.parts_of(text)
            if not own or own[0][1].encoded is not None:
                raise H3Error(f"{name} is not from H3 Text Encode or H3 Join. Connect one of those.")
            for index, (part, plan) in enumerate(own):
                shared = plan.overlap if index else overlap_of(overlap, join == CUT)
                parts.append(data.with_plan(part, overlap=shared))
        if not parts:
            raise H3Error("H3 Join has no shots. Connect an H3 Text Encode for each.")
        for index, seconds in enumerate(_lengths(exact_seconds, len(parts))):
            if seconds:
                parts[index] = _lasting(parts[index], seconds, index + 1)
        if len(parts) == 1:
            return output(parts[0])
        plans = [plan for _, plan in data.parts_of(data.joined(parts))]
        placed = place_shots([(plan.shot, plan.overlap) for plan in plans])
        notes = [
            f"Shot {number}: {shot.placement.start / FPS:.2f} to {shot.film_frames / FPS:.2f} s."
            for number, shot in enumerate(placed, start=1)
        ]
        notes += [note for shot in placed[1:] for note in shot.placement.notes]
        last = placed[-1]
        notes += dict.fromkeys(resampling_notes(last.soundtrack, *(plan.shot.soundtrack for plan in plans)))
        if last.soundtrack is not None:
            notes += last.soundtrack.notes(last.placement.start, last.new_frames)
        return output(data.joined(parts), notes=notes)


def _lengths(text: str, shots: int) -> list[float]:
    """Reads H3 Join's exact_seconds as a length for each shot, or none."""
    lengths = [to_number("exact_seconds", each) for each in re.findall(r"[^\s,;\uff0c\uff1b\u3001]+", text)]
    if len(lengths) not in (0, 1, shots):
        raise H3Error(
            f"exact_seconds has {len(lengths)} lengths for {shots} shots. Give one for all, or one for each, "
            "with a point for decimals."
        )
    return lengths * shots if len(lengths) == 1 else lengths


def _lasting(part: data.Conditioning, seconds: float, number: int) -> data.Conditioning:
    """Sets an exact length in seconds on one shot of H3 Join, whose prompt is encoded already."""
    ((_, plan),) = data.parts_of(part)
    if Task.of(plan.shot).CHANGES_FILM:
        raise H3Error(f"Shot {number} changes a finished film. Give H3 Join no exact_seconds for it.")
    try:
        shot = plan.shot.lasting(seconds)
    except H3Error as error:
        raise H3Error(f"Shot {number}: {error}") from None
    check_same_references(number, plan.shot, shot)
    return data.with_plan(part, shot=shot)


class Edit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackEdit",
            display_name="H3 Edit",
            description="Retakes, inpaints, restyles, loops or widens a video or clip, or gives it new sound.",
            inputs=[
                ShotSocket.Input("shot", tooltip="Its size and length are those that are sampled at a time."),
                time_input("start_time", "The second of the source at which the edit starts."),
                time_input("end_time", "The second at which it ends. 0 is the source's end."),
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
                io.String.Input(
                    "widen",
                    default="",
                    optional=True,
                    tooltip="A wider or taller shape, such as 16:9, to make around all of the video's pixels.",
                ),
            ],
            outputs=[ShotSocket.Output("shot", tooltip="The shot that makes this edit, for H3 Text Encode.")],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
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
        widen: str = "",
    ) -> io.NodeOutput:
        if (samples is None) == (video is None):
            raise H3Error("H3 Edit works on one source. Connect either a video or samples.")
        if samples is not None:
            source = film_source(finished_film(samples))
        elif isinstance(media := to_video(video, NAME), Video):
            source = video_source(media)
        else:
            raise H3Error(f"{NAME} has no moving picture. Connect a video.")
        if mask is not None and not mask.any():
            raise H3Error(
                "The mask is empty. Paint the part to edit with the mask editor. Load Image's mask is only a "
                "file's transparency, so open a white or coloured one with Load Image (as Mask), by a colour."
            )
        region = None
        if mask is not None:
            region = read_mask(mask.reshape(-1, *mask.shape[-2:], 1), image_file(cls.hidden, "mask"))
        kept = None if keep == _NEITHER else keep
        unused = []
        if loop and 0 < start_time <= end_time:  # the widgets still hold the range of a retake
            unused = [
                f"start_time and end_time are not used, because {start_time:g} to {end_time:g} s does not run "
                "across the loop's join."
            ]
            start_time = end_time = 0
        asked = Editing(source, start_time or None, end_time or None, region, kept, outside, loop)
        edited = shot.placed(Widening(asked, widen.strip()) if widen.strip() else asked)
        size = f"{edited.shape}, {edited.shape.rows:,} rows."
        return output(edited, notes=[size, *edited.report(since=shot), *unused])
