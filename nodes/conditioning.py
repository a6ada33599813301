from typing import Any

from comfy_api.latest import io

from ..h3.conditioning import encode_conditions
from ..h3.errors import H3Error
from ..h3.film import Film, Segment
from ..h3.latents import Latents
from .host import data
from .host.vae import HostedVideoVae, check_vae, frame_encoder, sound_encoder, vae_kind
from .host.watching import progress_bar
from .schema import CATEGORY, next_missing, output


class Conditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PackConditioning",
            display_name="H3 Conditioning",
            category=CATEGORY,
            description="Encodes the shot's media with the VAEs, and makes its empty latent.",
            inputs=[
                io.Conditioning.Input("text", tooltip="From H3 Text Encode, which carries the shot along."),
                io.Vae.Input("vae", lazy=True, tooltip="H3's video VAE."),
                io.Vae.Input("audio_vae", lazy=True, tooltip="H3's audio VAE."),
            ],
            outputs=[io.Conditioning.Output("positive"), io.Latent.Output("latent")],
        )

    @classmethod
    def check_lazy_status(cls, text: data.Conditioning, vae: Any, audio_vae: Any) -> list[str]:
        return next_missing(vae=vae, audio_vae=audio_vae)

    @classmethod
    def execute(cls, text: data.Conditioning, vae: Any, audio_vae: Any) -> io.NodeOutput:
        check_vae("vae", vae_kind(vae), "video")
        check_vae("audio_vae", vae_kind(audio_vae), "audio")
        shot = data.shot_of(text)
        if shot is None:
            raise H3Error("This conditioning carries no shot. Take it from H3 Text Encode.")
        if data.extras_of(text).get(data.ENCODED):
            raise H3Error(
                "This conditioning has been through H3 Conditioning already. Connect it to the sampler."
            )
        conditions = encode_conditions(shot, frame_encoder(vae), sound_encoder(audio_vae), progress_bar())
        notes = []
        if any(item.visual for item in shot.media) and not isinstance(vae, HostedVideoVae):
            notes.append(
                "ComfyUI's VAE encodes pictures a little differently from the reference. H3 Loader's is exact."
            )
        positive = data.with_conditions(text, [*conditions, *data.conditions_of(text)])
        empty = data.to_latent(Film((Segment(Latents.empty(shot.shape)),)))
        return output(data.with_extras(positive, {data.ENCODED: True}), empty, notes=notes)


NODES = [Conditioning]
