"""H3 Refine, which enlarges a draft or a video, and encodes its prompts and media again for that size."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.options import options_of
from ..h3.base.reporting import H3Error, Note, no_notes
from ..h3.diffusion.geometry import CANVAS_STEP, CELL, MAX_SIDE, VIDEO_CHANNELS, Canvas, frames_in, nearest_side
from ..h3.diffusion.schedule import AUTO
from ..h3.media.film import Film
from ..h3.media.video import Video
from ..h3.pipeline.drafts import plan_video
from ..h3.pipeline.placements.edit import Edit
from ..h3.pipeline.placements.finish import Finish
from ..h3.pipeline.placements.regeneration import NO_MEDIA, refinement_of
from ..h3.request.request import RefineRequest
from ..h3.request.shot import Prompted, Shot
from .conditioning import encode_media
from .host import data, graph
from .host import model_facts as facts
from .host.clip import Asked, encode_prompts
from .host.lora import recipe_with
from .host.media import to_video
from .host.upscaling import find_upscaler
from .host.vae import check_vaes
from .schema import RARE, option_inputs, output, schema

_NEEDED = "positive", "clip", "vae", "audio_vae"


class Refine(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        # A video can take the place of the first, and ComfyUI would put required inputs ahead of that one.
        may = {"optional": True}
        return schema(
            node_id="H3PackRefine",
            display_name="H3 Refine",
            description="Enlarges a draft, a film or any video for a sampler to finish. Its sound stays.",
            inputs=[
                io.Latent.Input("samples", **may, tooltip="The finished clip or film."),
                io.Conditioning.Input(
                    "positive",
                    lazy=True,
                    **may,
                    tooltip="The conditioning that it was made with. For a video, an H3 Text Encode.",
                ),
                io.Clip.Input(
                    "clip", **may, tooltip="H3's text encoder, to see the keyframes at their new size."
                ),
                io.Vae.Input("vae", **may, tooltip="H3's video VAE."),
                io.Vae.Input("audio_vae", **may, tooltip="H3's audio VAE."),
                *option_inputs(RefineRequest, ["scale"], step=0.05, **may),
                io.Latent.Input(
                    "upscaled", **may, tooltip="The clip's picture from another pack's latent upscaler."
                ),
                io.Boolean.Input("cache", default=True, **RARE, tooltip="Keep the encoded prompt on disk."),
                *option_inputs(RefineRequest, ["drop_media"], **RARE),
                *option_inputs(
                    RefineRequest, ["width", "height"], min=0, max=MAX_SIDE, step=CANVAS_STEP, **may
                ),
                *option_inputs(RefineRequest, ["upscaler"], **may),
                io.Video.Input("video", **may, tooltip="In place of samples: any video."),
                io.Model.Input("model", **may, tooltip="Only for the open 2K stage: the model with its LoRA."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
            outputs=[
                io.Conditioning.Output(
                    "positive", tooltip="The conditioning at the new size, for the second sampler."
                ),
                io.Latent.Output("latent", tooltip="The enlarged clip, for the second sampler."),
            ],
        )

    @classmethod
    def check_lazy_status(cls, **inputs: Any) -> list[str]:
        """Tells ComfyUI to evaluate `positive` only after `samples`.

        So the first sampler checks its model before text is encoded.
        """
        missing = [name for name in _NEEDED if name not in inputs]
        if missing:
            raise H3Error(f"H3 Refine needs {' and '.join(missing)} connected.")
        return ["positive"] if inputs["positive"] is None else []

    @classmethod
    def execute(
        cls,
        positive: data.Conditioning,
        clip: Any,
        vae: Any,
        audio_vae: Any,
        samples: data.Latent | None = None,
        scale: float = 0,
        upscaled: data.Latent | None = None,
        cache: bool = True,
        drop_media: bool = False,
        width: int = 0,
        height: int = 0,
        upscaler: str = AUTO,
        video: Any = None,
        model: Any = None,
    ) -> io.NodeOutput:
        if (samples is None) == (video is None):
            raise H3Error("H3 Refine works on one source. Connect either samples or a video.")
        check_vaes(vae=vae, audio_vae=audio_vae)
        is_2k = False
        if model is not None:
            facts.check_model(model)
            is_2k = recipe_with(model, graph.stock_loras(cls.hidden), no_notes).is_finishing
        factor = options_of(RefineRequest)["scale"].checked(scale or None)
        finish = Finish(width, height, factor, find_upscaler(upscaler, vae), is_2k, drop_media)
        given, notes = _given_shots(positive), list[str]()
        if is_2k and any(each.shot.media for each in given):
            notes.append(NO_MEDIA)
        if samples is None:
            clips = [_of_video(video, given, upscaled, finish, notes.append)]
        else:
            clips = _of_film(data.finished_film(samples), given, upscaled, finish, notes.append)
        shape = max((each.shot.shape for each in clips), key=lambda shape: shape.frames)
        notes.insert(0, f"{shape}, {shape.rows:,} rows.")
        texts = encode_prompts(clip, [Asked(prompt, shot, notes.append) for prompt, shot in clips], cache)
        refined, film = encode_media(texts, [each.shot for each in clips], vae, audio_vae, notes.append)
        return output(refined, data.to_latent(film, refined, is_refining=True), notes=dict.fromkeys(notes))


def _of_film(
    film: Film, given: list[Prompted], upscaled: data.Latent | None, finish: Finish, note: Note
) -> list[Prompted]:
    """Plans the refinement of each clip of a film. A lone clip may have been `upscaled` by another pack."""
    refinement = refinement_of(film, finish)
    if len(film.segments) > 1 or len(given) > 1:
        if upscaled is not None:
            raise H3Error("Another pack's upscaler sees only a film's last clip. Disconnect upscaled.")
        return refinement.match(given, finish.canvas(film.canvas, film.clip_settings[0], note), note)
    (prompt, shot), video = given[0], film.latents.video
    if upscaled is not None:
        video, finish = data.video_of(upscaled), replace(finish, upscaler=None)
        refinement = replace(refinement, upscaled=video)
    canvas = _canvas_of_clip(film, shot, video, finish, note)
    larger = refinement.shot_like(shot, canvas, 0)
    refinement.check_media(0, larger, note)
    for line in larger.report(since=shot):
        note(line)
    return [Prompted(prompt, larger)]


def _of_video(video: Any, given: list[Prompted], upscaled: object, finish: Finish, note: Note) -> Prompted:
    media = to_video(video, "The video to refine")
    if not isinstance(media, Video):
        raise H3Error("The video to refine has no moving picture. Connect a video.")
    if len(given) > 1 or upscaled is not None:
        raise H3Error("A video is refined with one H3 Text Encode, and without upscaled.")
    prompt, shot = given[0]
    return plan_video(media, Shot(shot.shape) if finish.is_2k else shot, prompt, finish, note)


def _given_shots(positive: data.Conditioning) -> list[Prompted]:
    parts = data.parts_of(positive)
    if not parts:
        raise H3Error("This conditioning carries no shot to encode again. Take it from H3 Conditioning.")
    if any(len(data.conditions_of(part)) != (plan.encoded or 0) for part, plan in parts):
        raise H3Error("Another pack's node added a guide, whose original is not at hand. Use H3 Guide instead.")
    return [Prompted(plan.prompt, plan.shot) for _, plan in parts]


def _canvas_of_clip(film: Film, shot: Shot, video: Tensor, finish: Finish, note: Note) -> Canvas:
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
        return finish.canvas(own, film.clip_settings[0], note)
    note(f"The latent is enlarged already, from {own} to {width}×{height}, so it keeps that size.")
    return Canvas(nearest_side(width), nearest_side(height))
