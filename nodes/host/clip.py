"""The streaming text encoder as a CLIP. It holds no weights, so the host only makes room for its work."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import comfy.sd
import torch
from comfy.supported_models_base import ClipTarget
from torch import Tensor, nn

from ...h3.base.devices import compute_dtype
from ...h3.base.errors import H3Error
from ...h3.diffusion.geometry import FPS
from ...h3.request.labels import SHOWN_FRAME_STEP, Shown, ShownSound, ShownVideo
from ...h3.request.qwen_inputs import QwenInputs
from ...h3.weights.parts import TextEncoderPart
from .catalogue import embeddings
from .data import TOKEN_TAGS
from .identity import remember_weights
from .media import to_picture
from .watching import progress_bar

_TOKENS = "h3pack"


class _Tokenizer:
    def __init__(self, part: TextEncoderPart) -> None:
        self._part = part

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, images: Sequence[Tensor] = (), **options: Any
    ) -> dict[str, QwenInputs]:
        items = options.get("minimax_ref_items") or [{"type": "image", "data": image} for image in images]
        processor = self._part.processor.with_embeddings(embeddings().for_width(self._part.encoder.width))
        # H3-Image shares this text encoder, and its node words the labels differently.
        wording = None if options.get("minimax_ref_items") else options.get("picture_label")
        labels = [wording % count for count in range(1, len(items) + 1)] if wording else []
        return {_TOKENS: processor.process(text, [_from_item(item) for item in items], labels)}

    def state_dict(self) -> NoReturn:
        raise H3Error("H3 Loader's CLIP holds no weights to save. Load the file with Load CLIP for that.")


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

    def memory_estimation_function(self, tokens: Mapping[str, QwenInputs], device: torch.device) -> int:
        rows = len(tokens[_TOKENS].ids) if _TOKENS in tokens else 0  # `load_model` can come with no prompt
        return self.part.encoder.working_bytes(rows, device, compute_dtype(device))

    def encode_token_weights(self, tokens: Mapping[str, QwenInputs]) -> tuple[Tensor, None, dict[str, Tensor]]:
        shown = tokens[_TOKENS]
        states = self.part.encoder.encode(shown, self._device, compute_dtype(self._device), progress_bar())
        return states[None].float(), None, {TOKEN_TAGS: shown.tags}


def load_clip(part: TextEncoderPart) -> Any:
    clip = comfy.sd.CLIP(
        ClipTarget(lambda **_: _Tokenizer(part), lambda **_: _Encoder(part)), disable_dynamic=True
    )
    clip.patcher.cached_patcher_init = (_load_patcher, (part,))
    remember_weights(clip.patcher, part.weights.identity)
    return clip


def is_ours(clip: Any) -> bool:
    return isinstance(clip.tokenizer, _Tokenizer)


def _load_patcher(part: TextEncoderPart, disable_dynamic: bool = False) -> Any:
    return load_clip(part).patcher


def _from_item(item: Mapping[str, Any]) -> Shown:
    if item["type"] == "audio":
        return ShownSound()
    if item["type"] == "image":
        return to_picture(item["data"], None, 0, "A picture").image
    indices = range(len(item["data"]))
    frames = [to_picture(item["data"], None, index, "A video").image for index in indices]
    return ShownVideo(frames, item.get("timestamps") or [index * SHOWN_FRAME_STEP / FPS for index in indices])
