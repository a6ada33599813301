"""The nodes that make a film of several clips: H3 Extend and H3 Join."""

from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.diffusion.geometry import FPS, GROUP_FRAMES, STILL_FRAMES
from ..h3.media.video import Video
from ..h3.request.extension import (
    DEFAULT_OVERLAP,
    MAX_OVERLAP,
    check_overlap,
    overlap_of,
    previous_film,
    previous_video,
)
from ..h3.request.shot import Shot
from ..h3.request.storyboard import place_shots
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
        return overlap is None or verdict(lambda: check_overlap(overlap))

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
            previous = previous_film(finished_film(samples), overlap, keep_previous, cut)
        elif isinstance(media := to_video(video, "The video to extend"), Video):
            previous = previous_video(media, overlap, keep_previous, cut)
        else:
            raise H3Error("The video to extend has no moving picture. Use a picture as the shot's first frame.")
        longer = shot.extending(previous)
        added, total = longer.new_frames, round(longer.result_length[0] * FPS)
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
        return overlap is None or verdict(lambda: check_overlap(overlap))

    @classmethod
    def execute(cls, join: str, overlap: int, **texts: data.Conditioning | None) -> io.NodeOutput:
        links: list[data.Link] = []
        for name in _SOCKETS:
            if (text := texts.get(name)) is not None:
                if data.shot_of(text) is None or data.ENCODED in data.extras_of(text):
                    raise H3Error(f"{name} is not from H3 Text Encode or H3 Join. Connect one of those.")
                first, *rest = data.links_of(text) or [data.Link(text, 0)]
                links += [first._replace(overlap=overlap_of(overlap, join == CUT)), *rest]
        if not links:
            raise H3Error("H3 Join has no shots. Connect an H3 Text Encode for each.")
        if len(links) == 1:
            return output(links[0].text)
        shots = place_shots([(link.shot, link.overlap) for link in links])
        notes = [
            f"Shot {number}: {shot.first_new_frame / FPS:.2f} to {shot.film_frames / FPS:.2f} s."
            for number, shot in enumerate(shots, start=1)
        ]
        notes += [note for shot in shots[1:] if shot.previous for note in shot.previous.notes]
        last = shots[-1]
        notes += last.soundtrack.notes(last.first_new_frame, last.new_frames) if last.soundtrack else []
        return output(data.with_extras(links[0].text, {data.LINKS: tuple(links)}), notes=notes)
