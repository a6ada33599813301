"""The nodes that decode a latent, and the inputs that they share with H3 Export."""

from io import BytesIO
from typing import Any

from comfy_api.latest import InputImpl, io

from ..h3.base.errors import H3Error
from ..h3.diffusion.geometry import MAX_FRAMES, SAMPLE_RATE
from ..h3.media.formats import DEFAULT_CRF, H264, MAX_CRF, MIN_CRF, settings_tags
from ..h3.media.time_range import MAX_START_SECONDS
from ..h3.pipeline.deliver.decoding import film_sound
from ..h3.pipeline.deliver.delivery import deliver
from ..h3.pipeline.deliver.outputs import Delivery
from ..h3.pipeline.deliver.playback import Playback
from . import loader
from .host.data import Latent, to_film
from .host.graph import source_of
from .host.storage import wants_metadata
from .host.vae import check_vae, frame_decoder, sound_decoder, vae_kind
from .host.watching import progress_bar, releasing_memory
from .schema import RARE, next_missing, output, schema

_VAE_KINDS = {"vae": "video", "audio_vae": "audio"}


def sources() -> list[io.Input]:
    return [
        io.Latent.Input("samples", lazy=True, tooltip="The sampled latent."),
        io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
        io.Vae.Input("audio_vae", lazy=True, tooltip="H3's audio VAE."),
    ]


def crf_input(tooltip: str) -> io.Input:
    return io.Int.Input("crf", default=DEFAULT_CRF, min=MIN_CRF, max=MAX_CRF, **RARE, tooltip=tooltip)


def trim_input() -> io.Input:
    return io.Float.Input(
        "trim_to",
        default=0,
        min=0,
        max=MAX_START_SECONDS,
        step=0.01,
        optional=True,
        tooltip="The seconds after which picture and sound both end. 0 keeps the whole film.",
    )


def match_input() -> io.Input:
    return io.Boolean.Input(
        "match_color",
        default=False,
        **RARE,
        tooltip="Takes out the drift in colour and contrast along a chain of extensions. Never across a cut.",
    )


def next_to_decode_with(hidden: Any, samples: Latent | None, **vaes: Any) -> list[str]:
    """Checks a decoding node's VAEs before sampling, and names the next lazy input to evaluate.

    H3 Loader's VAEs are known by their sockets, without loading.
    """
    for name, vae in vaes.items():
        source = source_of(hidden, name)
        if source is not None and source[0] == loader.NODE_ID:
            check_vae(name, loader.VAE_SLOTS[source[1]], _VAE_KINDS[name])
        elif vae is None:
            return [name]
        else:
            check_vae(name, vae_kind(vae), _VAE_KINDS[name])
    return next_missing(samples=samples, **vaes)


_MOST_FRAMES = 100 * MAX_FRAMES


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDecode",
            display_name="H3 Decode",
            description="Decodes a latent straight into an MP4 with sound, a few frames at a time.",
            inputs=[
                *sources(),
                crf_input("H.264 quality: lower is better. Leave Save Video on auto, or it encodes again."),
                trim_input(),
                match_input(),
            ],
            outputs=[
                io.Video.Output("video", tooltip="The MP4, with its sound, for Save Video."),
                io.Audio.Output("audio", tooltip="The sound alone, uncompressed."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def check_lazy_status(
        cls,
        samples: Latent | None,
        vae: Any,
        audio_vae: Any,
        crf: int = DEFAULT_CRF,
        trim_to: float = 0,
        **_: Any,
    ) -> list[str]:
        Delivery(crf, trim_to=trim_to or None)
        return next_to_decode_with(cls.hidden, samples, vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(
        cls,
        samples: Latent,
        vae: Any,
        audio_vae: Any,
        crf: int = DEFAULT_CRF,
        trim_to: float = 0,
        match_color: bool = False,
    ) -> io.NodeOutput:
        played = Playback(to_film(samples), trim_to or None, match_color)
        notes: list[str] = []
        # In memory: temporary files pile up, and deleting one would break the host's cached VIDEO.
        file = BytesIO()
        with releasing_memory("Decoding"):
            sound = film_sound(sound_decoder(audio_vae), played.film, notes.append)
            health = deliver(
                file,
                H264,
                played,
                frame_decoder(vae, played.film, notes.append),
                sound,
                crf=crf,
                tags=settings_tags(played.settings) if wants_metadata() else {},
                progress=progress_bar(),
                note=notes.append,
            )
        file.seek(0)
        audio = {"waveform": played.sound(sound)[None], "sample_rate": SAMPLE_RATE}
        return output(InputImpl.VideoFromFile(file), audio, notes=notes + health.lines())


class DecodeImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDecodeImage",
            display_name="H3 Decode Image",
            description="Decodes frames as images: the still of a 5-frame shot, or any range of a film.",
            inputs=[
                *sources()[:2],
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
                match_input(),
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
        return next_to_decode_with(cls.hidden, samples, vae=vae)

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
