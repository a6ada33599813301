from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.diffusion.geometry import FPS
from ..h3.request.extension import check_overlap, overlap_of
from ..h3.request.storyboard import place_shots
from .extend import overlap_input
from .host import data
from .schema import output, schema, verdict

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


NODES = [Join]
