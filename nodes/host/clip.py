"""The streaming text encoder as a CLIP, and showing a shot to any H3 CLIP.

Ours holds no weights, so the host only makes room for its work.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.sd
import numpy as np
import torch
from comfy.supported_models_base import ClipTarget
from PIL.Image import Image
from torch import Tensor, nn

from ...h3.checkpoints.parts import TextEncoderPart
from ...h3.devices import compute_dtype
from ...h3.errors import H3Error
from ...h3.geometry import FPS
from ...h3.keeping.identity import digest, part_identity
from ...h3.keeping.prompt_cache import cached_text
from ...h3.keeping.store import Store
from ...h3.models.dit import Text
from ...h3.progress import Note
from ...h3.text.labels import SHOWN_FRAME_STEP, Shown, ShownSound, ShownVideo
from ...h3.text.presentation import H3_TOKENS, Presentation
from .data import Conditioning, extras_of, text_of
from .identity import patcher_identity, remember_weights
from .media import to_picture
from .watching import progress_bar

_TOKENS = "h3pack"
_TAG = re.compile(r"</?d>|<\|[a-z_]{1,24}\|>")


class _Tokenizer:
    def __init__(self, part: TextEncoderPart) -> None:
        self._part = part

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, images: Sequence[Tensor] = (), **options: Any
    ) -> dict[str, Presentation]:
        items = options.get("minimax_ref_items") or [{"type": "image", "data": image} for image in images]
        return {_TOKENS: self._part.presenter.present(text, [_from_item(item) for item in items])}


class _Encoder(nn.Module):
    def __init__(self, part: TextEncoderPart) -> None:
        super().__init__()
        self.part = part
        self.dtypes: set[torch.dtype] = set()
        self._device = torch.device("cpu")

    def reset_clip_options(self) -> None:
        self._device = torch.device("cpu")

    def set_clip_options(self, options: Mapping[str, Any]) -> None:
        if options.get("layer") is not None:
            raise H3Error("H3 reads one fixed layer of its text encoder. Remove CLIP Set Last Layer.")
        self._device = options.get("execution_device", self._device)

    def memory_estimation_function(self, tokens: Mapping[str, Presentation], device: torch.device) -> int:
        return self.part.encoder.working_bytes(len(tokens[_TOKENS].ids), compute_dtype(device))

    def encode_token_weights(
        self, tokens: Mapping[str, Presentation]
    ) -> tuple[Tensor, None, dict[str, Tensor]]:
        shown = tokens[_TOKENS]
        states = self.part.encoder.encode(shown, self._device, compute_dtype(self._device), progress_bar())
        return states[None].float(), None, {"minimax_token_tags": shown.tags}


def load_clip(part: TextEncoderPart) -> Any:
    clip = comfy.sd.CLIP(
        ClipTarget(lambda **_: _Tokenizer(part), lambda **_: _Encoder(part)), disable_dynamic=True
    )
    clip.patcher.cached_patcher_init = (_load_patcher, (part,))
    remember_weights(clip.patcher, part_identity(part))
    return clip


def _load_patcher(part: TextEncoderPart, disable_dynamic: bool = False) -> Any:
    return load_clip(part).patcher


def encode_prompt(
    clip: Any, prompt: str, shown: Sequence[Shown], store: Store | None, note: Note
) -> Conditioning:
    tokens = clip.tokenize(prompt, minimax_ref_items=[_to_item(item) for item in shown])

    def encode() -> Text:
        conditioning = clip.encode_from_tokens_scheduled(tokens)
        if "minimax_token_tags" not in extras_of(conditioning):
            raise H3Error("The input clip has another model's text encoder. Connect H3's Qwen3-VL-32B.")
        return text_of(conditioning)

    if clip.apply_hooks_to_conds:
        raise H3Error(
            "The input clip carries hooks, which H3 Text Encode does not apply. Use a LoRA node instead."
        )
    encoder = None if store is None else digest(patcher_identity(clip.patcher), clip.layer_idx)
    text = cached_text(store, encoder, tokens, encode, note)
    return [[text.states[None], {"pooled_output": None, "minimax_token_tags": text.tags}]]


def token_notes(clip: Any, prompt: str) -> list[str]:
    """Where a stock tokenizer reads the prompt's tags differently from the reference."""
    if isinstance(clip.tokenizer, _Tokenizer):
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


def _to_item(shown: Shown) -> dict[str, Any]:
    """In the form that the stock reference node gives to a CLIP."""
    if isinstance(shown, ShownVideo):
        return {"type": "video", "data": _as_batch(*shown.frames), "timestamps": list(shown.seconds)}
    return {"type": "audio"} if isinstance(shown, ShownSound) else {"type": "image", "data": _as_batch(shown)}


def _from_item(item: Mapping[str, Any]) -> Shown:
    if item["type"] == "audio":
        return ShownSound()
    if item["type"] == "image":
        return to_picture(item["data"], None, 0, "A picture").image
    indices = range(len(item["data"]))
    frames = [to_picture(item["data"], None, index, "A video").image for index in indices]
    return ShownVideo(frames, item.get("timestamps") or [index * SHOWN_FRAME_STEP / FPS for index in indices])


def _as_batch(*images: Image) -> Tensor:
    """[frames, height, width, 3] in 0 to 1."""
    return torch.from_numpy(np.array(images)) / 255
