"""Converting our films and conditions to the stock H3 nodes' LATENT and CONDITIONING formats, and back.

A LATENT holds one clip, the film's last, and a node such as VAE Decode hands a VAE only the bare tensor. So the
tensor itself knows its film: our VAEs decode all of it, and whatever else computes with it gets a warning.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import comfy.utils
import torch
from comfy.nested_tensor import NestedTensor
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ...h3.base.reporting import H3Error
from ...h3.diffusion.geometry import AUDIO_CHANNELS, VIDEO_CHANNELS
from ...h3.diffusion.latents import Condition, Latents, Masks
from ...h3.diffusion.packing import Tag
from ...h3.media.film import Film, Segment
from ...h3.models.dit.network import Text
from ...h3.pipeline.placements.new import Task
from ...h3.pipeline.remake.record import Entry
from ...h3.request.shot import Shot
from ...h3.weights.kinds import Kind
from .watching import show_on_node

Latent = dict[str, Any]
Conditioning = list[list[Any]]

TOKEN_TAGS = "minimax_token_tags"
ROWS_COUNTED = "h3pack_rows_counted"  # the shape given to the memory estimate includes text and conditions
PLAN = "h3pack_plan"  # a CONDITIONING's `ShotPlan`, and a LATENT's `FilmPlan`


class FilmStream(Tensor):
    """A latent tensor of a film's last clip that also carries the whole film, to warn if that gets lost."""

    film: Film
    plain: Tensor
    warned: set[object]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # and not only its shape or size
            for given in args:
                for stream in given if isinstance(given, list | tuple) else [given]:
                    if isinstance(stream, cls):
                        stream.warn()
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the latent as an ordinary tensor, for when another pack saves it."""
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return _known(self.plain.clone(), self.film, self.warned)

    def warn(self) -> None:
        """Warns that the running node gets only the last part of the film, once for each run of a node."""
        if (running := get_executing_context()) in self.warned:
            return
        self.warned.add(running)
        film = self.film
        part = f"the last of the film's {len(film.segments)} clips"
        if film.footage is not None:
            part = "the last sampled part of the edited or extended video"
        line = (
            f"Warning: this node gets only {part}. For all of it, use H3 Decode, H3 Decode Image, or VAE "
            "Decode with H3 Loader's VAE."
        )
        logging.warning("H3 Pack: %s%s", line, f" (Node {running.node_id})" if running else "")
        show_on_node(line)


def plain(stream: Tensor) -> Tensor:
    """Unwraps a latent that remembers its film, so that our own nodes can use it without a warning."""
    return stream.plain if isinstance(stream, FilmStream) else stream


def _known(stream: Tensor, film: Film, warned: set[object]) -> Tensor:
    known = stream.as_subclass(FilmStream)
    known.film, known.plain, known.warned = film, stream, warned
    return known


class Encoder:
    """The video VAE that encoded a shot's media, with the result, so that H3 Sampler can encode them smaller.

    Another pack that copies or saves the conditioning must not copy or save a VAE with it.
    """

    def __init__(self, vae: Any = None, conditions: Sequence[Condition] = ()) -> None:
        self.vae, self.conditions = vae, conditions

    def __deepcopy__(self, memo: object) -> "Encoder":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, ()


@dataclass(frozen=True, eq=False)
class ShotPlan:
    """What our nodes carry along in a CONDITIONING: the prompt and the shot that it was encoded from."""

    prompt: str
    shot: Shot
    encoded: int | None = None  # how many conditions H3 Conditioning made of the shot's media, once it has
    overlap: int = 0  # in H3 Join, with the shot before
    parts: tuple[Conditioning, ...] = ()  # of several shots, each one's. The whole is the first's
    encoder: Encoder = field(default_factory=Encoder)
    weights: Mapping[Kind, Entry] = field(default_factory=dict)  # that encoded it, for the clip's settings

    @property
    def tie(self) -> object:
        """A token that H3 Sampler compares to check that this conditioning and its latent belong together.

        Only an edit, a redo or several shots have one.
        """
        if self.parts:
            return self.parts
        return self.shot.placement if Task.of(self.shot).CHANGES_FILM else None


class FilmPlan(NamedTuple):
    """What our nodes carry along in a LATENT: its whole film, of which `samples` is the last clip."""

    film: Film | None = None
    tie: object = None  # that of the conditioning which it awaits, if more than `samples` is to be sampled
    is_refining: bool = False  # its picture is to be sampled again, and its sound is not


def plan_of(conditioning: Conditioning) -> ShotPlan | None:
    return extras_of(conditioning).get(PLAN)


def film_plan_of(latent: Latent) -> FilmPlan:
    return latent.get(PLAN, FilmPlan())


def with_plan(conditioning: Conditioning, **changes: Any) -> Conditioning:
    """Returns a copy of one of our conditionings, with these fields of its plan changed."""
    return with_extras(conditioning, {PLAN: replace(extras_of(conditioning)[PLAN], **changes)})


def joined(parts: Sequence[Conditioning]) -> Conditioning:
    """Returns one conditioning that stands for those of several shots."""
    return parts[0] if len(parts) == 1 else with_plan(parts[0], parts=tuple(parts))


def parts_of(conditioning: Conditioning) -> list[tuple[Conditioning, ShotPlan]]:
    """Returns the conditioning and the plan of each shot in a conditioning, or none if it is not ours."""
    plan = plan_of(conditioning)
    if plan is None:
        return []
    if not plan.parts:
        return [(conditioning, plan)]
    now, before = ({"": each[0][0], **extras_of(each), PLAN: None} for each in (conditioning, plan.parts[0]))
    if now.keys() != before.keys() or any(now[name] is not before[name] for name in now):
        raise H3Error(
            "Another node has changed the conditioning of several clips, and would reach none of them. Put it "
            "after each shot's H3 Text Encode instead."
        )
    return [(part, extras_of(part)[PLAN]) for part in plan.parts]


def to_latent(film: Film, positive: Conditioning | None = None, is_refining: bool = False) -> Latent:
    """Wraps a film as a ComfyUI LATENT, tied to the conditioning that it is to be sampled with, if any."""
    plan = None if positive is None else plan_of(positive)
    streams = tuple(film.latents)
    if len(film.segments) > 1 or film.footage is not None:  # there is more to the film than its last clip
        warned: set[object] = set()
        streams = tuple(_known(stream, film, warned) for stream in streams)
    samples = streams[0] if film.is_picture else NestedTensor(streams)  # as in ComfyUI's own H3-Image nodes
    return {"samples": samples, PLAN: FilmPlan(film, plan and plan.tie, is_refining)}


def finished_film(latent: Latent) -> Film:
    """Returns the film in a LATENT, and refuses an edit, a redo or a joined film that is not yet sampled."""
    if film_plan_of(latent).tie is not None:
        raise H3Error("This latent is still to be sampled. Take it from H3 Sampler, or from a latents file.")
    return to_film(latent)


def to_film(latent: Latent) -> Film:
    """Converts a ComfyUI LATENT to our film. Other packs replace `samples` and keep the rest, so that wins."""
    samples, (film, tie, _) = latent["samples"], film_plan_of(latent)
    is_nested = getattr(samples, "is_nested", False)
    if not is_nested and samples.ndim == 5 and samples.shape[1:3] == (VIDEO_CHANNELS, 1):
        picture = Latents(samples, torch.zeros(1, AUDIO_CHANNELS, 2, 0))
        if film is None or not film.is_picture:
            return Film((Segment(picture),))
        return film if samples is film.latents.video else film.with_latents(picture)
    if not is_nested or len(samples.unbind()) != 2:
        raise H3Error(
            "This latent is not H3's pair of video and sound. Take it from H3 Conditioning or from a sampler."
        )
    latents = Latents(*map(plain, samples.unbind()))
    if film is None:
        return Film((Segment(latents),))
    if all(now is before for now, before in zip(latents, film.latents, strict=True)):
        return film
    if tie is not None:
        raise H3Error(
            "Another node has changed the latent of an edit, or of a film's clips. Sample it with H3 Sampler, "
            "and first."
        )
    return film.with_latents(latents)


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


def to_text(states: torch.Tensor, tags: torch.Tensor | None) -> Text:
    return Text(states[0], torch.full(states.shape[1:2], Tag.TEXT) if tags is None else tags.flatten())


def to_conditioning(text: Text, prompt: str, shot: Shot) -> Conditioning:
    return [[text.states[None], {"pooled_output": None, TOKEN_TAGS: text.tags, PLAN: ShotPlan(prompt, shot)}]]


def text_of(conditioning: Conditioning) -> Text:
    return to_text(conditioning[0][0], extras_of(conditioning).get(TOKEN_TAGS))


def to_conditions(media: Mapping[str, Any], prefix: str = "minimax_") -> list[Condition]:
    """Reads the keyframes and references in a conditioning's extras or, with no prefix, a model's payload."""
    entries = [*(media.get(f"{prefix}keyframes") or ()), *(media.get(f"{prefix}refs") or ())]
    return [Condition(e.get("latent"), e.get("audio_latent"), e.get("resolved_frame_index")) for e in entries]


def conditions_of(conditioning: Conditioning) -> list[Condition]:
    """Returns a conditioning's keyframes and references. Those that we encoded for H3-Image have posteriors."""
    plan = plan_of(conditioning)
    encoded = [] if plan is None else plan.encoder.conditions
    own = {id(each.video): each for each in encoded if each.posterior is not None}
    return [own.get(id(each.video), each) for each in to_conditions(extras_of(conditioning))]


def with_conditions(conditioning: Conditioning, conditions: Sequence[Condition]) -> Conditioning:
    """Returns a copy of a conditioning, with the given keyframes and references in place of its own."""
    keyframes = [{"resolved_frame_index": c.frame, **_streams(c)} for c in conditions if c.frame is not None]
    refs = [_reference(condition) for condition in conditions if condition.frame is None]
    media = {"minimax_keyframes": keyframes, "minimax_refs": refs}
    others = {key: value for key, value in extras_of(conditioning).items() if key not in media}
    return [[conditioning[0][0], others | {key: entries for key, entries in media.items() if entries}]]


def _streams(condition: Condition) -> dict[str, Any]:
    streams = {"latent": condition.video, "audio_latent": condition.audio}
    return {key: latent for key, latent in streams.items() if latent is not None}


def _reference(condition: Condition) -> dict[str, Any]:
    entry = {"ref_audio_t": 0 if condition.audio is None else condition.audio.shape[-1], **_streams(condition)}
    if condition.video is None:
        return {"kind": "audio", **entry}
    latents, height, width = condition.video.shape[2:]
    kind = "video_audio" if condition.audio is not None else "image" if latents == 1 else "video"
    return {"kind": kind, "latent_t": latents, "latent_h": height, "latent_w": width, **entry}
