"""Digests of all that decides a batch's clips. Unlike the store's, they outlast an update of the pack."""

import os
from collections import namedtuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...base.files import user_path, why_unreadable
from ...base.identity import digest, digest_with_types, file_stamp, path_identity, whole_identity
from ...base.options import options_of
from ...base.reporting import H3Error
from ...diffusion.geometry import SAMPLE_RATE
from ...diffusion.schedule import SamplingOptions
from ...request.request import Delivery, Trim
from ...request.shot import Shot
from ...weights.lora.stack import LoraStack
from ...weights.parts import DiTPart
from ..clip import Clip
from ..render import Render

# All that the first release with batches could be asked for. Any other option means another clip or file.
_FIRST_MEDIA = "first_frame", "last_frame", "references", "guides"
_FIRST_SAMPLING = "steps", "seed", "shifts", "solver", "spacing", "denoise"
_FIRST_DELIVERY = "crf", "codec", "trim_to", "match_color"
_FIRST_OPTIONS = {*_FIRST_MEDIA, *_FIRST_SAMPLING, "attention", "lora_mode", "fit", "reference_size"}
# Its digests hold the class's name too.
_FirstChoice = namedtuple("LoraChoice", "path strength time_embedding skip_adaln")  # type: ignore[name-match]


class Keys(NamedTuple):
    """The hashes by which a batch recognises a clip's latents and its output file, to skip finished work."""

    latents: str
    file: str


class Identities:
    """A maker of digests for a batch's clips. Media count by content, so a file may move or be saved again."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._files: dict[tuple[Path, str], str] = {}

    def text(self, render: Render) -> str:
        """Returns a digest of a row's prompt and media, as they are to be encoded. Its seeds share it."""
        declared, options = options_of(type(render.request)), {}
        for name, value in _deciding(render).items():
            if name not in options_of(SamplingOptions):
                options[name] = self._of(value) if declared[name].kind in (Path, list) else value
        return digest(_prompt(render, self._dtype), render.shot.shape, options | _anchors(render.shot))

    def keys(self, render: Render, delivery: Delivery, format: str) -> Keys:
        """Returns the hashes by which a batch recognises a clip's latents and its output file.

        In a film, they leave out the clip before, but not the clip's own sound.
        """
        model, overlap = model_identity(render.dit, render.loras), render.shot.placement.overlap
        latents = digest(
            self.text(render), model, render.sampler, overlap, *self._encoded(render), *_sampled_as(render.shot)
        )
        if render.sampler.low_res_steps:
            latents = digest(
                latents, render.upscaler and render.upscaler.weights.identity, render.vae_identities
            )
        return Keys(
            latents,
            digest(latents, render.vae_identities, format, delivery, _song(render), *_shown_as(render.shot)),
        )

    def first_keys(self, render: Render, delivery: Delivery, format: str) -> Keys:
        """Returns a clip's hashes as release `1a8469b` made them, so that its batches are not sampled again.

        They are "" if that release could not make the clip.
        """
        if _deciding(render).keys() - _FIRST_OPTIONS or render.sampler.sigmas is not None:
            return Keys("", "")
        if _anchors(render.shot) or _sampled_as(render.shot):
            return Keys("", "")
        shot, sampler, (vaes, sound) = render.shot, render.sampler, self._encoded(render)
        given = render.request.changed()
        request = digest_with_types(
            _prompt(render, self._dtype),
            (shot.shape.canvas.width, shot.shape.canvas.height, shot.shape.frames),
            [self._of(given.get(name, ())) for name in _FIRST_MEDIA],
            [reference.size.value for reference in shot.references],
            shot.fit.value if shot.media else None,
        )
        if any(len(lora.deciding) > len(_FirstChoice._fields) for lora in render.loras.loras):
            return Keys("", "")
        loras = [
            digest_with_types(_FirstChoice(*lora.deciding), list(map(path_identity, lora.choice.files)))
            for lora in render.loras.loras
        ]
        settings = (
            {name: sampler.record()[name] for name in _FIRST_SAMPLING},
            sampler.attention,
            sampler.lora_mode,
        )
        model = render.dit.weights.identity, loras
        latents = digest_with_types(request, model, vaes, settings, shot.placement.overlap, sound)
        if delivery.changed().keys() - _FIRST_DELIVERY or _shown_as(shot):
            return Keys(latents, "")
        saving = format, {name: getattr(delivery, name) for name in _FIRST_DELIVERY}
        return Keys(latents, digest(latents, digest_with_types(render.vae_identities, saving, _song(render))))

    def _encoded(self, render: Render) -> tuple[tuple[str, str] | None, object]:
        """Returns the hashes of the VAEs and the soundtrack that a batch's clip uses, for its cache key."""
        samples = render.shot.held_sound
        if samples is None:
            return render.vae_identities if render.shot.media else None, None
        return render.vae_identities, self._of(samples)

    def _of(self, given: Any) -> object:
        if isinstance(given, Trim):
            return (self._of(given.media), float(given.start)) if given.start else self._of(given.media)
        if isinstance(given, list | tuple):
            return [self._of(each) for each in given]
        if isinstance(given, str | os.PathLike):
            return self._of_file(user_path(given))
        if isinstance(given, Clip):
            return digest(given.latents, given.width, given.height)
        if isinstance(given, Image.Image):
            return digest_with_types(
                given.mode, given.size, given.tobytes(), given.getpalette(), ascii(given.info)
            )
        if isinstance(given, np.ndarray | np.generic):
            return digest_with_types(str(given.dtype), given.shape, given.tobytes())
        return digest(given if hasattr(given, "dtype") else ascii(given))

    def _of_file(self, path: Path) -> str:
        try:
            known = path, file_stamp(path)
            if known not in self._files:
                self._files[known] = whole_identity(path)
        except OSError as error:
            raise H3Error(f"Cannot read {path}: {why_unreadable(path, error)}.") from None
        return self._files[known]


def model_identity(dit: DiTPart, loras: LoraStack) -> str:
    return digest(dit.weights.identity, [lora.identity for lora in loras.loras])


def _deciding(render: Render) -> dict[str, Any]:
    declared = options_of(type(render.request))
    deciding = {name: value for name, value in render.request.changed().items() if declared[name].decides}
    if not render.shot.media:
        deciding.pop("fit", None)
    if not render.shot.references:
        deciding.pop("reference_size", None)
    return deciding


def _prompt(render: Render, dtype: torch.dtype) -> tuple[object, ...]:
    encoder = render.text_encoder
    tokens = encoder.processor.process(render.prompt)  # with those of any embeddings
    return render.prompt, tokens.ids, dict(tokens.embedded), encoder.weights.identity, dtype


def _anchors(shot: Shot) -> dict[str, Any]:
    """Lists a shot's keyframe and guide positions for its hash, if an exact length may have moved them."""
    frames = [item.frame for item in shot.media if item.frame]
    return {"anchors": frames} if shot.spare and frames else {}


def _sampled_as(shot: Shot) -> list[object]:
    """Lists the newer settings that affect a clip's latents, for the hash that tells when to sample it again.

    It is empty for whatever earlier releases could make.
    """
    facts: list[object] = []
    soundtrack, placement = shot.soundtrack, shot.placement
    if placement.unshared:
        facts.append(("unshared", placement.unshared))
    if (
        soundtrack is not None
        and soundtrack.is_padded
        and soundtrack.frames_left(shot.film_frames) <= shot.spare
    ):
        facts.append("padded")
    return facts


def _shown_as(shot: Shot) -> list[object]:
    """Lists the newer settings that affect a clip's output file, for the hash that tells when to rewrite it.

    It is empty for whatever earlier releases could make.
    """
    facts: list[object] = []
    if shot.spare:
        facts.append(("spare", shot.spare))
    if shot.picture is not None:
        facts.append(("size", shot.picture.shown))
    if shot.soundtrack is not None and shot.soundtrack.rate != SAMPLE_RATE:
        facts.append(("sample rate", shot.soundtrack.rate))
    return facts


def _song(render: Render) -> str | None:
    return None if render.shot.soundtrack is None else render.shot.soundtrack.source
