from io import BytesIO
from typing import Any

from comfy_api.latest import InputImpl, io

from ..h3.diffusion.geometry import MAX_FRAMES, SAMPLE_RATE
from ..h3.media.mp4 import DEFAULT_CRF, MAX_CRF, MIN_CRF, check_crf
from ..h3.pipeline.decoding import film_sound, film_still, heard_sound
from ..h3.pipeline.film_video import write_video
from . import loader
from .host.data import Latent, to_film
from .host.graph import source_of
from .host.storage import wants_metadata
from .host.vae_use import check_vae, sound_decoder, vae_kind, window_decoder
from .host.watching import progress_bar, releasing_memory
from .schema import RARE, next_missing, output, schema

_VAE_KINDS = {"vae": "video", "audio_vae": "audio"}


def _next_to_decode_with(hidden: Any, samples: Latent | None, **vaes: Any) -> list[str]:
    """Finds a wrong VAE before sampling. Our loader's are known by their sockets, without loading."""
    for name, vae in vaes.items():
        source = source_of(hidden, name)
        if source is not None and source[0] == loader.NODE_ID:
            check_vae(name, loader.VAE_SLOTS[source[1]], _VAE_KINDS[name])
        elif vae is None:
            return [name]
        else:
            check_vae(name, vae_kind(vae), _VAE_KINDS[name])
    return next_missing(samples=samples, **vaes)


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDecode",
            display_name="H3 Decode",
            description="Decodes a latent straight into an MP4 with sound, a few frames at a time.",
            inputs=[
                io.Latent.Input("samples", lazy=True, tooltip="The sampled latent."),
                io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
                io.Vae.Input("audio_vae", lazy=True, tooltip="H3's audio VAE."),
                io.Int.Input(
                    "crf",
                    default=DEFAULT_CRF,
                    min=MIN_CRF,
                    max=MAX_CRF,
                    **RARE,
                    tooltip="H.264 quality: lower is better. Leave Save Video on auto, or it encodes again.",
                ),
            ],
            outputs=[
                io.Video.Output("video", tooltip="The MP4, with its sound, for Save Video."),
                io.Audio.Output("audio", tooltip="The sound alone, uncompressed."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def check_lazy_status(
        cls, samples: Latent | None, vae: Any, audio_vae: Any, crf: int = DEFAULT_CRF
    ) -> list[str]:
        check_crf(crf)
        return _next_to_decode_with(cls.hidden, samples, vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(cls, samples: Latent, vae: Any, audio_vae: Any, crf: int = DEFAULT_CRF) -> io.NodeOutput:
        film = to_film(samples)
        notes: list[str] = []
        # In memory: temporary files pile up, and deleting one would break the host's cached VIDEO.
        file = BytesIO()
        with releasing_memory("Decoding"):
            sound = film_sound(sound_decoder(audio_vae), film, notes.append)
            health = write_video(
                file,
                film,
                window_decoder(vae),
                sound,
                crf=crf,
                settings=film.settings if wants_metadata() else {},
                progress=progress_bar(),
                note=notes.append,
            )
        notes += health.lines()
        file.seek(0)
        sound = heard_sound(film, sound)
        return output(
            InputImpl.VideoFromFile(file), {"waveform": sound[None], "sample_rate": SAMPLE_RATE}, notes=notes
        )


class DecodeImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackDecodeImage",
            display_name="H3 Decode Image",
            description="Decodes one frame: the still of a 5-frame shot, or any frame of a clip.",
            inputs=[
                io.Latent.Input("samples", lazy=True, tooltip="The sampled latent."),
                io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
                io.Int.Input(
                    "frame",
                    default=0,
                    min=-100 * MAX_FRAMES,
                    max=100 * MAX_FRAMES,
                    tooltip="0 is the first, -1 the last.",
                ),
            ],
            outputs=[io.Image.Output("image", tooltip="The frame, for Save Image.")],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def check_lazy_status(cls, samples: Latent | None, vae: Any, frame: int) -> list[str]:
        return _next_to_decode_with(cls.hidden, samples, vae=vae)

    @classmethod
    def execute(cls, samples: Latent, vae: Any, frame: int) -> io.NodeOutput:
        notes: list[str] = []
        with releasing_memory("Decoding"):
            still = film_still(window_decoder(vae), to_film(samples), frame, notes.append)[None].cpu()
        return output(still, notes=notes)


NODES = [Decode, DecodeImage]
