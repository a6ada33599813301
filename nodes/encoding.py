"""Encoding a shot, which Text Encode and Conditioning do in turn and Refine does again."""

from collections.abc import Sequence
from typing import Any

from ..h3.base.progress import Note
from ..h3.diffusion.latents import Condition
from ..h3.media.film import Film
from ..h3.pipeline.encode.media import encode_conditions, encode_shot, with_shot
from ..h3.pipeline.sample.passes import Take
from ..h3.request.shot import Shot
from ..h3.request.storyboard import place_shots
from .host import data
from .host.clip_use import Asked, encode_prompts
from .host.storage import open_store
from .host.vae import HostedVideoVae, check_vae, frame_encoder, sound_encoder, vae_kind
from .host.watching import progress_bar, releasing_memory


def encode_texts(clip: Any, asked: Sequence[Asked], cache: bool) -> list[data.Conditioning]:
    with releasing_memory("Text encoding"):
        texts = encode_prompts(clip, asked, open_store(asked[0].note) if cache else None)
    return [
        data.with_extras(text, {data.SHOT: each.shot, data.PROMPT: each.prompt})
        for text, each in zip(texts, asked, strict=True)
    ]


def encode_media(
    text: data.Conditioning, shot: Shot, vae: Any, audio_vae: Any, note: Note
) -> tuple[data.Conditioning, Film]:
    check_vaes(vae, audio_vae)
    with releasing_memory("Media encoding"):
        conditions, film = encode_shot(shot, frame_encoder(vae), sound_encoder(audio_vae), progress_bar())
    return _with_media(text, shot, conditions, vae, note), film


def encode_joined(
    links: Sequence[data.Link], vae: Any, audio_vae: Any, note: Note
) -> tuple[data.Conditioning, Film]:
    """Encodes several joined shots, and returns their conditioning and a film with a place for each."""
    shots = place_shots([(link.shot, link.overlap) for link in links])
    positive, film = encode_media(links[0].text, shots[0], vae, audio_vae, note)
    clips = [_last_clip(film, positive, awaits_ending=False)]
    encoders = frame_encoder(vae), sound_encoder(audio_vae)
    with releasing_memory("Media encoding"):
        for link, shot in zip(links[1:], shots[1:], strict=True):
            conditions = encode_conditions(shot, *encoders, progress_bar())
            film = with_shot(film, shot, encoders[1])
            text = data.with_extras(link.text, {data.SHOT: shot})
            clips.append(_last_clip(film, _with_media(text, shot, conditions, vae, note), shot.overlap > 0))
    return data.with_clips(clips), film


def _last_clip(film: Film, positive: data.Conditioning, awaits_ending: bool) -> data.Clip:
    prompt, conditions = data.extras_of(positive).get(data.PROMPT), data.conditions_of(positive)
    take = Take(len(film.segments) - 1, prompt, data.text_of(positive), conditions, film.masks, awaits_ending)
    return data.Clip(take, positive)


def _with_media(
    text: data.Conditioning, shot: Shot, conditions: list[Condition], vae: Any, note: Note
) -> data.Conditioning:
    if shot.encodes_pictures and not isinstance(vae, HostedVideoVae):
        note("ComfyUI's VAE encodes pictures a little differently from the reference. H3 Loader's is exact.")
    positive = data.with_conditions(text, [*conditions, *data.conditions_of(text)])
    return data.with_extras(positive, {data.ENCODED: len(conditions)})


def check_vaes(vae: Any, audio_vae: Any) -> None:
    check_vae("vae", vae_kind(vae), "video")
    check_vae("audio_vae", vae_kind(audio_vae), "audio")
