"""The nodes that decode a latent: H3 Decode, H3 Decode Image and H3 Export."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from comfy_api.latest import InputImpl, io

from ..h3.base.reporting import H3Error
from ..h3.diffusion.geometry import MAX_FRAMES
from ..h3.media.formats import FORMATS, H264, NUMBERED, FileFormat, settings_tags
from ..h3.media.numbered import frame_path
from ..h3.media.time_range import MAX_START_SECONDS
from ..h3.pipeline.deliver.delivery import deliver
from ..h3.pipeline.deliver.playback import Playback
from ..h3.request.request import Delivery
from . import loader
from .host.data import Latent, to_film
from .host.graph import source_of
from .host.storage import as_output, check_prefix, new_output_file, output_name, wants_metadata
from .host.vae import check_not_swapped, check_vaes, frame_decoder, sound_decoder
from .host.watching import progress_bar, releasing_memory
from .schema import RARE, Notes, next_missing, option_inputs, output, schema, verdict

_MOST_FRAMES = 100 * MAX_FRAMES
_CHOICES = {f"{format.suffix[1:]} ({format.label})": format for format in FORMATS}
_PLAYED = "h264", "vp9"  # by any browser


def _sources() -> list[io.Input]:
    return [
        io.Latent.Input("samples", lazy=True, tooltip="The sampled latent."),
        io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
        io.Vae.Input("audio_vae", lazy=True, tooltip="H3's audio VAE."),
    ]


def _trim_inputs() -> list[io.Input]:
    return option_inputs(Delivery, ["trim_to"], optional=True, max=MAX_START_SECONDS, step=0.01)


def _delivery_of(inputs: dict[str, Any]) -> Delivery:
    """Checks the options for saving that are among a node's inputs."""
    return Delivery.among(inputs | {"trim_to": inputs.get("trim_to") or None})


def _next_to_decode_with(hidden: Any, samples: Latent | None, **vaes: Any) -> list[str]:
    """Checks a decoding node's VAEs before sampling, and names the next lazy input to evaluate.

    H3 Loader's VAEs are known by their sockets, without loading.
    """
    for name, vae in vaes.items():
        source = source_of(hidden, name)
        if source is not None and source[0] == loader.NODE_ID:
            check_not_swapped(name, loader.VAE_SLOTS[source[1]])
        elif vae is None:
            return [name]
        else:
            check_vaes(**{name: vae})
    return next_missing(samples=samples, **vaes)


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDecode",
            display_name="H3 Decode",
            description="Decodes a latent straight into an MP4 with sound, a few frames at a time.",
            inputs=[
                *_sources(),
                *option_inputs(
                    Delivery,
                    ["crf"],
                    **RARE,
                    tooltip="H.264 quality: lower is better. Leave Save Video on auto, or it encodes again.",
                ),
                *_trim_inputs(),
                *option_inputs(Delivery, ["match_color"], **RARE),
            ],
            outputs=[
                io.Video.Output("video", tooltip="The MP4, with its sound, for Save Video."),
                io.Audio.Output("audio", tooltip="The sound alone, uncompressed."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def check_lazy_status(cls, samples: Latent | None, vae: Any, audio_vae: Any, **saving: Any) -> list[str]:
        _delivery_of(saving)
        return _next_to_decode_with(cls.hidden, samples, vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(cls, samples: Latent, vae: Any, audio_vae: Any, **saving: Any) -> io.NodeOutput:
        delivery = _delivery_of(saving)
        played = Playback(to_film(samples), delivery.trim_to, delivery.match_color)
        notes: list[str] = []
        # In memory: temporary files pile up, and deleting one would break the host's cached VIDEO.
        file = BytesIO()
        with releasing_memory("Decoding"):
            sound = played.own_sound(sound_decoder(audio_vae), notes.append)
            health = deliver(
                file,
                H264,
                played,
                frame_decoder(vae, played.film, notes.append),
                sound,
                crf=delivery.crf,
                tags=settings_tags(played.settings) if wants_metadata() else {},
                progress=progress_bar(),
                note=notes.append,
            )
        file.seek(0)
        audio = {"waveform": played.sound(sound)[None], "sample_rate": played.sample_rate}
        return output(InputImpl.VideoFromFile(file), audio, notes=notes + health.lines())


class DecodeImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDecodeImage",
            display_name="H3 Decode Image",
            description="Decodes frames as images: the still of a 5-frame shot, or any range of a film.",
            inputs=[
                *_sources()[:2],
                io.Int.Input(
                    "frame",
                    default=0,
                    min=-_MOST_FRAMES,
                    max=_MOST_FRAMES,
                    tooltip="0 is the first, -1 the last.",
                ),
                io.Int.Input(
                    "count",
                    default=1,
                    min=0,
                    max=_MOST_FRAMES,
                    optional=True,
                    tooltip="How many frames, from that one on. 0 takes all to the end.",
                ),
                *option_inputs(Delivery, ["match_color"], **RARE),
            ],
            outputs=[
                io.Image.Output("image", tooltip="The frames, for Save Image or any other node."),
                io.Float.Output(
                    "fps", tooltip="Their rate: 24, or that of the video that was edited or extended."
                ),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def check_lazy_status(cls, samples: Latent | None, vae: Any, count: int = 1, **_: Any) -> list[str]:
        if count < 0:
            raise H3Error(f"A count of {count} frames is out of range: use 1 or more, or 0 for all to the end.")
        return _next_to_decode_with(cls.hidden, samples, vae=vae)

    @classmethod
    def execute(
        cls, samples: Latent, vae: Any, frame: int, count: int = 1, match_color: bool = False
    ) -> io.NodeOutput:
        played = Playback(to_film(samples), match_color=match_color)
        start, _ = played.span(frame, None)
        notes: list[str] = []
        with releasing_memory("Decoding"):
            stop = start + count if count else None
            decode = frame_decoder(vae, played.film, notes.append)
            images = played.images(decode, start, stop, notes.append, progress_bar())
        return output(images, float(played.rate), notes=notes)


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
                *_sources(),
                io.String.Input(
                    "filename_prefix", default="video/H3", tooltip="Its name in the output folder."
                ),
                io.Combo.Input(
                    "format",
                    list(_CHOICES),
                    default="mov (ProRes 422 HQ)",
                    tooltip="The kind of file. Numbered frames go into a folder of their own, without sound.",
                ),
                *_trim_inputs(),
                *option_inputs(Delivery, ["crf", "match_color"], **RARE),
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
        cls, samples: Latent | None, vae: Any, audio_vae: Any, filename_prefix: str, format: str, **saving: Any
    ) -> list[str]:
        check_prefix(filename_prefix)
        _chosen(format)
        _delivery_of(saving)
        return _next_to_decode_with(cls.hidden, samples, vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(
        cls, samples: Latent, vae: Any, audio_vae: Any, filename_prefix: str, format: str, **saving: Any
    ) -> io.NodeOutput:
        kind, delivery = _chosen(format), _delivery_of(saving)
        played = Playback(to_film(samples), delivery.trim_to, delivery.match_color)
        # As the host's own nodes do, so that dropping the file on the canvas opens its workflow.
        graph = {**(cls.hidden.extra_pnginfo or {}), "prompt": cls.hidden.prompt}
        tags = {name: json.dumps(value) for name, value in graph.items()} | settings_tags(played.settings)
        notes = Notes()
        with (
            new_output_file(filename_prefix, *played.size, kind.suffix) as name,
            releasing_memory("Decoding"),
            _target(name, kind) as path,
        ):
            health = deliver(
                path,
                kind,
                played,
                frame_decoder(vae, played.film, notes.append),
                played.own_sound(sound_decoder(audio_vae), notes.append) if kind.sound else None,
                crf=delivery.crf,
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
