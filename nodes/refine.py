from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.diffusion.latents import Latents
from ..h3.pipeline.refining import MAX_SCALE, check_refinable, check_scale, enlarge, refined_canvas
from .encoding import check_vaes, encode_media, encode_text
from .host import data
from .host.vae_use import frame_encoder, window_decoder
from .host.watching import progress_bar, releasing_memory
from .schema import RARE, next_missing, output, schema


class Refine(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackRefine",
            display_name="H3 Refine",
            description="Enlarges a finished clip for a second sampler with a low denoise. Its sound stays.",
            inputs=[
                io.Latent.Input("samples", tooltip="The finished clip."),
                io.Conditioning.Input("positive", lazy=True, tooltip="The conditioning that it was made with."),
                io.Clip.Input("clip", tooltip="H3's text encoder, to see the keyframes at their new size."),
                io.Vae.Input("vae", tooltip="H3's video VAE."),
                io.Vae.Input("audio_vae", tooltip="H3's audio VAE."),
                io.Float.Input(
                    "scale",
                    default=1.5,
                    min=1,
                    max=MAX_SCALE,
                    step=0.05,
                    tooltip="How much longer each side becomes. An upscaled latent keeps its size.",
                ),
                io.Latent.Input(
                    "upscaled", optional=True, tooltip="The clip's picture from another pack's latent upscaler."
                ),
                io.Boolean.Input("cache", default=True, **RARE, tooltip="Keep the encoded prompt on disk."),
            ],
            outputs=[
                io.Conditioning.Output(
                    "positive", tooltip="The conditioning at the new size, for the second sampler."
                ),
                io.Latent.Output("latent", tooltip="The enlarged clip, for the second sampler."),
            ],
        )

    @classmethod
    def check_lazy_status(cls, positive: data.Conditioning | None, **_: Any) -> list[str]:
        """After `samples`, so that the first sampler checks its model before the text encoder runs."""
        return next_missing(positive=positive)

    @classmethod
    def execute(
        cls,
        samples: data.Latent,
        positive: data.Conditioning,
        clip: Any,
        vae: Any,
        audio_vae: Any,
        scale: float,
        upscaled: data.Latent | None = None,
        cache: bool = True,
    ) -> io.NodeOutput:
        check_scale(scale)
        check_vaes(vae, audio_vae)
        shot, extras, film = data.shot_of(positive), data.extras_of(positive), data.to_film(samples)
        if shot is None:
            raise H3Error("This conditioning carries no shot to encode again. Take it from H3 Conditioning.")
        if len(data.conditions_of(positive)) != extras.get(data.ENCODED, 0):
            raise H3Error(
                "Another pack's node added a guide, whose original is not at hand. Use H3 Guide instead."
            )
        video = data.video_of(upscaled or samples)
        check_refinable(shot, film, video)
        notes: list[str] = []
        larger = shot.with_canvas(refined_canvas(shot, video, scale, notes.append))
        notes += [f"{larger.shape}, {larger.shape.rows:,} rows.", *larger.report(since=shot)]
        text = encode_text(clip, larger, extras[data.PROMPT], cache, notes.append)
        refined, _ = encode_media(text, larger, vae, audio_vae, notes.append)
        with releasing_memory("Enlarging"):
            video = enlarge(video, larger.shape.canvas, window_decoder(vae), frame_encoder(vae), progress_bar())
        latent = data.to_latent(film.with_latents(Latents(video, film.latents.audio), {}))
        return output(refined, latent | {data.REFINING: True}, notes=notes)


NODES = [Refine]
