"""A dataset's clips and captions, encoded once and kept in the run's folder."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...base.identity import digest, digest_with_types, path_identity
from ...base.reporting import Progress, no_notes, no_progress
from ...base.splitting import split_evenly
from ...diffusion.geometry import SAMPLES_PER_LATENT
from ...diffusion.latents import Latents, conditions_from_tensors, conditions_to_tensors
from ...models.dit.network import Text
from ...pipeline.context import Context
from ...pipeline.encode.media import encode_conditions, visual_levels
from ...pipeline.encode.prompts import encode_text, encoding_prompts
from ...pipeline.store import Store
from ...pipeline.vaes import frame_encoder, sound_encoder
from ...request.shot import plan_shot
from ..data.buckets import Bucketed
from ..data.prompts import blaming
from ..networks import Networks
from .flow_matching import Example

Tensors = dict[str, Tensor]
Inputs = tuple[object, ...]  # all that decides an entry

_EMPTY_PROMPT = " "
# A run keeps its encodings through an update. Count this up when a change makes the old ones wrong.
_ENCODING = "1"
# `1a8469b` named them after its own source, which git writes with either line ending.
_FIRST_CODES = (
    "9bfe7235f857733854c71932dd23de5c3bbfa8fcf8a155f4d9fcd9680bab6840",
    "9f0e202a245633cc843b524706941ca4983dde780e2c8153df763891e237a177",
)


class ExampleCache:
    """A disk cache of encoded training examples, read one at a time. A lost entry is encoded again."""

    def __init__(self, context: Context, networks: Networks, folder: Path) -> None:
        self._watch, self._networks = context.watch, networks
        self._context = replace(context, watch=lambda stage: no_progress, note=no_notes, store=None)
        self._store = Store(folder, context.note, sys.maxsize, _ENCODING)
        self._first_stores = [Store(folder, context.note, sys.maxsize, code) for code in _FIRST_CODES]
        self._arithmetic = context.dtype, context.device.type
        self._encoders = self._open_encoders()

    def fill(self, items: Sequence[Bucketed], with_empty_prompt: bool = False) -> None:
        """Encodes all captions and then all clips, so Qwen, the VAEs and the DiT never share the device."""
        ranks = self._context.ranks
        # Ranks of one machine share the folder, so each finds the others' part done.
        parts = [split_evenly(items, ranks.count)[ranks.rank], items] if ranks.count > 1 else [items]
        read_captions = partial(self._read_captions, with_empty_prompt=with_empty_prompt)
        for stage, encode in (
            ("Reading the captions", read_captions),
            ("Encoding the clips", self._encode_clips),
        ):
            with self._context.releasing_memory(stage):
                for part in parts:
                    encode(part, self._watch(stage))
                    ranks.barrier()
                self._encoders = self._open_encoders()

    def __getitem__(self, item: Bucketed) -> Example:
        media = self._media(item)
        conditions = conditions_from_tensors(media)
        latents = Latents(media["video"], media["audio"])
        return Example(latents, self._text(item), conditions, has_sound=bool(media["has_sound"]))

    def empty_prompt(self) -> Text:
        def encode() -> Tensors:
            return encode_text(self._context, self._networks.text_encoder, _EMPTY_PROMPT, plan_shot())._asdict()

        return Text(**self._cached(encode, self._empty_key()))

    def _read_captions(self, items: Sequence[Bucketed], progress: Progress, with_empty_prompt: bool) -> None:
        """Encodes the uncached captions through a queue, so that many share one read of the text encoder."""
        part, seen = self._networks.text_encoder, 0

        def report(step: int = 0, steps: int = 1) -> None:
            owed = len(queue) - len(queue) * step // steps
            progress(max(0, seen - owed), len(items))

        def keep(key: Inputs, text: Text) -> None:
            self._write(key, text._asdict())

        with encoding_prompts(self._context, part, report) as queue:
            if with_empty_prompt and self._read(self._empty_key()) is None:
                queue.add(part.processor.process(_EMPTY_PROMPT), partial(keep, self._empty_key()))
            for item in items:
                row, key = item.original.row, self._text_key(item)
                if self._read(key) is None:
                    with blaming(row.location):
                        shown = part.processor.process(row.prompt, item.shot().shown())
                    queue.add(shown, partial(keep, key), guard=partial(blaming, row.location))
                seen += 1
                report()

    def _encode_clips(self, items: Sequence[Bucketed], progress: Progress) -> None:
        for done, item in enumerate(items, start=1):
            self._media(item)
            progress(done, len(items))

    def _text(self, item: Bucketed) -> Text:
        row, part = item.original.row, self._networks.text_encoder

        def encode() -> Tensors:
            with blaming(row.location):
                return encode_text(self._context, part, row.prompt, item.shot())._asdict()

        return Text(**self._cached(encode, self._text_key(item)))

    def _text_key(self, item: Bucketed) -> Inputs:
        row = item.original.row
        shown = _described(item) if row.media or item.own_keyframes else None
        embeddings = [path_identity(path) for path in self._networks.embeddings([row])]
        return row.prompt, shown, embeddings, self._networks.text_encoder.weights.identity

    def _empty_key(self) -> Inputs:
        return _EMPTY_PROMPT, self._networks.text_encoder.weights.identity

    def _media(self, item: Bucketed) -> Tensors:
        key = _described(item), [vae.weights.identity for vae in self._networks.vaes]
        with blaming(item.original.row.location):
            return self._cached(partial(self._encode_media, item), key)

    @torch.no_grad()
    def _encode_media(self, item: Bucketed) -> Tensors:
        (encode_frames, encode_sound), shape, sound = self._encoders, item.shape, item.sound()
        silence = torch.zeros(2, shape.audio_latent[-1] * SAMPLES_PER_LATENT)
        conditions = encode_conditions(item.shot(), encode_frames, encode_sound)
        return {
            "video": encode_frames(visual_levels(item.visual()).expand(shape.frames, -1, -1, -1)),
            "audio": encode_sound(silence if sound is None else torch.from_numpy(sound)),
            "has_sound": torch.tensor(sound is not None),
            **conditions_to_tensors(conditions),
        }

    def _read(self, key: Inputs) -> Tensors | None:
        tensors = self._store.read(digest(self._arithmetic, *key))
        for store in self._first_stores:
            tensors = tensors or store.read(digest_with_types(self._arithmetic, *key))
        return tensors

    def _write(self, key: Inputs, tensors: Tensors) -> None:
        self._store.write(digest(self._arithmetic, *key), tensors)

    def _cached(self, encode: Callable[[], Tensors], key: Inputs) -> Tensors:
        tensors = self._read(key)
        if tensors is None:
            tensors = {name: each.contiguous() for name, each in encode().items()}
            self._write(key, tensors)
        return tensors

    def _open_encoders(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """Returns the video and audio VAEs' encoders. Each loads at its first use, and is freed with them."""
        video_vae, audio_vae = self._networks.vaes
        return frame_encoder(self._context, video_vae), sound_encoder(self._context, audio_vae)


def _described(item: Bucketed) -> object:
    files = [(kind, path_identity(path), start) for kind, path, start in item.original.sources]
    return files, item.shape, item.own_keyframes
