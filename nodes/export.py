import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.media.formats import DEFAULT_CRF, FORMATS, NUMBERED, FileFormat, settings_tags
from ..h3.media.writer import frame_path
from ..h3.pipeline.deliver.decoding import film_sound
from ..h3.pipeline.deliver.delivery import deliver
from ..h3.pipeline.deliver.outputs import Delivery
from ..h3.pipeline.deliver.playback import Playback
from .decode import crf_input, match_input, next_to_decode_with, sources, trim_input
from .host.data import Latent, to_film
from .host.storage import check_prefix, new_output_file, output_name, wants_metadata
from .host.training import as_output
from .host.vae import frame_decoder, sound_decoder
from .host.watching import progress_bar, releasing_memory
from .schema import Notes, output, schema, verdict

_CHOICES = {f"{format.suffix[1:]} ({format.label})": format for format in FORMATS}
_PLAYED = "h264", "vp9"  # by any browser


def _chosen(name: str) -> FileFormat:
    if name not in _CHOICES:
        raise H3Error(f"The format {name!r} is not one of H3 Export's. Use {', '.join(_CHOICES)}.")
    return _CHOICES[name]


@contextmanager
def _target(path: Path, format: FileFormat) -> Iterator[Path]:
    """Yields the path to export to. Numbered frames get a new folder, which is removed if it stays empty."""
    if format is not NUMBERED:
        yield path
        return
    (folder := path.with_suffix("")).mkdir()
    try:
        yield folder / f"frame_%05d{format.suffix}"
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()


class Export(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackExport",
            display_name="H3 Export",
            description="Decodes a latent straight into a file for an editor: ProRes, lossless, PNGs or sound.",
            inputs=[
                *sources(),
                io.String.Input(
                    "filename_prefix", default="video/H3", tooltip="Its name in the output folder."
                ),
                io.Combo.Input(
                    "format",
                    list(_CHOICES),
                    default="mov (ProRes 422 HQ)",
                    tooltip="The kind of file. Numbered frames go into a folder of their own, without sound.",
                ),
                trim_input(),
                crf_input("The quality of H.264, HEVC and VP9: lower is better."),
                match_input(),
            ],
            outputs=[],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo, io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: str | None) -> bool | str:
        return filename_prefix is None or verdict(lambda: check_prefix(filename_prefix))

    @classmethod
    def check_lazy_status(
        cls,
        samples: Latent | None,
        vae: Any,
        audio_vae: Any,
        filename_prefix: str,
        format: str,
        trim_to: float = 0,
        crf: int = DEFAULT_CRF,
        **_: Any,
    ) -> list[str]:
        check_prefix(filename_prefix)
        _chosen(format)
        Delivery(crf, trim_to=trim_to or None)
        return next_to_decode_with(cls.hidden, samples, vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(
        cls,
        samples: Latent,
        vae: Any,
        audio_vae: Any,
        filename_prefix: str,
        format: str,
        trim_to: float = 0,
        crf: int = DEFAULT_CRF,
        match_color: bool = False,
    ) -> io.NodeOutput:
        kind, played = _chosen(format), Playback(to_film(samples), trim_to or None, match_color)
        name = new_output_file(filename_prefix, *played.size, kind.suffix)
        # As the host's own nodes do, so that dropping the file on the canvas opens its workflow.
        graph = {**(cls.hidden.extra_pnginfo or {}), "prompt": cls.hidden.prompt}
        tags = {name: json.dumps(value) for name, value in graph.items()} | settings_tags(played.settings)
        notes = Notes()
        with releasing_memory("Decoding"), _target(name, kind) as path:
            health = deliver(
                path,
                kind,
                played,
                frame_decoder(vae, played.film, notes.append),
                film_sound(sound_decoder(audio_vae), played.film, notes.append) if kind.sound else None,
                crf=crf,
                tags=tags if wants_metadata() else {},
                progress=progress_bar(),
                note=notes.append,
            )
        for line in *health.lines(), f"Saved as {output_name(path)}":
            notes.append(line)
        result = output(notes=notes)
        result.ui["files"] = saved = [as_output(frame_path(path, 1) if kind is NUMBERED else path)]
        if kind.picture is None:
            result.ui["audio"] = saved
        elif kind is NUMBERED or kind.name in _PLAYED:
            result.ui |= {"images": saved, "animated": (kind is not NUMBERED,)}
        return result
