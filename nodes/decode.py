from io import BytesIO
from typing import Any

from comfy_api.latest import InputImpl, io

from ..h3.base.errors import H3Error
from ..h3.diffusion.geometry import MAX_FRAMES, SAMPLE_RATE
from ..h3.media.formats import DEFAULT_CRF, H264
from ..h3.media.settings_tags import settings_tags
from ..h3.pipeline.decoding import film_sound
from ..h3.pipeline.delivery import deliver
from ..h3.pipeline.outputs import Delivery
from ..h3.pipeline.playback import Playback
from .decode_inputs import crf_input, match_input, next_to_decode_with, sources, trim_input
from .host.data import Latent, to_film
from .host.storage import wants_metadata
from .host.vae_use import sound_decoder, window_decoder
from .host.watching import progress_bar, releasing_memory
from .schema import output, schema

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
                window_decoder(vae, played.film, notes.append),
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
            decode = window_decoder(vae, played.film, notes.append)
            images = played.images(decode, start, stop, notes.append, progress_bar())
        return output(images, float(played.rate), notes=notes)


NODES = [Decode, DecodeImage]
