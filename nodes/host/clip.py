"""The streaming text encoder as a CLIP. It holds no weights, so the host only makes room for its work."""

from collections.abc import Mapping, Sequence
from typing import Any

import comfy.sd
import torch
from comfy.supported_models_base import ClipTarget
from torch import Tensor, nn

from ...h3.checkpoints.parts import TextEncoderPart
from ...h3.devices import compute_dtype
from ...h3.errors import H3Error
from ...h3.media.pictures import picture_from_array
from ...h3.presentation import Presentation
from .watching import progress_bar

_TOKENS = "h3pack"


class _Tokenizer:
    def __init__(self, part: TextEncoderPart) -> None:
        self._part = part

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, images: Sequence[Tensor] = (), **options: Any
    ) -> dict[str, Presentation]:
        if options.get("minimax_ref_items"):
            raise H3Error("H3 Loader's text encoder does not take references.")
        pictures = [picture_from_array(image[0].float().cpu().numpy(), "A picture").image for image in images]
        return {_TOKENS: self._part.presenter.present(text, pictures)}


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
    return clip


def _load_patcher(part: TextEncoderPart, disable_dynamic: bool = False) -> Any:
    return load_clip(part).patcher
