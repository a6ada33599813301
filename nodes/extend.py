"""The nodes that make a film of several clips: H3 Extend and H3 Join."""

from typing import Any

from comfy_api.latest import io

from ..h3.base.reporting import H3Error
from ..h3.diffusion.geometry import DEFAULT_OVERLAP, FPS, GROUP_FRAMES, MAX_OVERLAP, STILL_FRAMES, overlap_of
from ..h3.media.video import Video
from ..h3.pipeline.placements.extension import after_film, after_video, place_shots
from ..h3.request.shot import Shot
from .host import data
from .host.data import Latent, finished_film
from .host.media import to_video
from .schema import ShotSocket, output, schema, verdict


def overlap_input() -> io.Input:
    return io.Int.Input(
        "overlap",
        default=DEFAULT_OVERLAP,
        min=STILL_FRAMES,
        max=MAX_OVERLAP,
        step=GROUP_FRAMES,
        tooltip="How many last frames, with their sound, guide the next clip: 17k+5.",
    )


class Extend(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackExtend",
            display_name="H3 Extend",
            description="Makes a shot go on from the end of a finished clip, or of any video.",
            inputs=[
                ShotSocket.Input("shot", tooltip="The next clip. Its frames include the overlap."),
                overlap_input(),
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
    ) -> io.NodeOutput:
        if (samples is None) == (video is None):
            raise H3Error("H3 Extend goes on from one clip. Connect either samples or a video.")
        if samples is not None:
            previous = after_film(finished_film(samples), overlap, keep_previous, cut)
        elif isinstance(media := to_video(video, "The video to extend"), Video):
            previous = after_video(media, overlap, keep_previous, cut)
        else:
            raise H3Error("The video to extend has no moving picture. Use a picture as the shot's first frame.")
        longer = shot.placed(previous)
        added, total = longer.new_frames, round(longer.placement.result_length(longer)[0] * FPS)
        summary = f"{longer.shape}. It adds {added} frames, which makes {total} ({total / FPS:.2f} s)."
        return output(longer, notes=[summary, *longer.report(since=shot)])


CUT, CONTINUATION = "cut", "continuation"
_SOCKETS = [f"text_{number}" for number in range(1, 7)]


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
                overlap_input(),
                *(io.Conditioning.Input(name, optional=True, tooltip=tooltip) for name in _SOCKETS),
            ],
            outputs=[io.Conditioning.Output("text", tooltip="All the shots, for H3 Conditioning or H3 Join.")],
        )

    @classmethod
    def validate_inputs(cls, overlap: int | None) -> bool | str:
        return overlap is None or verdict(lambda: overlap_of(overlap))

    @classmethod
    def execute(cls, join: str, overlap: int, **texts: data.Conditioning | None) -> io.NodeOutput:
        parts, shots = [], []
        for name in _SOCKETS:
            text = texts.get(name)
            if text is None:
                continue
            own = data.parts_of(text)
            if not own or own[0][1].encoded is not None:
                raise H3Error(f"{name} is not from H3 Text Encode or H3 Join. Connect one of those.")
            for index, (part, plan) in enumerate(own):
                shots.append((plan.shot, plan.overlap if index else overlap_of(overlap, join == CUT)))
                parts.append(data.with_plan(part, overlap=shots[-1][1]))
        if not parts:
            raise H3Error("H3 Join has no shots. Connect an H3 Text Encode for each.")
        if len(parts) == 1:
            return output(parts[0])
        placed = place_shots(shots)
        notes = [
            f"Shot {number}: {shot.placement.start / FPS:.2f} to {shot.film_frames / FPS:.2f} s."
            for number, shot in enumerate(placed, start=1)
        ]
        notes += [note for shot in placed[1:] for note in shot.placement.notes]
        last = placed[-1]
        if last.soundtrack is not None:
            notes += last.soundtrack.notes(last.placement.start, last.new_frames)
        return output(data.joined(parts), notes=notes)
