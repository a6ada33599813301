"""The nodes that encode a shot: H3 Text Encode, H3 Conditioning, and H3 Refine, which does both again."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from comfy_api.latest import io
from torch import Tensor

from ..h3.base.identity import file_stamp, path_identity
from ..h3.base.options import options_of
from ..h3.base.reporting import H3Error, Note
from ..h3.diffusion.geometry import CELL, VIDEO_CHANNELS, Canvas, frames_in, nearest_side
from ..h3.media.film import Film
from ..h3.pipeline.placements.edit import Edit
from ..h3.pipeline.placements.extension import place_shots
from ..h3.pipeline.placements.refinement import Refinement, scaled_canvas
from ..h3.pipeline.sample.passes import encode_shots
from ..h3.request.prompt_structure import review_request
from ..h3.request.request import RefineRequest
from ..h3.request.shot import Prompted, Shot
from .host import catalogue, data
from .host.clip import Asked, encode_prompts, token_notes
from .host.lists import ListAhead
from .host.vae import HostedVideoVae, as_vaes, check_vaes
from .host.watching import releasing_memory
from .schema import RARE, ShotSocket, fingerprint, next_missing, option_inputs, output, schema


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
        parts = data.parts_of(text)
        if not parts:
            raise H3Error("This conditioning carries no shot. Take it from H3 Text Encode.")
        if parts[0][1].encoded is not None:
            raise H3Error(
                "This conditioning has been through H3 Conditioning already. Connect it to the sampler."
            )
        check_vaes(vae=vae, audio_vae=audio_vae)
        shots, notes = [plan.shot for _, plan in parts], list[str]()
        if len(parts) > 1:
            shots = place_shots([(plan.shot, plan.overlap) for _, plan in parts])
        positive, film = _encode_media([part for part, _ in parts], shots, vae, audio_vae, notes.append)
        return output(positive, data.to_latent(film, positive), notes=notes)


def _encode_media(
    texts: Sequence[data.Conditioning], shots: Sequence[Shot], vae: Any, audio_vae: Any, note: Note
) -> tuple[data.Conditioning, Film]:
    """Encodes the media of placed shots, and returns their conditioning and a film with a place for each."""
    with releasing_memory("Media encoding"):
        film, conditions = encode_shots(shots, as_vaes(vae, audio_vae))
    if any(shot.encodes_pictures for shot in shots) and not isinstance(vae, HostedVideoVae):
        note("ComfyUI's VAE encodes pictures a little differently from the reference. H3 Loader's is exact.")
    parts = []
    for text, shot, own in zip(texts, shots, conditions, strict=True):
        positive = data.with_conditions(text, [*own, *data.conditions_of(text)])
        parts.append(data.with_plan(positive, shot=shot, encoded=len(own)))
    return data.joined(parts), film


class _Inputs(NamedTuple):
    clip: Any
    shot: Shot
    prompt: str
    cache: bool


def _encode_all(items: Sequence[_Inputs]) -> list[tuple[data.Conditioning, list[str]]]:
    """Encodes each item to its conditioning and notes. Neighbours with one CLIP share a read of its weights."""
    results: list[tuple[data.Conditioning, list[str]]] = []
    for (clip, cache), alike in groupby(items, lambda item: (item.clip, item.cache)):
        asked, notes = [], []
        for _, shot, prompt, _ in alike:
            size = f"{shot.shape}, {shot.shape.rows:,} rows."
            notes.append([size, *review_request(prompt, shot), *token_notes(clip, prompt)])
            asked.append(Asked(prompt, shot, notes[-1].append))
        results += zip(encode_prompts(clip, asked, cache), notes, strict=True)
    return results


_LIST = ListAhead(_encode_all)


class TextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackTextEncode",
            display_name="H3 Text Encode",
            description="Checks the prompt, then encodes it with the keyframes and references.",
            inputs=[
                io.Clip.Input("clip", lazy=True, tooltip="H3's text encoder."),
                ShotSocket.Input("shot", tooltip="The clip that the prompt describes."),
                io.String.Input(
                    "prompt", multiline=True, tooltip="What is seen and heard, best in long English."
                ),
                io.Boolean.Input(
                    "cache",
                    default=True,
                    **RARE,
                    tooltip="Keep the result on disk, so that the same prompt never runs the encoder again.",
                ),
            ],
            outputs=[
                io.Conditioning.Output("text", tooltip="The encoded prompt and its shot, for H3 Conditioning.")
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, prompt: str | None = None, **_: object) -> object:
        """Fingerprints the prompt's embedding files, so that the node runs again when one changes.

        A linked prompt is None here, and could name any of them.
        """
        embeddings = catalogue.embeddings()
        if prompt is None:
            return [path_identity(path, file_stamp) for path in embeddings.files().values()]
        return fingerprint(lambda: embeddings.named_in(prompt))

    @classmethod
    def check_lazy_status(cls, clip: Any, shot: Shot, prompt: str, cache: bool = True) -> list[str]:
        if shot.open_lengths is not None and shot.soundtrack is None:
            raise H3Error(
                "length_from_soundtrack is set, but there is no soundtrack. Connect one, or unset it."
            )
        review_request(prompt, shot)
        catalogue.embeddings().named_in(prompt)
        if clip is not None:
            _LIST.expect(_Inputs(clip, shot, prompt, cache))
        return next_missing(clip=clip)

    @classmethod
    def execute(cls, clip: Any, shot: Shot, prompt: str, cache: bool = True) -> io.NodeOutput:
        text, notes = _LIST.result(_Inputs(clip, shot, prompt, cache))
        return output(text, notes=notes)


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
                *option_inputs(RefineRequest, ["drop_media"], **RARE),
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
        drop_media: bool = False,
    ) -> io.NodeOutput:
        options_of(RefineRequest)["scale"].checked(scale)
        check_vaes(vae=vae, audio_vae=audio_vae)
        film, given, notes = data.finished_film(samples), _given_shots(positive), list[str]()
        if len(film.segments) == 1 == len(given):
            (prompt, shot), picture = given[0], data.video_of(upscaled or samples)
            refinement = Refinement(film, picture, drop_media)
            canvas = _canvas_of_clip(film, shot, picture, scale, notes.append)
            clips = [Prompted(prompt, refinement.shot_like(shot, canvas, 0))]
            refinement.check_media(0, clips[0].shot, notes.append)
            notes += clips[0].shot.report(since=shot)
        elif upscaled is not None:
            raise H3Error("An upscaler sees only a film's last clip. Disconnect upscaled, and set a scale.")
        else:
            canvas = scaled_canvas(film.canvas, scale, notes.append)
            clips = Refinement(film, drops_media=drop_media).match(given, canvas, notes.append)
        shape = max((each.shot.shape for each in clips), key=lambda shape: shape.frames)
        notes.insert(0, f"{shape}, {shape.rows:,} rows.")
        texts = encode_prompts(clip, [Asked(prompt, shot, notes.append) for prompt, shot in clips], cache)
        refined, film = _encode_media(texts, [each.shot for each in clips], vae, audio_vae, notes.append)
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
