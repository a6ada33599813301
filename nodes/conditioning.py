"""The nodes that encode a shot: H3 Text Encode and H3 Conditioning."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from comfy_api.latest import io

from ..h3.base.identity import file_stamp, path_identity
from ..h3.base.reporting import H3Error, Note
from ..h3.media.film import Film
from ..h3.pipeline.placements.extension import place_shots
from ..h3.pipeline.sample.passes import encode_shots
from ..h3.request.prompt_form import bare_prompt_notes
from ..h3.request.prompt_structure import review_request
from ..h3.request.shot import Shot
from ..h3.weights.demo import is_demo
from ..h3.weights.kinds import Kind
from .host import catalogue, data
from .host.clip import Asked, encode_prompts, token_notes
from .host.lists import ListAhead
from .host.pass_record import loaded_from, weights_of
from .host.vae import HostedVideoVae, as_vaes, check_vae_family, check_vaes
from .host.watching import releasing_memory
from .schema import RARE, ShotSocket, fingerprint, next_missing, output, schema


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
        return next_missing(**_needed_vaes(text, vae, audio_vae))

    @classmethod
    def execute(cls, text: data.Conditioning, vae: Any, audio_vae: Any) -> io.NodeOutput:
        parts = data.parts_of(text)
        if not parts:
            raise H3Error("This conditioning carries no shot. Take it from H3 Text Encode.")
        if parts[0][1].encoded is not None:
            raise H3Error(
                "This conditioning has been through H3 Conditioning already. Connect it to the sampler."
            )
        check_vaes(**_needed_vaes(text, vae, audio_vae))
        shots, notes = [plan.shot for _, plan in parts], list[str]()
        if len(parts) > 1:
            shots = place_shots([(plan.shot, plan.overlap) for _, plan in parts])
        positive, film = encode_media([part for part, _ in parts], shots, vae, audio_vae, notes.append)
        return output(positive, data.to_latent(film, positive), notes=notes)


def _needed_vaes(text: data.Conditioning, vae: Any, audio_vae: Any) -> dict[str, Any]:
    plan = data.plan_of(text)
    if plan is not None and plan.shot.shape.is_picture:
        return {"vae": vae}
    return {"vae": vae, "audio_vae": audio_vae}


def encode_media(
    texts: Sequence[data.Conditioning], shots: Sequence[Shot], vae: Any, audio_vae: Any, note: Note
) -> tuple[data.Conditioning, Film]:
    """Encodes the media of placed shots, and returns their conditioning and a film with a place for each."""
    check_vae_family(vae, shots[0].shape.is_picture)
    with releasing_memory("Media encoding"):
        film, conditions = encode_shots(shots, as_vaes(vae, audio_vae))
    if any(shot.encodes_pictures for shot in shots) and not isinstance(vae, HostedVideoVae):
        note("ComfyUI's VAE encodes pictures a little differently from the reference. H3 Loader's is exact.")
    parts, vaes = [], weights_of({Kind.VIDEO_VAE: vae, Kind.AUDIO_VAE: audio_vae})
    for text, shot, own in zip(texts, shots, conditions, strict=True):
        encoder = data.Encoder(vae, own[len(own) - len(shot.media) :])
        positive = data.with_conditions(text, [*own, *data.conditions_of(text)])
        plan = data.plan_of(text)
        weights = {**(plan.weights if plan else {}), **vaes}
        parts.append(data.with_plan(positive, shot=shot, encoded=len(own), encoder=encoder, weights=weights))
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
        asked, notes, source = [], [], loaded_from(clip)
        for _, shot, prompt, _ in alike:
            size = f"{shot.shape}, {shot.shape.rows:,} rows."
            notes.append([size, *review_request(prompt, shot), *token_notes(clip, prompt)])
            if shot.picture is not None:  # whose size is settled only now
                notes[-1] += shot.picture.notes()
            elif source is None or not is_demo(source):
                notes[-1] += bare_prompt_notes(prompt)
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
