"""Encoding a shot, which Text Encode and Conditioning do in turn and Refine does again."""

from typing import Any

from ..h3.base.progress import Note
from ..h3.media.film import Film
from ..h3.pipeline.encoding import encode_shot
from ..h3.request.shot import Shot
from .host import data
from .host.clip_use import encode_prompt
from .host.storage import open_store
from .host.vae import HostedVideoVae
from .host.vae_use import check_vae, frame_encoder, sound_encoder, vae_kind
from .host.watching import progress_bar, releasing_memory


def encode_text(clip: Any, shot: Shot, prompt: str, cache: bool, note: Note) -> data.Conditioning:
    with releasing_memory("Text encoding"):
        text = encode_prompt(clip, prompt, shot.shown(), open_store(note) if cache else None, note)
    return data.with_extras(text, {data.SHOT: shot, data.PROMPT: prompt})


def encode_media(
    text: data.Conditioning, shot: Shot, vae: Any, audio_vae: Any, note: Note
) -> tuple[data.Conditioning, Film]:
    check_vaes(vae, audio_vae)
    with releasing_memory("Media encoding"):
        conditions, film = encode_shot(shot, frame_encoder(vae), sound_encoder(audio_vae), progress_bar())
    if shot.encodes_pictures and not isinstance(vae, HostedVideoVae):
        note("ComfyUI's VAE encodes pictures a little differently from the reference. H3 Loader's is exact.")
    positive = data.with_conditions(text, [*conditions, *data.conditions_of(text)])
    return data.with_extras(positive, {data.ENCODED: len(conditions)}), film


def check_vaes(vae: Any, audio_vae: Any) -> None:
    check_vae("vae", vae_kind(vae), "video")
    check_vae("audio_vae", vae_kind(audio_vae), "audio")
