"""Converting our films and conditions to the stock H3 nodes' LATENT and CONDITIONING formats, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import comfy.utils
import torch
from comfy.nested_tensor import NestedTensor

from ...h3.base.errors import H3Error
from ...h3.diffusion.latents import Condition, Latents, Masks
from ...h3.diffusion.packing import Tag
from ...h3.media.film import Film, Segment
from ...h3.models.dit.network import Text
from ...h3.pipeline.sample.passes import Take
from ...h3.request.shot import Shot
from .film_streams import plain, streams_of

Latent = dict[str, Any]
Conditioning = list[list[Any]]

TOKEN_TAGS = "minimax_token_tags"
SHOT = "h3pack_shot"  # the shot that Text Encode showed to Qwen
ENCODED = "h3pack_encoded"  # how many conditions Conditioning made of that shot's media
ROWS_COUNTED = "h3pack_rows_counted"  # the shape given to the memory estimate includes text and conditions
PROMPT = "h3pack_prompt"
REFINING = "h3pack_refining"  # on a latent whose picture is to be sampled again, and whose sound is not
LINKS = "h3pack_links"  # the shots that H3 Join was given. The conditioning itself is the first one's
_TAKES = "h3pack_takes"  # likewise, the clips that the sampler is to make
_FILM = "h3pack_film"
_PLAN = "h3pack_plan"  # on a latent with more to be sampled than `samples`, which only H3 Sampler can do


class Link(NamedTuple):
    """One shot of a joined film: its conditioning from H3 Text Encode, and its overlap with the shot before."""

    text: Conditioning
    overlap: int  # with the shot before

    @property
    def shot(self) -> Shot:
        return extras_of(self.text)[SHOT]


class Clip(NamedTuple):
    """A clip that is to be sampled, with the conditioning that ComfyUI's model is shown for it."""

    take: Take
    positive: Conditioning


def to_latent(film: Film, positive: Conditioning | None = None) -> Latent:
    """Wraps a film as a ComfyUI LATENT, tied to the conditioning that it is to be sampled with, if any."""
    plan = None if positive is None else plan_of(positive)
    return {"samples": NestedTensor(streams_of(film)), _FILM: film} | ({} if plan is None else {_PLAN: plan})


def plan_of(conditioning: Conditioning) -> object:
    """Returns the object that ties a conditioning to its latent, for an edit, a redo or several clips."""
    extras, shot = extras_of(conditioning), shot_of(conditioning)
    return extras.get(_TAKES) or extras.get(LINKS) or (shot and (shot.edit or shot.redo))


def planned_in(latent: Latent) -> object:
    return latent.get(_PLAN)


def links_of(conditioning: Conditioning) -> tuple[Link, ...]:
    links: tuple[Link, ...] = extras_of(conditioning).get(LINKS, ())
    if links:
        _check_unchanged(conditioning, links[0].text, LINKS)
    return links


def with_clips(clips: Sequence[Clip]) -> Conditioning:
    return with_extras(clips[0].positive, {_TAKES: tuple(clips)})


def clips_of(conditioning: Conditioning) -> tuple[Clip, ...]:
    clips: tuple[Clip, ...] = extras_of(conditioning).get(_TAKES, ())
    if clips:
        _check_unchanged(conditioning, clips[0].positive, _TAKES)
    return clips


def _check_unchanged(whole: Conditioning, first: Conditioning, key: str) -> None:
    now, before = ({"": each[0][0], **extras_of(each), key: None} for each in (whole, first))
    if now.keys() != before.keys() or any(now[name] is not before[name] for name in now):
        raise H3Error(
            "Another node has changed the conditioning of several clips, and would reach none of them. Put it "
            "after each shot's H3 Text Encode instead."
        )


def finished_film(latent: Latent) -> Film:
    """Returns the film in a LATENT, and refuses an edit, a redo or a joined film that is not yet sampled."""
    if _PLAN in latent:
        raise H3Error("This latent is still to be sampled. Take it from H3 Sampler, or from a latents file.")
    return to_film(latent)


def to_film(latent: Latent) -> Film:
    """Converts a LATENT to a film. Other packs replace `samples` and keep the rest, so `samples` wins."""
    samples = latent["samples"]
    if not getattr(samples, "is_nested", False) or len(samples.unbind()) != 2:
        raise H3Error(
            "This latent is not H3's pair of video and sound. Take it from H3 Conditioning or from a sampler."
        )
    latents = Latents(*map(plain, samples.unbind()))
    film: Film | None = latent.get(_FILM)
    if film is None:
        return Film((Segment(latents),))
    if all(now is before for now, before in zip(latents, film.latents, strict=True)):
        return film
    if _PLAN in latent:
        raise H3Error(
            "Another node has changed the latent of an edit, or of a film's clips. Sample it with H3 Sampler, "
            "and first."
        )
    return film.with_latents(latents, {})


def masks_of(latent: Latent, latents: Latents) -> Masks:
    """Returns a LATENT's noise masks, resized as ComfyUI's samplers do it. A lone mask is the picture's."""
    if (given := latent.get("noise_mask")) is None:
        return Masks()
    masks = given.unbind() if given.is_nested else [given]
    shapes = ((1, 1, *stream.shape[2:]) for stream in latents)
    return Masks(
        *(comfy.utils.reshape_mask(mask.float(), shape) for mask, shape in zip(masks, shapes, strict=False))
    )


def video_of(latent: Latent) -> torch.Tensor:
    """Returns a LATENT's video stream. Some upscalers hand back that alone."""
    samples = latent["samples"]
    return plain(samples.unbind()[0] if getattr(samples, "is_nested", False) else samples)


def extras_of(conditioning: Conditioning) -> dict[str, Any]:
    if len(conditioning) != 1:
        raise H3Error(f"The conditioning has {len(conditioning)} parts, as after Combine. H3 takes one prompt.")
    return conditioning[0][1]


def with_extras(conditioning: Conditioning, extras: Mapping[str, Any]) -> Conditioning:
    return [[conditioning[0][0], {**extras_of(conditioning), **extras}]]


def shot_of(conditioning: Conditioning) -> Shot | None:
    return extras_of(conditioning).get(SHOT)


def to_text(states: torch.Tensor, tags: torch.Tensor | None) -> Text:
    return Text(states[0], torch.full(states.shape[1:2], Tag.TEXT) if tags is None else tags.flatten())


def to_conditioning(text: Text) -> Conditioning:
    return [[text.states[None], {"pooled_output": None, TOKEN_TAGS: text.tags}]]


def text_of(conditioning: Conditioning) -> Text:
    return to_text(conditioning[0][0], extras_of(conditioning).get(TOKEN_TAGS))


def to_conditions(
    keyframes: Sequence[Mapping[str, Any]] | None, refs: Sequence[Mapping[str, Any]] | None
) -> list[Condition]:
    return [
        Condition(entry.get("latent"), entry.get("audio_latent"), entry.get("resolved_frame_index"))
        for entry in (*(keyframes or ()), *(refs or ()))
    ]


def conditions_of(conditioning: Conditioning) -> list[Condition]:
    extras = extras_of(conditioning)
    return to_conditions(extras.get("minimax_keyframes"), extras.get("minimax_refs"))


def with_conditions(conditioning: Conditioning, conditions: Sequence[Condition]) -> Conditioning:
    """Returns a copy of a conditioning, with the given keyframes and references in place of its own."""
    keyframes = [_keyframe(condition) for condition in conditions if condition.frame is not None]
    refs = [_reference(condition) for condition in conditions if condition.frame is None]
    media = {"minimax_keyframes": keyframes, "minimax_refs": refs}
    others = {key: value for key, value in extras_of(conditioning).items() if key not in media}
    return [[conditioning[0][0], others | {key: entries for key, entries in media.items() if entries}]]


def _streams(condition: Condition) -> dict[str, Any]:
    streams = {"latent": condition.video, "audio_latent": condition.audio}
    return {key: latent for key, latent in streams.items() if latent is not None}


def _keyframe(condition: Condition) -> dict[str, Any]:
    return {"resolved_frame_index": condition.frame, **_streams(condition)}


def _reference(condition: Condition) -> dict[str, Any]:
    entry = {"ref_audio_t": 0 if condition.audio is None else condition.audio.shape[-1], **_streams(condition)}
    if condition.video is None:
        return {"kind": "audio", **entry}
    latents, height, width = condition.video.shape[2:]
    kind = "video_audio" if condition.audio is not None else "image" if latents == 1 else "video"
    return {"kind": kind, "latent_t": latents, "latent_h": height, "latent_w": width, **entry}
