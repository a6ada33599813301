"""Digests of all that decides a batch's clips. Unlike the store's, they outlast an update of the pack."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...base.errors import H3Error
from ...base.files import user_path, why_unreadable
from ...base.identity import digest, file_stamp
from ...request.reading import Trim
from ..context import Context
from ..render import Render

MEDIA_KEYWORDS = "first_frame", "last_frame", "references", "guides"
_CHUNK_BYTES = 1 << 20


class Identities:
    """A maker of digests for a batch's clips. Media count by content, so a file may move or be saved again."""

    def __init__(self) -> None:
        self._files: dict[tuple[Path, str], str] = {}

    def request(self, context: Context, render: Render, keywords: Mapping[str, Any]) -> str:
        """Returns a digest of a row's prompt and media, as they are to be encoded."""
        shot, encoder = render.shot, render.text_encoder
        media = [self._of(keywords.get(name, ())) for name in MEDIA_KEYWORDS]
        sizes = [reference.size.value for reference in shot.references]
        tokens = encoder.processor.process(render.prompt)  # with those of any embeddings
        text = render.prompt, tokens.ids, dict(tokens.embedded), encoder.weights.identity, context.dtype
        shape = shot.shape.canvas.width, shot.shape.canvas.height, shot.shape.frames
        return digest(text, shape, media, sizes, shot.fit.value if shot.media else None)

    def latents(self, context: Context, render: Render, keywords: Mapping[str, Any]) -> str:
        """Returns a digest of what decides a clip's latents.

        In a film, it leaves out the clip before, but has the clip's own part of the soundtrack.
        """
        shot, sound = render.shot, None
        if shot.soundtrack is not None:
            sound = self._of(shot.soundtrack.during(shot.first_new_frame - shot.overlap, shot.shape.frames))
        model = render.dit.weights.identity, [lora.identity for lora in render.loras.loras]
        vaes = _vaes(render) if shot.media or sound else None
        settings = render.sampler.to_json(), render.speed.attention, render.speed.lora_mode
        return digest(self.request(context, render, keywords), model, vaes, settings, shot.overlap, sound)

    def _of(self, given: Any) -> object:
        if isinstance(given, Trim):
            return (self._of(given.media), float(given.start)) if given.start else self._of(given.media)
        if isinstance(given, list | tuple):
            return [self._of(each) for each in given]
        if isinstance(given, str | os.PathLike):
            return self._of_file(user_path(given))
        if isinstance(given, Image.Image):
            return digest(given.mode, given.size, given.tobytes(), given.getpalette(), ascii(given.info))
        if isinstance(given, np.ndarray | np.generic):
            return digest(str(given.dtype), given.shape, given.tobytes())
        return digest(given if hasattr(given, "dtype") else ascii(given))

    def _of_file(self, path: Path) -> str:
        try:
            if (known := (path, file_stamp(path))) not in self._files:
                total = hashlib.sha256()
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        total.update(chunk)
                self._files[known] = total.hexdigest()
        except OSError as error:
            raise H3Error(f"Cannot read {path}: {why_unreadable(path, error)}.") from None
        return self._files[known]


def decoding_identity(render: Render, delivery: object) -> str:
    """Returns a digest of what decides an output file besides its latents: VAEs, delivery and soundtrack."""
    return digest(_vaes(render), delivery, render.shot.soundtrack and render.shot.soundtrack.source)


def _vaes(render: Render) -> tuple[str, str]:
    return render.video_vae.weights.identity, render.audio_vae.weights.identity
