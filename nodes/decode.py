"""The nodes that decode a latent: H3 Decode, H3 Decode Image and H3 Export."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest import InputImpl, io

from ..h3.base.reporting import H3Error, no_notes
from ..h3.diffusion.geometry import MAX_FRAMES
from ..h3.media.film import Film
from ..h3.media.footage_formats import better_format, describe_losses, format_for
from ..h3.media.formats import (
    FORMATS,
    H264,
    NUMBERED,
    STILLS,
    TIMELINE,
    WAV,
    FileFormat,
    check_picture_format,
    settings_tags,
)
from ..h3.media.numbered import frame_path, is_numbered
from ..h3.media.otio import listed_media
from ..h3.media.time_range import MAX_START_SECONDS
from ..h3.pipeline.deliver.delivery import deliver, export
from ..h3.pipeline.deliver.playback import Playback
from ..h3.request.request import QUIETEST, Delivery
from . import loader
from .host.data import Latent, to_film
from .host.graph import makes_picture, source_of
from .host.lists import ListWatch
from .host.results import Element, saved_result, temporary_result
from .host.storage import as_output, check_prefix, new_output_file, output_name, wants_metadata
from .host.vae import check_not_swapped, check_vaes, frame_decoder, sound_decoder
from .host.watching import progress_bar, releasing_memory
from .schema import RARE, Notes, next_missing, option_inputs, output, schema, verdict

_MOST_FRAMES = 100 * MAX_FRAMES
_CHOICES = {f"{format.suffix[1:]} ({format.label})": format for format in FORMATS if format.suffix != ".jpeg"}
_MAY_BE_EMPTY = "trim_to", "size", "fps", "loudness"
_PLAYED = "h264", "vp9"  # by any browser
_DECODING = ListWatch()


def _sources() -> list[io.Input]:
    return [
        io.Latent.Input("samples", lazy=True, tooltip="The sampled latent."),
        io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
        io.Vae.Input("audio_vae", lazy=True, tooltip="H3's audio VAE."),
    ]


def _trim_inputs() -> list[io.Input]:
    return option_inputs(Delivery, ["trim_to"], optional=True, max=MAX_START_SECONDS, step=0.01)


def _conversion_inputs() -> list[io.Input]:
    return [
        *option_inputs(Delivery, ["size"], **RARE),
        *option_inputs(Delivery, ["fps"], **RARE, step=0.001),
        *option_inputs(Delivery, ["loudness"], **RARE, min=QUIETEST, max=0, step=0.1),
    ]


def _delivery_of(inputs: dict[str, Any]) -> Delivery:
    """Checks the options for saving that are among a node's inputs. An empty or 0 widget gives none."""
    return Delivery.among(inputs | {name: inputs.get(name) or None for name in _MAY_BE_EMPTY})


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


def _check_format(hidden: Any, samples: Latent | None, format: FileFormat) -> None:
    """Refuses a format with sound for a picture: before it is sampled, where the graph tells."""
    if makes_picture(hidden) if samples is None else to_film(samples).is_picture:
        check_picture_format(format)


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
                *option_inputs(Delivery, ["match_color", "drop_unsupported"], **RARE),
                *_conversion_inputs(),
                *option_inputs(
                    Delivery,
                    ["metadata"],
                    **RARE,
                    tooltip="Store the prompt and the settings in the video. Save Video adds the workflow "
                    "either way, so use H3 Export for a file with neither.",
                ),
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
        _check_format(cls.hidden, samples, H264)
        _DECODING.expect()
        return _next_to_decode_with(cls.hidden, samples, vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(cls, samples: Latent, vae: Any, audio_vae: Any, **saving: Any) -> io.NodeOutput:
        delivery = _delivery_of(saving)
        played = Playback.of(to_film(samples), delivery)
        notes: list[str] = []
        # In memory: temporary files pile up, and deleting one would break the host's cached VIDEO.
        file = BytesIO()
        with releasing_memory("Decoding"):
            sound = played.own_sound(sound_decoder(audio_vae), notes.append)
            health = deliver(
                file,
                format_for(played.footage, H264, is_named=False, may_drop=delivery.drop_unsupported),
                played,
                frame_decoder(vae, played.film, notes.append),
                sound,
                crf=delivery.crf,
                tags=settings_tags(played.settings) if delivery.metadata and wants_metadata() else {},
                progress=progress_bar(),
                note=notes.append,
            )
        file.seek(0)
        heard, rate = played.delivered_sound(sound, WAV, no_notes)
        audio = {"waveform": torch.from_numpy(heard)[None], "sample_rate": rate}
        result = output(InputImpl.VideoFromFile(file), audio, notes=notes + health.lines())
        if _DECODING.has_several():  # Save Video shows one clip of a list, and does not say which
            result.ui["results"] = [temporary_result(played.film, file.getvalue(), bool(health.warnings))]
        return result


class DecodeImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDecodeImage",
            display_name="H3 Decode Image",
            description="Decodes frames as images: a picture, a 5-frame shot's still, or any range of a film.",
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
def _target(path: Path, format: FileFormat, is_picture: bool) -> Iterator[Path]:
    """Yields the path to export to. A set of files gets a new folder, which is removed if it stays empty."""
    if format not in (NUMBERED, TIMELINE) or is_picture:
        yield path
        return
    (folder := path.with_suffix("")).mkdir()
    try:
        yield folder / (
            f"frame_%05d{format.suffix}" if format is NUMBERED else folder.name.rstrip("_") + format.suffix
        )
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()


class Export(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackExport",
            display_name="H3 Export",
            description="Decodes a latent for an editor: to ProRes, lossless, PNGs, sound or a timeline.",
            inputs=[
                *_sources(),
                io.String.Input(
                    "filename_prefix", default="video/H3", tooltip="Its name in the output folder."
                ),
                io.Combo.Input(
                    "format",
                    list(_CHOICES),
                    default="mov (ProRes 422 HQ)",
                    tooltip="The kind of file. Numbered frames, and a timeline with its shots, get a folder.",
                ),
                *_trim_inputs(),
                *option_inputs(Delivery, ["crf", "match_color", "drop_unsupported"], **RARE),
                *_conversion_inputs(),
                *option_inputs(
                    Delivery,
                    ["metadata"],
                    optional=True,
                    tooltip="Store the prompt, the settings and the workflow in the files.",
                ),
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
        _check_format(cls.hidden, samples, _chosen(format))
        _delivery_of(saving)
        return _next_to_decode_with(cls.hidden, samples, vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(
        cls, samples: Latent, vae: Any, audio_vae: Any, filename_prefix: str, format: str, **saving: Any
    ) -> io.NodeOutput:
        kind, delivery = _chosen(format), _delivery_of(saving)
        played = Playback.of(to_film(samples), delivery)
        # As the host's own nodes do, so that dropping the file on the canvas opens its workflow.
        graph = {**(cls.hidden.extra_pnginfo or {}), "prompt": cls.hidden.prompt}
        tags = {name: json.dumps(value) for name, value in graph.items()} | settings_tags(played.settings)
        if not (delivery.metadata and wants_metadata()):
            tags = {}
        if kind in STILLS:  # which hold no workflow
            tags = settings_tags(played.settings) if tags else {}
        notes = Notes()
        kind = format_for(played.footage, kind, is_named=False, may_drop=delivery.drop_unsupported)
        better = None if delivery.drop_unsupported else better_format(played.footage, kind)
        if played.footage is not None and better is not None:  # the sampling is done, so it is not refused
            notes.append(f"Warning: {describe_losses(played.footage, kind)} It is saved as a {better.suffix}.")
            kind = better
        with (
            new_output_file(filename_prefix, *played.conversion.size, kind.suffix) as name,
            releasing_memory("Decoding"),
            _target(name, kind, played.film.is_picture) as path,
        ):
            health = export(
                path,
                kind,
                played,
                frame_decoder(vae, played.film, notes.append),
                lambda: sound_decoder(audio_vae),
                crf=delivery.crf,
                tags=tags,
                progress=progress_bar(),
                note=notes.append,
            )
        held = "the workflow" if "prompt" in tags else "the settings"
        inside = f", with the prompt and {held} inside. Turn metadata off to leave them out." if tags else ""
        for line in *(health.lines() if health else ()), f"Saved as {output_name(path)}{inside}":
            notes.append(line)
        result = output(notes=notes)
        result.ui |= _for_the_canvas(played.film, path, kind, name)
        return result


def _for_the_canvas(film: Film, path: Path, format: FileFormat, name: Path) -> dict[str, list[Any]]:
    """Describes an export under ComfyUI's usual keys, and as a result to show and download.

    Every key is always there, since ComfyUI joins those of a list's items and fails on a missing one.
    """
    first = frame_path(path, 1) if is_numbered(path) else path
    files = [as_output(first)]
    element: Element | None = None
    if format is TIMELINE:
        files += map(as_output, listed_media(path))
    elif format.picture is None:
        element = "audio"
    elif format.sound is None:
        element = "img"
    elif format.name in _PLAYED:
        element = "video"
    is_seen = element in ("img", "video")
    return {
        "files": files,
        "audio": files if element == "audio" else [],
        "images": files if is_seen else [],
        "animated": [element == "video"] if is_seen else [],
        "results": [saved_result(film, path if path == name else path.parent, first, element)],
    }
