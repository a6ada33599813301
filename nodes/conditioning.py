from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from .encoding import encode_joined, encode_media
from .host import data
from .schema import next_missing, output, schema


class Conditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackConditioning",
            display_name="H3 Conditioning",
            description="Encodes the shot's media with the VAEs, and makes its empty latent.",
            inputs=[
                io.Conditioning.Input("text", tooltip="From H3 Text Encode or H3 Join, with its shots."),
                io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
                io.Vae.Input("audio_vae", lazy=True, tooltip="H3's audio VAE."),
            ],
            outputs=[
                io.Conditioning.Output(
                    "positive", tooltip="The prompt and the encoded media, for the sampler."
                ),
                io.Latent.Output("latent", tooltip="The shot's empty picture and sound, for the sampler."),
            ],
        )

    @classmethod
    def check_lazy_status(cls, text: data.Conditioning, vae: Any, audio_vae: Any) -> list[str]:
        return next_missing(vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(cls, text: data.Conditioning, vae: Any, audio_vae: Any) -> io.NodeOutput:
        shot = data.shot_of(text)
        if shot is None:
            raise H3Error("This conditioning carries no shot. Take it from H3 Text Encode.")
        if data.ENCODED in data.extras_of(text):
            raise H3Error(
                "This conditioning has been through H3 Conditioning already. Connect it to the sampler."
            )
        notes: list[str] = []
        if links := data.links_of(text):
            positive, film = encode_joined(links, vae, audio_vae, notes.append)
        else:
            positive, film = encode_media(text, shot, vae, audio_vae, notes.append)
        return output(positive, data.to_latent(film, positive), notes=dict.fromkeys(notes))
