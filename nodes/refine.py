from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.options import options_of
from ..h3.base.reporting import H3Error, Note
from ..h3.diffusion.geometry import CELL, VIDEO_CHANNELS, Canvas, frames_in, nearest_side
from ..h3.media.film import Film
from ..h3.pipeline.placements.edit import Edit
from ..h3.pipeline.placements.refinement import Refinement, scaled_canvas
from ..h3.request.request import RefineRequest
from ..h3.request.shot import Prompted, Shot
from .conditioning import check_vaes, encode_media, encode_texts
from .host import data
from .host.clip import Asked
from .schema import RARE, next_missing, option_inputs, output, schema


class Refine(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackRefine",
            display_name="H3 Refine",
            description="Enlarges a clip or a film for a second sampler with a low denoise. Its sound stays.",
            inputs=[
                io.Latent.Input("samples", tooltip="The finished clip or film."),
                io.Conditioning.Input("positive", lazy=True, tooltip="The conditioning that it was made with."),
                io.Clip.Input("clip", tooltip="H3's text encoder, to see the keyframes at their new size."),
                io.Vae.Input("vae", tooltip="H3's video VAE."),
                io.Vae.Input("audio_vae", tooltip="H3's audio VAE."),
                *option_inputs(
                    RefineRequest,
                    ["scale"],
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
        """Asks for `positive` after `samples`, so the first sampler checks its model before text is encoded."""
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
        options_of(RefineRequest)["scale"].checked(scale)
        check_vaes(vae, audio_vae)
        film, given, notes = data.finished_film(samples), _given_shots(positive), list[str]()
        if len(film.segments) == 1 == len(given):
            (prompt, shot), picture = given[0], data.video_of(upscaled or samples)
            refinement = Refinement(film, picture)
            canvas = _canvas_of_clip(film, shot, picture, scale, notes.append)
            clips = [Prompted(prompt, refinement.shot_like(shot, canvas, 0))]
            notes += clips[0].shot.report(since=shot)
        elif upscaled is not None:
            raise H3Error("An upscaler sees only a film's last clip. Disconnect upscaled, and set a scale.")
        else:
            clips = Refinement(film).match(given, scaled_canvas(film.canvas, scale, notes.append), notes.append)
        shape = max((each.shot.shape for each in clips), key=lambda shape: shape.frames)
        notes.insert(0, f"{shape}, {shape.rows:,} rows.")
        texts = encode_texts(clip, [Asked(prompt, shot, notes.append) for prompt, shot in clips], cache)
        refined, film = encode_media(texts, [each.shot for each in clips], vae, audio_vae, notes.append)
        return output(refined, data.to_latent(film, refined, is_refining=True), notes=dict.fromkeys(notes))


def _given_shots(positive: data.Conditioning) -> list[Prompted]:
    parts = data.parts_of(positive)
    if not parts:
        raise H3Error("This conditioning carries no shot to encode again. Take it from H3 Conditioning.")
    if any(len(data.conditions_of(part)) != (plan.encoded or 0) for part, plan in parts):
        raise H3Error("Another pack's node added a guide, whose original is not at hand. Use H3 Guide instead.")
    return [Prompted(plan.prompt, plan.shot) for _, plan in parts]


def _canvas_of_clip(film: Film, shot: Shot, video: Tensor, scale: float, note: Note) -> Canvas:
    """Returns the canvas at which a single clip is refined.

    `video` is the clip's video latent, or an enlargement of that, which keeps its size.
    """
    if video.ndim != 5 or video.shape[:2] != (1, VIDEO_CHANNELS):
        raise H3Error(
            f"The upscaled latent has shape {list(video.shape)}; H3's is [1, {VIDEO_CHANNELS}, T, h, w]."
        )
    if not video.any():
        raise H3Error("The upscaled latent is empty. Take it from an upscaler, or disconnect it.")
    own, (height, width) = shot.shape.canvas, (side * CELL for side in video.shape[-2:])
    frames = film.latents.clip_shape().frames if isinstance(shot.placement, Edit) else shot.shape.frames
    advice = "Connect the conditioning that the clip was made with."
    for found in frames_in(video.shape[2]), film.latents.clip_shape().frames:
        if found != frames:
            raise H3Error(f"The latent has {found} frames, but the shot is {shot.shape}. {advice}")
    if width < own.width or height < own.height:
        raise H3Error(f"The latent is {width}×{height}, smaller than its shot of {own}. {advice}")
    if (width, height) == (own.width, own.height):
        return scaled_canvas(own, scale, note)
    note(f"The latent is enlarged already, from {own} to {width}×{height}, so scale is not used.")
    return Canvas(nearest_side(width), nearest_side(height))
