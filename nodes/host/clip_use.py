"""Encoding a prompt and its shot's pictures with any H3 CLIP, ours or ComfyUI's stock one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ...h3.base.errors import H3Error
from ...h3.base.identity import digest
from ...h3.base.progress import Note, Progress
from ...h3.models.dit.network import Text
from ...h3.pipeline.encode.prompts import PromptQueue
from ...h3.pipeline.store import Store
from ...h3.request.conformed import Shown, ShownSound, ShownVideo
from ...h3.request.embeddings import EmbeddingName, split_prompt
from ...h3.request.qwen_inputs import H3_TOKENS
from ...h3.request.shot import Shot
from ...h3.weights.embeddings import KEY
from . import catalogue
from .clip import encode_group, group_fits, is_ours
from .data import TOKEN_TAGS, Conditioning, extras_of, text_of, to_conditioning
from .identity import patcher_identity
from .watching import stop_if_cancelled

_TAG = re.compile(r"</?d>|<\|[a-z_]{1,24}\|>")
_ANOTHER_MODEL = "The input clip has another model's text encoder. Connect H3's Qwen3-VL-32B."


class Asked(NamedTuple):
    """A prompt to encode, with its shot and the callback that takes the notes about it."""

    prompt: str
    shot: Shot
    note: Note


def encode_prompts(clip: Any, asked: Sequence[Asked], store: Store | None) -> list[Conditioning]:
    """Encodes prompts with a CLIP. With ours, as many as fit in memory share one read of the weights."""
    if clip.apply_hooks_to_conds:
        raise H3Error(
            "The input clip carries hooks, which H3 Text Encode does not apply. Use a LoRA node instead."
        )
    identity = None
    if store is not None or len(asked) > 1:
        identity = digest(patcher_identity(clip.patcher), clip.layer_idx)
    queue = PromptQueue(_ClipEncoder(clip), identity, store)
    texts: dict[int, Text] = {}
    for index, (prompt, shot, note) in enumerate(asked):
        stop_if_cancelled()
        tokens = _tokenize(clip, prompt, [_to_item(item) for item in shot.shown()])
        queue.add(tokens, partial(texts.__setitem__, index), note)
    queue.finish()
    return [to_conditioning(texts[index]) for index in range(len(asked))]


@dataclass(frozen=True)
class _ClipEncoder:
    """An adapter that lets a `PromptQueue` encode with a CLIP. A stock CLIP takes one prompt at a time."""

    clip: Any

    def fits(self, group: Sequence[Any]) -> bool:
        return is_ours(self.clip) and group_fits(self.clip, group)

    def encode(self, group: Sequence[Any], progress: Progress, is_last: bool) -> list[Text]:
        if len(group) > 1:
            return encode_group(self.clip, group)
        conditioning = self.clip.encode_from_tokens_scheduled(group[0])
        if TOKEN_TAGS not in extras_of(conditioning):
            raise H3Error(_ANOTHER_MODEL)
        return [text_of(conditioning)]


def token_notes(clip: Any, prompt: str) -> list[str]:
    """Returns warnings about the prompt's tags that a stock tokenizer reads differently from the reference."""
    if is_ours(clip):
        return []
    tags = dict.fromkeys(_TAG.findall(prompt))
    whole = [tag for tag in tags if len(next(iter(clip.tokenize(tag).values()))[0]) == 1]
    notes = []
    if split := [tag for tag in tags if tag in H3_TOKENS and tag not in whole]:
        notes.append(
            f"This text encoder lacks H3's tokens for {' and '.join(split)}, and reads them as plain text, "
            "which can spoil speech. H3 Loader's has them."
        )
    if controls := [tag for tag in whole if tag not in H3_TOKENS]:
        notes.append(f"This text encoder takes {controls[0]} as a control token. H3 Loader's keeps it as text.")
    return notes


def _tokenize(clip: Any, prompt: str, items: list[dict[str, Any]]) -> Any:
    """Tokenises a prompt with any CLIP, and reads its embedding files itself for a stock one.

    An older stock CLIP would read their names as words, and a newer one opens pickles.
    """
    embeddings = catalogue.embeddings()
    pieces = list(split_prompt(prompt, embeddings))
    if is_ours(clip) or not any(isinstance(piece, EmbeddingName) for piece in pieces):
        return clip.tokenize(prompt, minimax_ref_items=items)
    if not hasattr(clip.tokenizer, KEY):
        raise H3Error(_ANOTHER_MODEL)
    embeddings = embeddings.for_width(getattr(clip.tokenizer, KEY).embedding_size)
    entries = clip.tokenize("", minimax_ref_items=items)[KEY][0] if items else []
    for piece in pieces:
        if isinstance(piece, EmbeddingName):
            entries += [(token, 1.0) for token in embeddings.read(piece)]
        else:
            entries += clip.tokenize(piece)[KEY][0]
    return {KEY: [entries]}


def _to_item(shown: Shown) -> dict[str, Any]:
    """Converts a picture, video or sound into the item that ComfyUI's reference node gives to a CLIP."""
    if isinstance(shown, ShownVideo):
        return {"type": "video", "data": _as_batch(*shown.frames), "timestamps": list(shown.seconds)}
    return {"type": "audio"} if isinstance(shown, ShownSound) else {"type": "image", "data": _as_batch(shown)}


def _as_batch(*images: Image) -> Tensor:
    """Stacks pictures into a ComfyUI IMAGE: [frames, height, width, 3] in 0 to 1."""
    return torch.from_numpy(np.array(images)) / 255
